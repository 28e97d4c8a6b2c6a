//! Tracks the requests in this process that wait for jobs. A Postgres notification wakes them. They also
//! poll, in case the notification is lost.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::fairness;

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
        if let Some(sender) = self.by_job().get(job) {
            sender.send(()).ok();
        }
    }

    pub fn subscribe<'a>(&'a self, job: &'a str) -> Waiter<'a> {
        Waiter { waiters: self, job, ended: self.by_job().entry(job.into()).or_default().subscribe() }
    }

    fn by_job(&self) -> MutexGuard<'_, HashMap<String, watch::Sender<()>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Waiter<'_> {
    /// Returns when the job ends, when `limit` has passed, or when the next poll is due.
    pub async fn wait(&mut self, limit: Duration) {
        fairness::release_slot();
        timeout(limit.min(POLL_EVERY), self.ended.changed()).await.ok();
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut by_job = self.waiters.by_job();
        // Drop the receiver under the lock. If two waiters leave at once, the second then sees that no
        // receiver is left, and removes the entry.
        self.ended = watch::channel(()).1;
        if by_job.get(self.job).is_some_and(watch::Sender::is_closed) {
            by_job.remove(self.job);
        }
    }
}
