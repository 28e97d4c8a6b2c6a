//! Lists, newest first. A cursor is the `seq` of the last row seen.

/// Which rows to fetch.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub before: i64,
    pub limit: u32,
}

impl Window {
    /// One row more than was asked for shows whether there is a next page.
    pub fn rows(self) -> i64 {
        i64::from(self.limit) + 1
    }

    pub fn page<T>(self, mut items: Vec<T>, seq: impl Fn(&T) -> i64) -> Page<T> {
        let more = items.len() > self.limit as usize;
        items.truncate(self.limit as usize);
        Page { next: items.last().filter(|_| more).map(seq), items }
    }
}

pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<i64>,
}

impl<T> Page<T> {
    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), next: self.next }
    }

    pub fn try_map<U, E>(self, convert: impl FnMut(T) -> Result<U, E>) -> Result<Page<U>, E> {
        Ok(Page { items: self.items.into_iter().map(convert).collect::<Result<_, _>>()?, next: self.next })
    }
}
