//! Cancelling a job.

use anyhow::{Result, bail};
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use berm_types::jobs::{JobKind, JobStatus};
use sqlx::PgConnection;

use super::{finish, reports};
use crate::engine::jobs::{self, Job};
use crate::engine::placement;
use crate::engine::sandboxes::{self, Sandbox};
use crate::engine::scope::Scope;

/// A queued job ends at once. A running job ends once its worker has killed it.
pub async fn cancel(db: &mut PgConnection, scope: &Scope, id: &JobId) -> Result<()> {
    let kind = reports::get(db, scope, id).await?.kind;
    if !kind.has_sandbox() {
        return finish::abandon_without_sandbox(db, id, kind, &cancelled()).await;
    }
    let Some((sandbox, job)) = lock_sandbox_of(db, id).await? else { return Ok(()) };
    match job.status {
        JobStatus::Queued if kind == JobKind::Reload => {
            bail!(Failure::new(
                Code::NotCancellable,
                "Without this job, a server would keep its old Secrets."
            ))
        }
        JobStatus::Queued => {
            let failure = Failure::new(Code::Cancelled, "The job was cancelled before it started.");
            finish::abandon(db, &job, JobStatus::Cancelled, &failure).await
        }
        // The Run is parked in stored memory. Its processes are killed before the guest resumes any.
        _ if kind == JobKind::Run && sandbox.worker_id.is_none() => {
            finish::abandon(db, &job, JobStatus::Cancelled, &cancelled()).await
        }
        _ if kind.can_be_killed() => {
            jobs::request_kill(db, id).await?;
            placement::dispatch(db, &sandbox).await
        }
        _ => bail!(Failure::new(Code::NotCancellable, format!("A {kind} job runs to its end once started."))),
    }
}

/// Returns `None` if the job has finished.
async fn lock_sandbox_of(db: &mut PgConnection, id: &JobId) -> Result<Option<(Sandbox, Job)>> {
    let mut locked: Option<Sandbox> = None;
    // A deployment's job can move to another sandbox while this waits for the lock.
    while let Some(job) = jobs::get_unfinished(db, id).await? {
        match locked {
            Some(sandbox) if sandbox.id == job.sandbox_id => return Ok(Some((sandbox, job))),
            _ => locked = sandboxes::lock(db, &job.sandbox_id).await?,
        }
        if locked.is_none() {
            break;
        }
    }
    Ok(None)
}

/// Ends the job if a kill was requested, and returns whether it did. Call just before a step that cannot be
/// undone.
pub(super) async fn end_if_requested(db: &mut PgConnection, job: &Job) -> Result<bool> {
    let is_requested = jobs::is_kill_requested(db, &job.id).await?;
    if is_requested {
        finish::abandon(db, job, JobStatus::Cancelled, &cancelled()).await?;
    }
    Ok(is_requested)
}

fn cancelled() -> Failure {
    Failure::new(Code::Cancelled, "The job was cancelled.")
}
