//! MicroVMs that are already restored from a boot snapshot, and wait for a sandbox.

mod demand;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use berm_core::engine::sandboxes::Profile;
use tempfile::NamedTempFile;
use tokio::sync::Notify;

use self::demand::Demand;
pub use self::demand::Wanted;
use super::{GuestSpec, Machine};
use crate::agent::Agent;

#[derive(Default)]
pub struct Spares {
    ready: Mutex<Vec<Spare>>,
    demand: Mutex<Demand>,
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
    pub fn take(&self, guest_spec: &GuestSpec, profile: Profile) -> Option<Spare> {
        self.demand().note_start(guest_spec, profile, Instant::now());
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

    /// The spares to keep: the `defaults`, and up to `budget` more for recent demand.
    pub fn wanted(&self, defaults: Vec<Wanted>, budget: usize) -> Vec<Wanted> {
        self.demand().raise(defaults, budget, Instant::now())
    }

    pub fn end_all_but(&self, wanted: &[Wanted]) {
        let mut places = wanted.to_vec();
        let is_surplus = |spare: &mut Spare| {
            let has_room = |place: &&mut Wanted| place.guest_spec == spare.guest_spec && place.count > 0;
            let Some(place) = places.iter_mut().find(has_room) else { return true };
            place.count -= 1;
            false
        };
        // Ending a guest blocks, so the spares are dropped after the lock is released.
        let surplus: Vec<_> = self.ready().extract_if(.., is_surplus).collect();
        drop(surplus);
    }

    pub fn end_all(&self) {
        self.ready().clear();
    }

    fn demand(&self) -> MutexGuard<'_, Demand> {
        self.demand.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ready(&self) -> MutexGuard<'_, Vec<Spare>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
