//! A running guest, whatever its driver.

pub mod git;
pub mod processes;
pub mod save_state;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use berm_protocol::agent::VolumeChanges;
use tokio::sync::Mutex;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use self::processes::KnownProcesses;
use self::save_state::SaveTracker;
use crate::agent::{Agent, lost};
use crate::disk::Volume;
use crate::drivers::Machine;
use crate::egress::Egress;

/// Dropping it ends the guest. The machine comes before the volume, so that it ends first.
pub struct Guest {
    /// Carries the guest's outbound connections, which outlast a pause in memory.
    _egress: AbortOnDropHandle<Result<()>>,
    pub machine: Box<dyn Machine>,
    pub agent: Arc<Agent>,
    /// A checkpoint holds this lock, so only one runs at a time.
    pub volume: Mutex<Volume>,
    pub saves: SaveTracker,
    pub processes: KnownProcesses,
    /// Whether this worker has sent the guest a secret, or a prompt of a Session.
    pub was_sent_secrets: AtomicBool,
    processes_frozen: AtomicBool,
}

fn serve_egress(
    egress: &Arc<Egress>,
    machine: &dyn Machine,
    agent: &Arc<Agent>,
) -> AbortOnDropHandle<Result<()>> {
    AbortOnDropHandle::new(tokio::spawn(egress.clone().serve(machine.interceptor(), agent.clone())))
}

impl Guest {
    pub fn new(machine: Box<dyn Machine>, agent: Agent, volume: Volume, egress: &Arc<Egress>) -> Self {
        let agent = Arc::new(agent);
        Self {
            _egress: serve_egress(egress, &*machine, &agent),
            machine,
            agent,
            volume: Mutex::new(volume),
            saves: SaveTracker::default(),
            processes: KnownProcesses::default(),
            was_sent_secrets: false.into(),
            processes_frozen: false.into(),
        }
    }

    /// For a guest whose agent has detached, and has been greeted again.
    pub fn with_agent(self, agent: Agent, egress: &Arc<Egress>) -> Self {
        let agent = Arc::new(agent);
        Self { _egress: serve_egress(egress, &*self.machine, &agent), agent, ..self }
    }

    /// For a guest that was loaded from stored memory, in which its processes are frozen.
    pub fn with_frozen_processes(self) -> Self {
        Self { processes_frozen: true.into(), ..self }
    }

    /// Halts or resumes the whole guest, its agent included.
    pub async fn set_suspended(&self, suspended: bool) -> Result<()> {
        self.machine.set_suspended(suspended).await.map_err(lost)
    }

    /// Halts the user's processes. The agent keeps answering.
    pub async fn freeze_processes(&self) -> Result<()> {
        self.processes_frozen.store(true, Ordering::SeqCst);
        self.agent.set_processes_frozen(true).await
    }

    pub async fn thaw_processes(&self) -> Result<()> {
        let _writer = self.saves.writer();
        if self.processes_frozen.swap(false, Ordering::SeqCst) {
            self.agent.set_processes_frozen(false).await?;
        }
        Ok(())
    }

    /// Whether the last checkpoint is sure to hold everything. The volume must confirm that nothing was
    /// written, not even by the guest's kernel.
    pub async fn is_saved(&self) -> Result<bool> {
        let _no_checkpoint_meanwhile = self.volume.lock().await;
        let seems_saved = self.saves.state().is_saved();
        if seems_saved && self.flush().await? != VolumeChanges::Nothing {
            self.saves.state().volume_was_written();
        }
        Ok(self.saves.state().is_saved())
    }

    /// Syncs the volume, and tells whether anything was written since it was last frozen.
    pub async fn flush(&self) -> Result<VolumeChanges> {
        self.agent.flush(self.machine.filesystem()).await
    }

    pub async fn while_volume_is_frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let working = async {
            // In a MicroVM the agent has frozen the filesystem. The host must do that for a container.
            let Some(filesystem) = self.machine.filesystem() else { return work() };
            block_in_place(|| filesystem.freeze())?;
            let result = work();
            block_in_place(|| filesystem.thaw())?;
            result
        };
        self.agent.while_frozen(working).await
    }
}
