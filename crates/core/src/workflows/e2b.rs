//! The jobs behind an E2B sandbox's pause, resume and deadline.

use anyhow::Result;
use berm_types::events::Reason;
use berm_types::id::JobId;
use sqlx::PgConnection;

use super::account_checks::{self, Demand};
use super::submit;
use super::work::Work;
use crate::engine::sandboxes::{RequestedState, Sandbox};
use crate::environments::e2b::OnTimeout;
use crate::environments::e2b::deadlines::{self, Timeout};

/// Whether a pause or a resume keeps the sandbox's processes.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Keep,
    Discard,
}

/// The sandbox counts as paused at once. It is saved when `job` has succeeded.
pub async fn pause(db: &mut PgConnection, sandbox: &Sandbox, job: &JobId, memory: Memory) -> Result<()> {
    deadlines::mark_paused(db, sandbox).await?;
    let work = match memory {
        Memory::Keep => Work::Pause { reason: Reason::Request, to_disk: false },
        Memory::Discard => Work::Stop { reason: Reason::Request },
    };
    submit::submit(db, sandbox, job, &work).await?;
    Ok(())
}

/// Resumes a paused sandbox, and returns the job that starts it. A running sandbox only has its deadline
/// extended.
pub async fn resume(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    timeout: Timeout,
    memory: Memory,
) -> Result<Option<JobId>> {
    account_checks::require(db, sandbox, Demand::Run).await?;
    if sandbox.requested_state != Some(RequestedState::Paused) {
        deadlines::extend(db, sandbox, timeout.seconds).await?;
        return Ok(None);
    }
    deadlines::mark_resumed(db, sandbox, timeout).await?;
    if memory == Memory::Discard {
        submit::submit_internal(db, sandbox, &Work::Stop { reason: Reason::Request }).await?;
    }
    let job = JobId::random();
    submit::submit(db, sandbox, &job, &Work::Start { reason: Reason::Request }).await?;
    Ok(Some(job))
}

/// Ends the timeout or the retention of an overdue sandbox.
pub async fn act_on_deadline(db: &mut PgConnection, sandbox: &Sandbox, action: OnTimeout) -> Result<()> {
    match action {
        OnTimeout::Kill => submit::submit_internal(db, sandbox, &Work::Delete).await,
        OnTimeout::Pause => pause(db, sandbox, &JobId::random(), Memory::Keep).await,
        OnTimeout::Stop => pause(db, sandbox, &JobId::random(), Memory::Discard).await,
    }
}
