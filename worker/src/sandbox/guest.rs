//! A running guest, whatever its driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Result;
use berm_guest::protocol::Written;
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use super::saving::Saver;
use crate::agent::{Agent, lost};
use crate::drivers::Machine;
use crate::volumes::Volume;

pub struct Guest {
    pub machine: Box<dyn Machine>,
    pub agent: Arc<Agent>,
    /// One checkpoint runs at a time.
    pub saver: Mutex<Saver>,
    /// Rises whenever a [`Busy`] begins or ends.
    activity: AtomicU64,
    busy: AtomicU64,
    processes_frozen: AtomicBool,
}

/// Says that something may be writing, for as long as it lives.
pub struct Busy<'a>(&'a Guest);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.activity.fetch_add(1, Ordering::SeqCst);
        self.0.busy.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Guest {
    pub fn new(machine: Box<dyn Machine>, agent: Agent, volume: Volume) -> Self {
        Self {
            machine,
            agent: Arc::new(agent),
            busy: 0.into(),
            saver: Mutex::new(Saver::new(volume)),
            activity: AtomicU64::new(0),
            processes_frozen: false.into(),
        }
    }

    /// One whose processes were frozen before its memory was saved.
    pub fn paused(machine: Box<dyn Machine>, agent: Agent, volume: Volume) -> Self {
        Self { processes_frozen: true.into(), ..Self::new(machine, agent, volume) }
    }

    pub async fn set_suspended(&self, suspended: bool) -> Result<()> {
        self.machine.set_suspended(suspended).await.map_err(lost)
    }

    /// A guest that is saved has no processes, and is spared the question.
    pub async fn freeze_processes(&self) -> Result<()> {
        if !self.is_saved().await {
            self.agent.set_processes_frozen(true).await?;
            self.processes_frozen.store(true, Ordering::SeqCst);
        }
        Ok(())
    }

    pub async fn thaw_processes(&self) -> Result<()> {
        let _busy = self.busy();
        if self.processes_frozen.swap(false, Ordering::SeqCst) {
            self.agent.set_processes_frozen(false).await?;
        }
        Ok(())
    }

    /// Whether the last checkpoint is sure to hold everything.
    pub async fn is_saved(&self) -> bool {
        self.saver.lock().await.complete_at == Some(self.activity())
    }

    pub fn busy(&self) -> Busy<'_> {
        self.busy.fetch_add(1, Ordering::SeqCst);
        self.activity.fetch_add(1, Ordering::SeqCst);
        Busy(self)
    }

    /// A mark of this moment, if nothing in the guest could write. It stays the guest's
    /// [`Self::activity`] for as long as that remains so.
    pub async fn quiet_mark(&self) -> Result<Option<u64>> {
        let mark = self.activity();
        let frozen = self.processes_frozen.load(Ordering::SeqCst);
        Ok((self.busy.load(Ordering::SeqCst) == 0 && (frozen || !self.agent.has_processes().await?))
            .then_some(mark))
    }

    pub fn activity(&self) -> u64 {
        self.activity.load(Ordering::SeqCst)
    }

    pub async fn flush(&self) -> Result<Written> {
        match self.machine.filesystem() {
            Some(filesystem) => block_in_place(|| filesystem.flush()),
            None => self.agent.flush().await,
        }
    }

    /// Does `work` while the volume is frozen.
    pub async fn frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(filesystem) = self.machine.filesystem() else {
            return self.agent.frozen(async { work() }).await;
        };
        block_in_place(|| filesystem.freeze())?;
        let result = work();
        block_in_place(|| filesystem.thaw())?;
        result
    }
}
