//! Keeps one supervisor task for each sandbox that this worker holds, and wakes it when there may be news.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_core::engine::placement::{self, Held};
use berm_types::id::SandboxId;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::host::Host;
use crate::supervisor;

/// A notification can be lost, as during an outage of Postgres. This poll makes up for that.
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

    /// Wakes a sandbox's task for each notification that names the sandbox.
    pub async fn listen(&self) {
        let wake = |payload: &str| {
            if let Ok(sandbox) = payload.parse() {
                metrics::counter!("berm_deliveries_total").increment(1);
                self.wake(&sandbox);
            }
        };
        berm_core::db::listen(&self.host.pool, self.host.id.as_str(), wake).await;
    }

    /// Wakes each task whose sandbox needs attention or was taken away, and starts the tasks that are missing.
    pub async fn poll(&self) {
        loop {
            self.drop_stale_volumes().await.ok();
            if let Ok(held) = self.held().await {
                let mut without_sandbox: HashSet<SandboxId> = self.wakers().keys().cloned().collect();
                for sandbox in held {
                    let has_task = without_sandbox.remove(&sandbox.id);
                    if sandbox.needs_attention || !has_task {
                        self.wake(&sandbox.id);
                    }
                }
                without_sandbox.iter().for_each(|id| self.wake(id));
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
        self.host.volumes.remove_unless_held(found, held.iter().map(|sandbox| (&sandbox.id, sandbox.epoch)));
        Ok(())
    }

    pub async fn drained(&self) {
        for sandbox in self.held().await.unwrap_or_default() {
            self.wake(&sandbox.id);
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

    async fn held(&self) -> Result<Vec<Held>> {
        placement::held_by(&self.host.pool, &self.host.id).await
    }

    fn wakers(&self) -> MutexGuard<'_, HashMap<SandboxId, watch::Sender<()>>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
