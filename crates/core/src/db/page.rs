//! Lists, newest first. A cursor is the `seq` of the last row seen.

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::QueryAs;
use sqlx::{FromRow, Postgres};

/// A page ends early once its rows hold this much.
const PAGE_BYTES: i64 = 1 << 20;

/// Which rows to fetch.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub before: i64,
    pub limit: u32,
}

impl Window {
    pub const ALL: Self = Self { before: i64::MAX, limit: u32::MAX };

    /// Binds `$1` to the `seq` that rows must be below, and `$2` to how many to fetch. One more
    /// than was asked for shows whether there is a next page.
    pub fn query<T: for<'r> FromRow<'r, PgRow>>(
        self,
        select: &'static str,
    ) -> QueryAs<'static, Postgres, T, PgArguments> {
        sqlx::query_as(select).bind(self.before).bind(i64::from(self.limit) + 1)
    }

    /// For lists whose rows can be large. Given the size of each row in this window, narrows it to those
    /// that fit in a page. The first always does.
    pub fn fit(self, sizes: &[(i64,)]) -> Self {
        let (mut fitting, mut total) = (0, 0);
        for (size,) in sizes {
            total += size;
            if total > PAGE_BYTES {
                return Self { limit: fitting.clamp(1, self.limit), ..self };
            }
            fitting += 1;
        }
        self
    }

    pub fn page<T>(self, mut items: Vec<T>, seq: impl Fn(&T) -> i64) -> Page<T> {
        let more = items.len() > self.limit as usize;
        items.truncate(self.limit as usize);
        Page { next: items.last().filter(|_| more).map(|last| seq(last).to_string()), items }
    }
}

pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

impl<T> Page<T> {
    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), next: self.next }
    }

    pub fn try_map<U, E>(self, convert: impl FnMut(T) -> Result<U, E>) -> Result<Page<U>, E> {
        Ok(Page { items: self.items.into_iter().map(convert).collect::<Result<_, _>>()?, next: self.next })
    }
}
