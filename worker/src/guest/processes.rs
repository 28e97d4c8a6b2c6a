//! What the worker knows of the processes in one guest's table.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use berm_types::id::ProcessId;
use tokio::sync::watch;
use tokio::time::Instant;

/// For this long after a service has started, a connection to a closed port waits for the port to open.
const PORT_WAIT_AFTER_SERVICE_START: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct KnownProcesses(Arc<watch::Sender<State>>);

#[derive(Default)]
pub struct State {
    /// The running processes, and whether each keeps the sandbox awake.
    running: HashMap<ProcessId, bool>,
    may_hold_output: bool,
    is_loaded: bool,
    last_service_start: Option<Instant>,
}

impl State {
    pub fn running_ids(&self) -> Vec<ProcessId> {
        self.running.keys().cloned().collect()
    }
}

impl KnownProcesses {
    /// Whether the running processes have been read from the database, and the services started.
    pub fn is_loaded(&self) -> bool {
        self.0.borrow().is_loaded
    }

    pub fn mark_loaded(&self) {
        self.0.send_modify(|state| state.is_loaded = true);
    }

    pub fn add(&self, id: &ProcessId, keeps_awake: bool) {
        self.0.send_modify(|state| {
            state.running.insert(id.clone(), keeps_awake);
            state.may_hold_output = true;
        });
    }

    pub fn remove(&self, id: &ProcessId) {
        self.0.send_modify(|state| {
            state.running.remove(id);
        });
    }

    pub fn remove_all(&self) {
        self.0.send_modify(|state| state.running.clear());
    }

    pub fn note_service_start(&self) {
        self.0.send_modify(|state| state.last_service_start = Some(Instant::now()));
    }

    /// Whether a service may be about to open its port.
    pub fn is_service_starting(&self) -> bool {
        self.0
            .borrow()
            .last_service_start
            .is_some_and(|start| start.elapsed() < PORT_WAIT_AFTER_SERVICE_START)
    }

    pub fn has_running(&self) -> bool {
        !self.0.borrow().running.is_empty()
    }

    pub fn has_keep_awake_process(&self) -> bool {
        self.0.borrow().running.values().any(|keeps_awake| *keeps_awake)
    }

    /// True once the guest has had any process.
    pub fn may_hold_output(&self) -> bool {
        self.0.borrow().may_hold_output
    }

    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }
}
