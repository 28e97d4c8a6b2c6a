//! The guests and Runs on this worker that calls can reach.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berm_types::id::{RunId, SandboxId};

use super::guest_handle::GuestHandle;
use crate::recorder::SpoolReader;

#[derive(Default)]
pub struct Endpoints(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// Each call holds a clone of the `Arc` for as long as it uses the guest.
    guests: HashMap<SandboxId, Arc<GuestHandle>>,
    outputs: HashMap<SandboxId, (RunId, Arc<SpoolReader>)>,
}

/// Removes a sandbox's entry from one table when it is dropped.
pub struct Registration<'a> {
    endpoints: &'a Endpoints,
    sandbox: &'a SandboxId,
    remove: fn(&Endpoints, &SandboxId),
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        (self.remove)(self.endpoints, self.sandbox);
    }
}

impl Endpoints {
    /// Keeps the handle that the sandbox has, if it has one.
    pub fn register_guest(&self, sandbox: &SandboxId, new_handle: impl FnOnce() -> GuestHandle) {
        self.tables().guests.entry(sandbox.clone()).or_insert_with(|| new_handle().into());
    }

    pub fn guest(&self, sandbox: &SandboxId) -> Option<Arc<GuestHandle>> {
        self.tables().guests.get(sandbox).cloned()
    }

    /// Calls that are under way go on, and new calls are turned away.
    pub fn unregister_guest(&self, sandbox: &SandboxId) {
        self.tables().guests.remove(sandbox);
    }

    /// Also cuts off the calls that are under way.
    pub fn disconnect_guest(&self, sandbox: &SandboxId) {
        if let Some(handle) = self.tables().guests.remove(sandbox) {
            handle.disconnected.cancel();
        }
    }

    pub fn unregister_guest_on_drop<'a>(&'a self, sandbox: &'a SandboxId) -> Registration<'a> {
        Registration { endpoints: self, sandbox, remove: Self::unregister_guest }
    }

    /// Returns false, and changes nothing, if a call is using the guest.
    pub fn unregister_guest_if_unused(&self, sandbox: &SandboxId) -> bool {
        let mut tables = self.tables();
        let is_unused = tables.guests.get(sandbox).is_none_or(|handle| Arc::strong_count(handle) == 1);
        if is_unused {
            tables.guests.remove(sandbox);
        }
        is_unused
    }

    pub fn publish_output<'a>(
        &'a self,
        sandbox: &'a SandboxId,
        run: &RunId,
        spool: SpoolReader,
    ) -> Registration<'a> {
        self.tables().outputs.insert(sandbox.clone(), (run.clone(), Arc::new(spool)));
        Registration { endpoints: self, sandbox, remove: Self::withdraw_output }
    }

    pub fn output(&self, sandbox: &SandboxId, run: &RunId) -> Option<Arc<SpoolReader>> {
        let (running, spool) = self.tables().outputs.get(sandbox).cloned()?;
        (running == *run).then_some(spool)
    }

    fn withdraw_output(&self, sandbox: &SandboxId) {
        self.tables().outputs.remove(sandbox);
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
