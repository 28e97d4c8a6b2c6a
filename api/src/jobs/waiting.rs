//! Waiting for a job to end.

use std::time::Duration;

use anyhow::Result;
use berm_core::db;
use berm_core::engine::scope::Scope;
use berm_core::workflows::reports::{self, JobReport};
use berm_types::id::JobId;
use tokio::time::Instant;

use crate::http::auth::Caller;
use crate::state::Api;

/// The job once it has ended, or as it is when `limit` has passed or this process is ending.
pub async fn until_ended(caller: &Caller, id: &JobId, limit: Duration) -> Result<JobReport> {
    in_scope(&caller.api, caller.scope(), id, limit).await
}

pub async fn in_scope(api: &Api, scope: &Scope, id: &JobId, limit: Duration) -> Result<JobReport> {
    let deadline = Instant::now() + limit;
    let mut waiter = api.waiters.join(id.as_str());
    loop {
        let last = Instant::now() >= deadline || api.shutdown.is_cancelled();
        match async { reports::get(&mut *api.pool.acquire().await?, scope, id).await }.await {
            Ok(job) if job.finished_at.is_none() && !last => {}
            Err(error) if db::is_transient(&error) && !last => {}
            result => return result,
        }
        waiter.pause(deadline - Instant::now()).await;
    }
}
