//! A running guest, whatever its driver.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use berm_guest::protocol::Written;
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use super::saving::Saver;
use crate::agent::Agent;
use crate::drivers::Machine;
use crate::volumes::Volume;

pub struct Guest {
    pub machine: Box<dyn Machine>,
    pub agent: Agent,
    /// One checkpoint runs at a time.
    pub saver: Mutex<Saver>,
    /// Rises before a job is marked `running` and after its process ends, so it is odd in between.
    activity: AtomicU64,
}

/// Says that a process may be starting or running, for as long as it lives.
pub struct Busy<'a>(&'a AtomicU64);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl Guest {
    pub fn new(machine: Box<dyn Machine>, agent: Agent, volume: Volume) -> Self {
        Self { machine, agent, saver: Mutex::new(Saver::new(volume)), activity: AtomicU64::new(0) }
    }

    pub fn busy(&self) -> Busy<'_> {
        self.activity.fetch_add(1, Ordering::SeqCst);
        Busy(&self.activity)
    }

    /// A mark of this moment, if nothing in the guest could write. It stays the guest's
    /// [`Self::activity`] for as long as that remains so.
    pub async fn quiet_mark(&self) -> Result<Option<u64>> {
        let mark = self.activity();
        Ok((mark.is_multiple_of(2) && !self.agent.has_processes().await?).then_some(mark))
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
