//! Waiting for a job to end. A notification makes it fast, and a poll makes it certain.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_core::accounts::Scope;
use berm_core::db;
use berm_core::engine::jobs::{self, Job};
use berm_core::id::JobId;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::Api;
use crate::http::auth::Caller;

const POLL_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Waiters(Mutex<HashMap<String, watch::Sender<()>>>);

pub struct Waiter<'a> {
    waiters: &'a Waiters,
    job: &'a str,
    ended: watch::Receiver<()>,
}

impl Waiters {
    pub fn wake(&self, job: &str) {
        self.by_job().get(job).map(|waiters| waiters.send(()));
    }

    pub fn join<'a>(&'a self, job: &'a str) -> Waiter<'a> {
        Waiter { waiters: self, job, ended: self.by_job().entry(job.into()).or_default().subscribe() }
    }

    fn by_job(&self) -> MutexGuard<'_, HashMap<String, watch::Sender<()>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Waiter<'_> {
    /// Returns when the job has ended, or it is time to look.
    pub async fn pause(&mut self, limit: Duration) {
        timeout(limit.min(POLL_EVERY), self.ended.changed()).await.ok();
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut by_job = self.waiters.by_job();
        // Let go under the lock, so that of two who leave together the second sees nobody left.
        self.ended = watch::channel(()).1;
        if by_job.get(self.job).is_some_and(watch::Sender::is_closed) {
            by_job.remove(self.job);
        }
    }
}

/// The job once it has ended, or as it is when `limit` has passed or this process is ending.
pub async fn until_ended(caller: &Caller, id: &JobId, limit: Duration) -> Result<Job> {
    in_scope(&caller.api, caller.scope(), id, limit).await
}

pub async fn in_scope(api: &Api, scope: &Scope, id: &JobId, limit: Duration) -> Result<Job> {
    let deadline = Instant::now() + limit;
    let mut waiter = api.waiters.join(id.as_str());
    loop {
        let last = Instant::now() >= deadline || api.shutdown.is_cancelled();
        match async { jobs::get(&mut *api.pool.acquire().await?, scope, id).await }.await {
            Ok(job) if job.finished_at.is_none() && !last => {}
            Err(error) if db::is_transient(&error) && !last => {}
            result => return result,
        }
        waiter.pause(deadline - Instant::now()).await;
    }
}
