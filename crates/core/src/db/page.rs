//! Keyset pagination, newest first. A cursor is the `seq` of the last row seen.

/// A page of large rows ends early once it holds this much.
const PAGE_BYTES: i64 = 1 << 20;

/// Which rows to fetch.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    /// Only rows with a lower `seq`.
    pub before: i64,
    pub limit: u32,
}

/// Describes a row that can be large, so that a page can be cut to size before its rows are read.
pub struct RowSize {
    pub id: String,
    pub seq: i64,
    pub bytes: i64,
}

impl Window {
    pub const ALL: Self = Self { before: i64::MAX, limit: u32::MAX };

    /// The `LIMIT` of the query. One row more than was asked for shows whether there is a next page.
    pub fn rows_to_fetch(self) -> i64 {
        i64::from(self.limit) + 1
    }

    pub fn page<T>(self, mut rows: Vec<T>, seq_of: impl Fn(&T) -> i64) -> Page<T> {
        let has_more = rows.len() > self.limit as usize;
        rows.truncate(self.limit as usize);
        let next = rows.last().filter(|_| has_more).map(|last| seq_of(last).to_string());
        Page { items: rows, next }
    }

    /// The ids of the rows that fit in one page. The first row always fits.
    pub fn page_of_ids(self, rows: Vec<RowSize>) -> Page<String> {
        let mut fitting = 0;
        let mut total = 0;
        for row in &rows {
            total += row.bytes;
            if total > PAGE_BYTES {
                break;
            }
            fitting += 1;
        }
        let narrowed = Self { limit: fitting.clamp(1, self.limit), ..self };
        narrowed.page(rows, |row| row.seq).map(|row| row.id)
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
}
