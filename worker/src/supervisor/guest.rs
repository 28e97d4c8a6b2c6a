//! A running guest, whatever its driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use berm_protocol::agent::Written;
use tokio::sync::Mutex;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::activity::{Activity, Busy};
use super::saving::Saver;
use crate::agent::{Agent, lost};
use crate::disk::Volume;
use crate::drivers::Machine;
use crate::egress::Egress;

pub struct Guest {
    /// Its connections outlast a pause in memory.
    _egress: AbortOnDropHandle<Result<()>>,
    pub machine: Box<dyn Machine>,
    pub agent: Arc<Agent>,
    /// One checkpoint runs at a time.
    pub saver: Mutex<Saver>,
    pub activity: Arc<Activity>,
    processes_frozen: AtomicBool,
}

impl Guest {
    pub fn new(machine: Box<dyn Machine>, agent: Agent, volume: Volume, egress: &Arc<Egress>) -> Self {
        let agent = Arc::new(agent);
        Self {
            _egress: AbortOnDropHandle::new(tokio::spawn(
                egress.clone().serve(machine.gate(), agent.clone()),
            )),
            machine,
            agent,
            saver: Mutex::new(Saver::new(volume)),
            activity: Arc::default(),
            processes_frozen: false.into(),
        }
    }

    /// For one whose processes were frozen before its memory was saved.
    pub fn paused(self) -> Self {
        Self { processes_frozen: true.into(), ..self }
    }

    pub async fn set_suspended(&self, suspended: bool) -> Result<()> {
        self.machine.set_suspended(suspended).await.map_err(lost)
    }

    pub async fn freeze_processes(&self) -> Result<()> {
        self.processes_frozen.store(true, Ordering::SeqCst);
        self.agent.set_processes_frozen(true).await
    }

    pub async fn thaw_processes(&self) -> Result<()> {
        let _busy = self.busy();
        if self.processes_frozen.swap(false, Ordering::SeqCst) {
            self.agent.set_processes_frozen(false).await?;
        }
        Ok(())
    }

    /// Whether the last checkpoint is sure to hold everything: nothing has run since, and the volume
    /// confirms that nothing was written, by the kernel either.
    pub async fn is_saved(&self) -> Result<bool> {
        let mut saver = self.saver.lock().await;
        if saver.complete_at.is_some()
            && saver.complete_at == self.activity.mark()
            && self.flush().await? != Written::Nothing
        {
            saver.complete_at = None;
        }
        Ok(saver.complete_at == Some(self.activity.count()))
    }

    pub fn busy(&self) -> Busy<'_> {
        self.activity.busy()
    }

    /// A mark of this moment, if nothing in the guest could write. It stays the count of its
    /// activity for as long as that remains so.
    pub async fn quiet_mark(&self) -> Result<Option<u64>> {
        let mark = self.activity.mark();
        Ok(if mark.is_some() && !self.agent.has_running_processes().await? { mark } else { None })
    }

    pub async fn flush(&self) -> Result<Written> {
        self.agent.flush(self.machine.filesystem()).await
    }

    /// Does `work` while the volume is frozen.
    pub async fn frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let working = async {
            let Some(filesystem) = self.machine.filesystem() else { return work() };
            block_in_place(|| filesystem.freeze())?;
            let result = work();
            block_in_place(|| filesystem.thaw())?;
            result
        };
        self.agent.frozen(working).await
    }
}
