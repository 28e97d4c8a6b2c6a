//! Keeps one supervisor task for each sandbox that this worker holds, and wakes the task when the sandbox may
//! have changed.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_core::engine::placement::{self, HeldSandbox};
use berm_types::id::SandboxId;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::host::Host;
use crate::supervisor;

/// The poll makes up for lost notifications, as during an outage of Postgres.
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
        let task = self.clone().run_task(id.clone(), woken).instrument(tracing::info_span!("sandbox", %id));
        self.tasks.spawn(self.aborted.clone().run_until_cancelled_owned(task));
    }

    /// Runs the supervisor, and runs it again if a wake-up arrived in the meantime.
    async fn run_task(self, id: SandboxId, mut woken: watch::Receiver<()>) {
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
            self.remove_stale_volumes().await.ok();
            if let Ok(held) = self.held().await {
                let mut orphaned_tasks: HashSet<SandboxId> = self.wakers().keys().cloned().collect();
                for sandbox in held {
                    let has_task = orphaned_tasks.remove(&sandbox.id);
                    if sandbox.needs_attention || !has_task {
                        self.wake(&sandbox.id);
                    }
                }
                for id in &orphaned_tasks {
                    self.wake(id);
                }
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    /// Removes the volumes of sandboxes that were deleted or moved while no task watched them. The volumes
    /// are listed before Postgres is asked, so that a sandbox placed in between keeps its volume.
    pub async fn remove_stale_volumes(&self) -> Result<()> {
        let found = self.host.volumes.list()?;
        if found.is_empty() {
            return Ok(());
        }
        let held = self.held().await?;
        self.host.volumes.remove_unless_held(found, held.iter().map(|sandbox| (&sandbox.id, sandbox.epoch)));
        Ok(())
    }

    /// Wakes every sandbox so that it sees the shutdown, and waits for all tasks to end.
    pub async fn drain(&self) {
        for sandbox in self.held().await.unwrap_or_default() {
            self.wake(&sandbox.id);
        }
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Ends the remaining guests, without saving.
    pub async fn abort(&self) {
        self.aborted.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn held(&self) -> Result<Vec<HeldSandbox>> {
        placement::held_by(&self.host.pool, &self.host.id).await
    }

    fn wakers(&self) -> MutexGuard<'_, HashMap<SandboxId, watch::Sender<()>>> {
        self.wakers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
