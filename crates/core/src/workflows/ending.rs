//! What happens to a sandbox and its jobs when its guest ends in good order: by a stop, or by hibernating.

use anyhow::Result;
use berm_types::events::Reason;
use berm_types::jobs::{JobKind, JobStatus};
use sqlx::PgConnection;

use super::work::Work;
use super::{finish, recovery, submit};
use crate::engine::jobs::{self, Job};
use crate::engine::placement;
use crate::engine::sandboxes::{self, Sandbox, State};
use crate::environments::processes::{self, services};

/// Records the stop of a saved sandbox that has no guest left, and ends the `job` that asked for it. Any stored
/// memory is discarded. Jobs that arrived during the stop get a new placement.
pub async fn stop(db: &mut PgConnection, sandbox: &Sandbox, job: Option<&Job>, reason: Reason) -> Result<()> {
    sandboxes::transition(db, sandbox, State::Stopped, reason, None).await?;
    processes::mark_all_lost(db, sandbox).await?;
    interrupt_parked_run(db, sandbox).await?;
    if let Some(job) = job
        && let Work::Rollback(rollback) = Work::of(job)?
    {
        rollback.apply(db, sandbox).await?;
    }
    placement::release(db, sandbox).await?;
    let released = sandboxes::reread(db, &sandbox.id).await?;
    if let Some(job) = job {
        finish::succeed_with_owner(db, &released, job).await?;
    }
    // Unless a client asked for the stop, services that should be running come back by themselves.
    if reason != Reason::Request && services::has_awake_service_to_restart(db, &released).await? {
        submit::queue_restart(db, &released).await?;
    }
    placement::dispatch_if_waiting(db, &released).await
}

/// Takes a hibernated sandbox from its worker, and ends the `job` that asked for that. A parked Run stays
/// running, and gets the sandbox a new placement, as any other job does.
pub async fn release_hibernated(db: &mut PgConnection, sandbox: &Sandbox, job: Option<&Job>) -> Result<()> {
    placement::release(db, sandbox).await?;
    jobs::clear_overdue(db, &sandbox.id).await?;
    let released = sandboxes::reread(db, &sandbox.id).await?;
    let unfinished = jobs::unfinished(db, &sandbox.id).await?;
    // A stop that goes ahead was only meant to take the sandbox off its worker.
    let fulfilled = unfinished.iter().filter(|other| other.ahead && other.kind == JobKind::Stop);
    for job in job.into_iter().chain(fulfilled) {
        if jobs::is_unfinished(db, &job.id).await? {
            finish::succeed_with_owner(db, &released, job).await?;
        }
    }
    placement::dispatch_if_waiting(db, &released).await
}

/// Ends the Run that was parked for a move, if there is one. Call only while the sandbox has no guest.
pub async fn interrupt_parked_run(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let failure = recovery::interruption("The Run could not be moved to another worker.");
    for job in jobs::unfinished(db, &sandbox.id).await? {
        if job.kind == JobKind::Run && job.status == JobStatus::Running {
            finish::abandon(db, &job, JobStatus::Interrupted, &failure).await?;
        }
    }
    Ok(())
}
