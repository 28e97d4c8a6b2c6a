//! Whether anything in a guest may be writing.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
pub struct Activity {
    count: AtomicU64,
    busy: AtomicU64,
}

/// Says that something may be writing, for as long as it lives.
pub struct Busy<'a>(&'a Activity);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.count.fetch_add(1, SeqCst);
        self.0.busy.fetch_sub(1, SeqCst);
    }
}

impl Activity {
    pub fn busy(&self) -> Busy<'_> {
        self.busy.fetch_add(1, SeqCst);
        self.count.fetch_add(1, SeqCst);
        Busy(self)
    }

    /// Rises whenever a [`Busy`] begins or ends.
    pub fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    /// The count, unless something is busy.
    pub fn mark(&self) -> Option<u64> {
        Some(self.count()).filter(|_| self.busy.load(SeqCst) == 0)
    }
}
