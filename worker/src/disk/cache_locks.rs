//! One lock for each cached file, which also records whether the file may still be changed in place.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, Weak};

use tokio::sync::Mutex;

/// Held while the file is opened, created or changed.
pub type CacheLock = Arc<Mutex<Sharing>>;

#[derive(Default, PartialEq)]
pub enum Sharing {
    /// Only the volume that created the file has it open.
    #[default]
    Exclusive,
    /// Others may have the file open, so it never changes again.
    Shared,
}

/// A lock is forgotten once nobody refers to it. By then the volume that created the file is gone.
#[derive(Default)]
pub struct CacheLocks(std::sync::Mutex<HashMap<PathBuf, Weak<Mutex<Sharing>>>>);

impl CacheLocks {
    pub fn for_path(&self, path: &Path) -> CacheLock {
        let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let lock = locks.get(path).and_then(Weak::upgrade).unwrap_or_default();
        locks.retain(|_, lock| lock.strong_count() > 0);
        locks.insert(path.into(), Arc::downgrade(&lock));
        lock
    }
}
