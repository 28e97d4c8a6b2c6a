//! Waiting for a job to end.

use std::time::Duration;

use anyhow::{Result, bail};
use berm_core::db;
use berm_core::engine::scope::Scope;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::reports::{self, JobReport};
use berm_types::failure::{Code, Failure};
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

/// Returns the job's outcome. Fails with the job's error, or with `request_timeout` if the job is still
/// unfinished after the usual wait plus `allowed_time`.
pub async fn until_succeeded(
    api: &Api,
    scope: &Scope,
    id: &JobId,
    allowed_time: Duration,
) -> Result<Outcome> {
    let job = until_ended_in_scope(api, scope, id, api.settings.wait() + allowed_time).await?;
    match (job.outcome, job.error) {
        (_, Some(failure)) => bail!(failure),
        (Some(outcome), None) => Ok(outcome),
        (None, None) => bail!(still_running(id)),
    }
}

pub fn still_running(id: &JobId) -> Failure {
    Failure::new(
        Code::RequestTimeout,
        format!("The job has not ended yet, and goes on. Follow it at /v1/jobs/{id}."),
    )
}
