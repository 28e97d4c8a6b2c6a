//! The clean marker: a file in a checkpoint which says that nothing was written after the diff base was
//! last advanced. A base with this file is "sealed", and a restored guest need not rescan the working folder.
//!
//! A stale marker is removed only when the volume is frozen, so that a Run that writes nothing leaves the
//! volume unchanged.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard};

pub struct CleanMarker {
    file: PathBuf,
    /// Each [`WriteGuard`] holds a clone, so the reference count tells whether any request may be writing.
    writers: Arc<()>,
    generations: Mutex<Generations>,
}

/// A generation is the number of requests so far that may have written.
pub struct Generations {
    current: u64,
    /// The generation at which the stored base matched the working folder, if there is one.
    clean: Option<u64>,
}

/// Held by a request for as long as the request may write or start a process.
pub struct WriteGuard {
    _writer: Arc<()>,
}

impl CleanMarker {
    /// Also returns whether the base is clean: the volume comes from a checkpoint that has the marker.
    pub fn open(file: PathBuf, is_checkpoint: bool) -> (Self, bool) {
        let is_clean = is_checkpoint && file.exists();
        let generations = Generations { current: 0, clean: is_clean.then_some(0) };
        let marker = Self { file, writers: Arc::default(), generations: Mutex::new(generations) };
        (marker, is_clean)
    }

    /// Starts a new generation. Waits while [`Self::block_writes`] is in effect.
    pub async fn begin_write(&self) -> WriteGuard {
        let mut generations = self.generations.lock().await;
        generations.current += 1;
        WriteGuard { _writer: self.writers.clone() }
    }

    /// Removes the marker file if it is stale, and holds back new writers until the result is dropped.
    pub async fn block_writes(&self) -> MutexGuard<'_, Generations> {
        let generations = self.generations.lock().await;
        if generations.clean != Some(generations.current) {
            tokio::fs::remove_file(&self.file).await.ok();
        }
        generations
    }

    /// The current generation, or `None` while a request may be writing. Blocks the thread.
    pub fn idle_generation(&self) -> Option<u64> {
        let generations = self.generations.blocking_lock();
        let is_idle = Arc::strong_count(&self.writers) == 1;
        is_idle.then_some(generations.current)
    }

    /// Records the generation at which the stored base matches the working folder, if any. Blocks the thread.
    pub fn set_clean_at(&self, generation: Option<u64>) {
        let mut generations = self.generations.blocking_lock();
        generations.clean = generation;
        if generation.is_some() {
            fs::File::create_new(&self.file).ok();
        }
    }
}
