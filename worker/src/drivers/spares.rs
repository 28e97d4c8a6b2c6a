//! MicroVMs of the default image and sizes that are already restored, and wait for a sandbox.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::NamedTempFile;
use tokio::sync::Notify;

use super::{GuestSpec, Machine};
use crate::agent::Agent;

#[derive(Default)]
pub struct Spares {
    ready: Mutex<Vec<Spare>>,
    requested: Notify,
}

/// A guest whose agent awaits `Prepare`.
pub struct Spare {
    pub guest_spec: GuestSpec,
    pub machine: Box<dyn Machine>,
    pub agent: Agent,
    /// A running VMM cannot open files, so it already has this file open as its volume. The sandbox's
    /// volume is cloned into it.
    pub volume: NamedTempFile,
}

impl Spares {
    pub fn take(&self, guest_spec: &GuestSpec) -> Option<Spare> {
        self.requested.notify_one();
        self.ready().extract_if(.., |spare| spare.guest_spec == *guest_spec).next()
    }

    pub fn add(&self, spare: Spare) {
        self.ready().push(spare);
    }

    pub fn count(&self, guest_spec: &GuestSpec) -> usize {
        self.ready().iter().filter(|spare| spare.guest_spec == *guest_spec).count()
    }

    /// Resolves once a start has asked for a spare, whether or not it got one.
    pub async fn requested(&self) {
        self.requested.notified().await;
    }

    pub fn end_with_other_image(&self, image: &Path) {
        // Ending a guest blocks, so the spares are dropped after the lock is released.
        let outdated: Vec<_> = self.ready().extract_if(.., |spare| spare.guest_spec.image != image).collect();
        drop(outdated);
    }

    pub fn end_all(&self) {
        self.ready().clear();
    }

    fn ready(&self) -> MutexGuard<'_, Vec<Spare>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
