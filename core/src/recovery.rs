//! What happens to a sandbox and its jobs when its guest ends without a stop.

use anyhow::{Context, Result};
use sqlx::PgConnection;

use crate::events::{self, EventKind, Reason};
use crate::failure::{Code, Failure};
use crate::id::JobId;
use crate::jobs::{self, JobStatus, Work};
use crate::placement;
use crate::sandboxes::{self, Sandbox, State};

/// A repeatable job that keeps ending its guest or its worker is given up after this many tries.
const MAX_ATTEMPTS: i32 = 5;

/// What the sandbox restarts from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Remains {
    /// The volume on its worker's disk, so it stays with that worker and keeps its epoch.
    Volume,
    /// Its last checkpoint, on any worker.
    Checkpoint,
}

pub async fn recover(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    reason: Reason,
    remains: Remains,
) -> Result<()> {
    let cause = match reason {
        Reason::WorkerLost => "The sandbox's worker was lost.",
        Reason::WorkerRestarted => "The sandbox's worker restarted.",
        Reason::VolumeDamaged => "The sandbox's volume had an I/O error.",
        _ => "The sandbox's guest ended or stopped answering.",
    };
    recover_from(db, sandbox, reason, remains, cause).await
}

/// `cause` is a sentence for clients.
pub async fn recover_from(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    reason: Reason,
    remains: Remains,
    cause: &str,
) -> Result<()> {
    let interrupted = Failure::new(Code::Interrupted, format!("{cause} The outcome is unknown."));
    let lost =
        Failure::new(Code::StateLost, format!("{cause} Writes since the last checkpoint may be lost."));

    let mut restart_queued = false;
    for job in jobs::open(db, &sandbox.id).await? {
        match (job.status, job.kind.runs_user_code()) {
            (JobStatus::Running, true) => {
                jobs::abandon(db, &job, JobStatus::Interrupted, &interrupted).await?
            }
            (_, true) if sandbox.unsaved => jobs::abandon(db, &job, JobStatus::Failed, &lost).await?,
            _ if job.attempts >= MAX_ATTEMPTS => {
                jobs::abandon(db, &job, JobStatus::Failed, &interrupted).await?
            }
            _ => {
                restart_queued |= job.recovery;
                jobs::requeue(db, &job).await?;
            }
        }
    }

    let had_guest = matches!(sandbox.state, State::Running | State::Stopping);
    // One that was paused is started only by its next job.
    let was_paused = matches!(sandbox.state, State::Paused | State::Hibernated);
    if had_guest || was_paused || sandbox.unsaved {
        let (kind, message) = match sandbox.unsaved {
            true => (EventKind::StateLost, lost.message.as_str()),
            false => (EventKind::ColdRestart, cause),
        };
        events::record(db, &sandbox.id, kind, reason, Some(message)).await?;
        sqlx::query(
            "UPDATE sandboxes SET revision = revision + $2, cold_restarts = cold_restarts + 1, memory_image = NULL WHERE id = $1",
        )
        .bind(&sandbox.id)
        .bind(i64::from(sandbox.unsaved))
        .execute(&mut *db)
        .await?;
    }
    if sandbox.state != State::Failed {
        sandboxes::transition(db, sandbox, State::Stopped, reason, None).await?;
    }
    if remains == Remains::Checkpoint {
        placement::release(db, sandbox).await?;
    }

    let sandbox = sandboxes::read(db, &sandbox.id).await?.context("the locked sandbox is gone")?;
    if had_guest && !restart_queued {
        jobs::insert(db, &sandbox, &JobId::random(), &Work::Start { reason: Reason::Recovery }).await?;
    }
    if !jobs::queue(db, &sandbox.id).await?.is_empty() {
        placement::dispatch(db, &sandbox).await?;
    }
    metrics::counter!("berm_recoveries_total", "reason" => <&str>::from(reason)).increment(1);
    Ok(())
}
