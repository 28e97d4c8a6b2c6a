//! A file in a checkpoint which says that nothing was written after the base was taken.
//!
//! It is put right only for a freeze, so that a Run that writes nothing leaves the volume as it was.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard};

pub struct Seal {
    file: PathBuf,
    /// Each request that may write has a clone.
    writers: Arc<()>,
    marks: Mutex<Marks>,
}

/// A mark counts the requests so far that may have written.
pub struct Marks {
    now: u64,
    sealed: Option<u64>,
}

impl Seal {
    /// Also returns whether the seal is set.
    pub fn open(file: PathBuf, is_checkpoint: bool) -> (Self, bool) {
        let sealed = (is_checkpoint && file.exists()).then_some(0);
        (
            Self { file, writers: Arc::default(), marks: Mutex::new(Marks { now: 0, sealed }) },
            sealed.is_some(),
        )
    }

    /// A request that may write, or start a process, keeps the result until it has ended.
    pub async fn admit_writer(&self) -> Arc<()> {
        let mut marks = self.marks.lock().await;
        marks.now += 1;
        self.writers.clone()
    }

    /// Makes the file tell the truth, and admits no writer for as long as the result lives.
    pub async fn hold(&self) -> MutexGuard<'_, Marks> {
        let marks = self.marks.lock().await;
        if marks.sealed != Some(marks.now) {
            tokio::fs::remove_file(&self.file).await.ok();
        }
        marks
    }

    /// That of this moment, unless a writer is at work. It blocks, as the next does.
    pub fn mark(&self) -> Option<u64> {
        let marks = self.marks.blocking_lock();
        (Arc::strong_count(&self.writers) == 1).then_some(marks.now)
    }

    /// Notes the mark at which the stored base is right, if there is one.
    pub fn set(&self, mark: Option<u64>) {
        let mut marks = self.marks.blocking_lock();
        marks.sealed = mark;
        if mark.is_some() {
            fs::File::create_new(&self.file).ok();
        }
    }
}
