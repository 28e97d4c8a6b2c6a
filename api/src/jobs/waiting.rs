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

/// Returns the job once it has ended. Returns it unfinished if `limit` passes or this process shuts down.
pub async fn until_ended(caller: &Caller, id: &JobId, limit: Duration) -> Result<JobReport> {
    until_ended_in_scope(&caller.api, caller.scope(), id, limit).await
}

/// Like [`until_ended`], for a request that has no [`Caller`].
pub async fn until_ended_in_scope(
    api: &Api,
    scope: &Scope,
    id: &JobId,
    limit: Duration,
) -> Result<JobReport> {
    let deadline = Instant::now() + limit;
    let mut waiter = api.waiters.subscribe(id.as_str());
    loop {
        let is_last_try = Instant::now() >= deadline || api.shutdown.is_cancelled();
        let read = async { reports::get(&mut *api.pool.acquire().await?, scope, id).await };
        match read.await {
            Ok(job) if job.finished_at.is_none() && !is_last_try => {}
            Err(error) if db::is_transient(&error) && !is_last_try => {}
            result => return result,
        }
        waiter.wait(deadline - Instant::now()).await;
    }
}
