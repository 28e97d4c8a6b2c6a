//! One task for each sandbox that this worker holds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_core::engine::placement;
use berm_core::id::SandboxId;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::host::Host;
use crate::supervisor;

/// Deliveries make things fast. This poll makes them certain.
const POLL_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Registry {
    host: Arc<Host>,
    wakers: Arc<Mutex<HashMap<SandboxId, watch::Sender<()>>>>,
    tasks: TaskTracker,
    aborted: CancellationToken,
}

impl Registry {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, wakers: Arc::default(), tasks: TaskTracker::new(), aborted: CancellationToken::new() }
    }

    /// Makes the sandbox's task look at the database, after starting the task if need be.
    pub fn wake(&self, id: &SandboxId) {
        let mut wakers = self.wakers();
        if let Some(waker) = wakers.get(id)
            && waker.send(()).is_ok()
        {
            return;
        }
        let (waker, woken) = watch::channel(());
        wakers.insert(id.clone(), waker);
        metrics::gauge!("berm_sandboxes").set(wakers.len() as f64);
        let task = self.clone().tend(id.clone(), woken).instrument(tracing::info_span!("sandbox", %id));
        self.tasks.spawn(self.aborted.clone().run_until_cancelled_owned(task));
    }

    async fn tend(self, id: SandboxId, mut woken: watch::Receiver<()>) {
        loop {
            woken.mark_unchanged();
            if let Err(error) = supervisor::supervise(&self.host, &id, &woken).await {
                tracing::error!("{error:#}");
                woken.mark_unchanged();
            }
            // Decided under the lock, so that no wake-up falls between this task and the next.
            let mut wakers = self.wakers();
            if !woken.has_changed().unwrap_or(false) {
                wakers.remove(&id);
                metrics::gauge!("berm_sandboxes").set(wakers.len() as f64);
                return;
            }
        }
    }

    /// Wakes each task whose sandbox has jobs or was taken away, and starts those that are missing.
    pub async fn poll(&self) {
        loop {
            self.drop_stale_volumes().await.ok();
            if let Ok(held) = self.held().await {
                let mut due: HashMap<_, _> = self.wakers().keys().map(|id| (id.clone(), true)).collect();
                for (id, _, has_jobs) in held {
                    due.entry(id).and_modify(|due| *due = has_jobs).or_insert(true);
                }
                due.iter().filter(|(_, due)| **due).for_each(|(id, _)| self.wake(id));
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    /// Removes the volumes of sandboxes that were deleted or moved while no task watched them. They are
    /// listed before Postgres is asked, so that the volume of a sandbox placed meanwhile is not among them.
    pub async fn drop_stale_volumes(&self) -> Result<()> {
        let found = self.host.volumes.list()?;
        if found.is_empty() {
            return Ok(());
        }
        let held = self.held().await?;
        self.host.volumes.remove_unless_held(found, held.iter().map(|(id, epoch, _)| (id, *epoch)));
        Ok(())
    }

    pub async fn drained(&self) {
        for (id, ..) in self.held().await.unwrap_or_default() {
            self.wake(&id);
        }
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Ends what is left of guests, without saving.
    pub async fn abort(&self) {
        self.aborted.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn held(&self) -> Result<Vec<(SandboxId, i64, bool)>> {
        placement::held_by(&mut *self.host.pool.acquire().await?, &self.host.id).await
    }

    fn wakers(&self) -> MutexGuard<'_, HashMap<SandboxId, watch::Sender<()>>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
