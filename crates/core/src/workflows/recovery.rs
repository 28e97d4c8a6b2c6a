//! What happens to a sandbox and its jobs when its guest ends without a stop.

use anyhow::{Context, Result};
use sqlx::{PgConnection, PgPool};

use crate::engine::events::{self, EventKind, Reason};
use crate::engine::jobs::{self, JobKind, JobStatus, Work};
use crate::engine::placement;
use crate::engine::sandboxes::{self, Sandbox, State};
use crate::failure::{Code, Failure};
use crate::id::{JobId, SandboxId};

/// A repeatable job that keeps ending its guest or its worker is given up after this many tries.
const MAX_ATTEMPTS: i32 = 5;

/// From this crash on, the sandbox is `failed` and backs off, as after a start that failed.
const CRASH_LIMIT: i64 = 3;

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
    recover_from(db, sandbox, reason, remains, cause_of(reason)).await
}

/// A sentence for clients.
pub fn cause_of(reason: Reason) -> &'static str {
    match reason {
        Reason::WorkerLost => "The sandbox's worker was lost.",
        Reason::WorkerRestarted => "The sandbox's worker restarted.",
        Reason::VolumeDamaged => "The sandbox's volume had an I/O error.",
        Reason::WorkerDiskFull => "The disk of the sandbox's worker is full.",
        _ => "The sandbox's guest ended or stopped answering.",
    }
}

/// `cause` is a sentence for clients.
pub async fn recover_from(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    reason: Reason,
    remains: Remains,
    cause: &str,
) -> Result<()> {
    let interrupted = interruption(cause);
    let lost =
        Failure::new(Code::StateLost, format!("{cause} Writes since the last checkpoint may be lost."));

    let mut restart = None;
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
                restart = restart.or(Some(job.clone()).filter(|job| job.ahead));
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
    let crashes = match reason {
        Reason::GuestLost | Reason::VolumeDamaged | Reason::WorkerDiskFull => {
            events::count_crashes(db, &sandbox.id).await?
        }
        _ => 0,
    };
    if crashes >= CRASH_LIMIT {
        let failure = Failure::new(
            Code::StartFailed,
            format!("{cause} It has crashed {crashes} times in ten minutes."),
        );
        let counted = Sandbox { start_failures: crashes.try_into()?, ..sandbox.clone() };
        sandboxes::transition(db, &counted, State::Failed, reason, Some(&failure)).await?;
        if let Some(job) = restart.as_ref().filter(|job| job.kind == JobKind::Start) {
            jobs::abandon(db, job, JobStatus::Failed, &failure).await?;
        }
    } else if sandbox.state != State::Failed {
        sandboxes::transition(db, sandbox, State::Stopped, reason, None).await?;
    }
    if remains == Remains::Checkpoint {
        placement::release(db, sandbox).await?;
    }

    let sandbox = sandboxes::read(db, &sandbox.id).await?.context("the locked sandbox is gone")?;
    if had_guest && restart.is_none() && crashes < CRASH_LIMIT {
        jobs::insert(db, &sandbox, &JobId::random(), &Work::Start { reason: Reason::Recovery }).await?;
    }
    placement::dispatch_if_waiting(db, &sandbox).await?;
    count(reason, 1);
    Ok(())
}

fn count(reason: Reason, recoveries: u64) {
    metrics::counter!("berm_recoveries_total", "reason" => <&str>::from(reason)).increment(recoveries);
}

/// A counter that began at 1 would show no increase.
pub fn register_metrics() {
    use Reason::*;
    for reason in [WorkerLost, WorkerRestarted, GuestLost, VolumeDamaged, WorkerDiskFull, MemoryImageUnusable]
    {
        count(reason, 0);
    }
}

/// For a database that is back from a backup. Any job that was open then may have run since, and any
/// later epoch may have been given out. Returns how many sandboxes there are.
pub async fn after_restore(pool: &PgPool) -> Result<usize> {
    crate::db::require_unused(pool).await?;
    let cause = "The database was restored from a backup.";
    let interrupted = interruption(cause);
    // The clock is ahead of every epoch that came from counting.
    let leap = "UPDATE sandboxes SET epoch = greatest(epoch, extract(epoch FROM now()) * 1000) WHERE deleted_at IS NULL RETURNING id";
    let all: Vec<SandboxId> = sqlx::query_scalar(leap).fetch_all(pool).await?;
    for id in &all {
        let mut db = pool.begin().await?;
        let Some(sandbox) = sandboxes::lock(&mut db, id).await? else { continue };
        // An Environment would be unusable without its initialization, which can be repeated.
        for job in jobs::open(&mut db, id).await?.iter().filter(|job| job.kind != jobs::JobKind::Initialize) {
            jobs::abandon(&mut db, job, JobStatus::Interrupted, &interrupted).await?;
        }
        let sandbox = Sandbox { unsaved: true, ..sandbox };
        recover_from(&mut db, &sandbox, Reason::DatabaseRestored, Remains::Checkpoint, cause).await?;
        db.commit().await?;
    }
    Ok(all.len())
}

pub fn interruption(cause: &str) -> Failure {
    Failure::new(Code::Interrupted, format!("{cause} The outcome is unknown."))
}
