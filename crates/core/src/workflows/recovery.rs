//! What happens to a sandbox and its jobs when its guest ends without a stop.

use anyhow::{Result, ensure};
use berm_types::events::{EventKind, Reason};
use berm_types::failure::{Code, Failure};
use berm_types::id::WorkerId;
use berm_types::jobs::{JobKind, JobStatus};
use berm_types::workers::WorkerStatus;
use sqlx::{PgConnection, PgPool};

use super::{ending, finish, submit};
use crate::batches;
use crate::engine::jobs::{self, Job};
use crate::engine::sandboxes::{self, Sandbox, State};
use crate::engine::{events, placement, workers};
use crate::environments::{e2b, lifetime, processes};

/// A repeatable job that keeps ending its guest or its worker is given up after this many tries.
const MAX_ATTEMPTS: i32 = 5;

/// After this many crashes in ten minutes, the sandbox becomes `failed` and backs off, as after a failed
/// start.
const CRASH_LIMIT: i64 = 3;

/// What the sandbox restarts from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RestartFrom {
    /// The volume on the worker's disk. The sandbox stays with that worker and keeps its epoch.
    Volume,
    /// Its last checkpoint, on any worker.
    Checkpoint,
}

/// Settles the sandbox's jobs, records any loss, and queues a restart if the sandbox was running.
pub async fn recover(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    reason: Reason,
    restart_from: RestartFrom,
) -> Result<()> {
    if sandbox.state == State::Hibernated {
        // The store has everything, so nothing is lost with the worker.
        return ending::release_hibernated(db, sandbox, None).await;
    }
    recover_from(db, sandbox, reason, restart_from, cause_of(reason)).await
}

/// Describes the reason in a sentence for clients.
pub fn cause_of(reason: Reason) -> &'static str {
    match reason {
        Reason::WorkerLost => "The sandbox's worker was lost.",
        Reason::WorkerRestarted => "The sandbox's worker restarted.",
        Reason::VolumeDamaged => "The sandbox's volume had an I/O error.",
        Reason::WorkerDiskFull => "The disk of the sandbox's worker is full.",
        _ => "The sandbox's guest ended or stopped answering.",
    }
}

/// Like [`recover`], with a custom `cause`: a sentence for clients. A hibernated sandbox loses its memory.
pub async fn recover_from(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    reason: Reason,
    restart_from: RestartFrom,
    cause: &str,
) -> Result<()> {
    let had_guest = matches!(sandbox.state, State::Running | State::Stopping);
    let was_paused = matches!(sandbox.state, State::Paused | State::Hibernated);
    let job_ahead = settle_jobs(db, sandbox, cause).await?;
    let was_kept_awake = processes::mark_all_lost(db, sandbox).await?;
    if had_guest || was_paused || sandbox.unsaved {
        record_loss(db, sandbox, reason, cause).await?;
    }

    let crashes = match reason {
        Reason::GuestLost | Reason::VolumeDamaged | Reason::WorkerDiskFull => {
            events::count_crashes(db, &sandbox.id).await?
        }
        _ => 0,
    };
    let keeps_crashing = crashes >= CRASH_LIMIT;
    if keeps_crashing {
        let failure = Failure::new(
            Code::StartFailed,
            format!("{cause} It has crashed {crashes} times in ten minutes."),
        );
        // The backoff grows with the crashes, as it does with failed starts.
        let counted = Sandbox { start_failures: crashes.try_into()?, ..sandbox.clone() };
        sandboxes::transition(db, &counted, State::Failed, reason, Some(&failure)).await?;
        if let Some(restart) = job_ahead.as_ref().filter(|job| job.kind == JobKind::Start) {
            finish::abandon(db, restart, JobStatus::Failed, &failure).await?;
        }
    } else if sandbox.state != State::Failed {
        sandboxes::transition(db, sandbox, State::Stopped, reason, None).await?;
    }
    if restart_from == RestartFrom::Checkpoint {
        placement::release(db, sandbox).await?;
    }

    // A sandbox that was running restarts by itself. A paused sandbox waits for its next job, unless a service
    // was keeping it awake.
    let needs_restart = match job_ahead {
        None => had_guest || was_kept_awake,
        // The scheduler may yet cancel this stop as needless, and nothing would then start the services.
        Some(job) if job.kind == JobKind::Stop => was_kept_awake,
        Some(_) => false,
    };
    let sandbox = sandboxes::reread(db, &sandbox.id).await?;
    if needs_restart && !keeps_crashing {
        submit::queue_restart(db, &sandbox).await?;
    }
    placement::dispatch_if_waiting(db, &sandbox).await?;
    count_recoveries(reason, 1);
    Ok(())
}

/// Ends the jobs that must not run again, and requeues the others. Returns the first requeued job that goes
/// ahead of the queue, if any.
async fn settle_jobs(db: &mut PgConnection, sandbox: &Sandbox, cause: &str) -> Result<Option<Job>> {
    let mut job_ahead = None;
    for job in jobs::unfinished(db, &sandbox.id).await? {
        if job.kind.runs_user_code() && job.status == JobStatus::Running {
            finish::abandon(db, &job, JobStatus::Interrupted, &interruption(cause)).await?;
        } else if job.kind.runs_user_code() && sandbox.unsaved {
            // The job was accepted for files that may have been lost.
            finish::abandon(db, &job, JobStatus::Failed, &state_lost(cause)).await?;
        } else if job.attempts >= MAX_ATTEMPTS {
            finish::abandon(db, &job, JobStatus::Failed, &interruption(cause)).await?;
        } else {
            jobs::requeue(db, &job).await?;
            if job.ahead && job_ahead.is_none() {
                job_ahead = Some(job);
            }
        }
    }
    Ok(job_ahead)
}

async fn record_loss(db: &mut PgConnection, sandbox: &Sandbox, reason: Reason, cause: &str) -> Result<()> {
    if sandbox.unsaved {
        events::record(db, &sandbox.id, EventKind::StateLost, reason, Some(&state_lost(cause).message))
            .await?;
    } else {
        events::record(db, &sandbox.id, EventKind::ColdRestart, reason, Some(cause)).await?;
    }
    sandboxes::count_cold_restart(db, sandbox).await
}

/// Deletes a worker that is drained or lost. Any sandboxes that it still held restart from their checkpoints.
pub async fn delete_worker(db: &mut PgConnection, id: &WorkerId) -> Result<()> {
    let in_use = Failure::new(
        Code::InUse,
        "Only a worker that is `drained` or `lost` can be deleted. Drain it first.",
    );
    ensure!(matches!(workers::get(db, id).await?.status, WorkerStatus::Drained | WorkerStatus::Lost), in_use);
    for sandbox in sandboxes::lock_all_of_worker(db, id).await? {
        recover(db, &sandbox, Reason::WorkerLost, RestartFrom::Checkpoint).await?;
    }
    ensure!(workers::delete_if_out_of_service(db, id).await?, in_use);
    Ok(())
}

/// Makes a database that was restored from a backup safe to use. Any job that was unfinished in the backup
/// may have run since. Returns the number of sandboxes.
pub async fn after_restore(pool: &PgPool) -> Result<usize> {
    crate::db::require_unused(pool).await?;
    let cause = "The database was restored from a backup.";
    lifetime::restart_all(pool).await?;
    e2b::deadlines::pause_all(pool).await?;
    let doubt =
        Failure::new(Code::Interrupted, format!("{cause} Queued tasks may have run since it was taken."));
    batches::pause_all(pool, &doubt).await?;
    let all = placement::skip_used_epochs(pool).await?;
    for id in &all {
        let mut db = pool.begin().await?;
        let Some(sandbox) = sandboxes::lock(&mut db, id).await? else { continue };
        // An initialization can be repeated, and the Environment would be unusable without it.
        for job in jobs::unfinished(&mut db, id).await?.iter().filter(|job| job.kind != JobKind::Initialize) {
            finish::abandon(&mut db, job, JobStatus::Interrupted, &interruption(cause)).await?;
        }
        let sandbox = Sandbox { unsaved: true, ..sandbox };
        recover_from(&mut db, &sandbox, Reason::DatabaseRestored, RestartFrom::Checkpoint, cause).await?;
        db.commit().await?;
    }
    Ok(all.len())
}

pub fn interruption(cause: &str) -> Failure {
    Failure::new(Code::Interrupted, format!("{cause} The outcome is unknown."))
}

fn state_lost(cause: &str) -> Failure {
    Failure::new(Code::StateLost, format!("{cause} Writes since the last checkpoint may be lost."))
}

fn count_recoveries(reason: Reason, recoveries: u64) {
    metrics::counter!("berm_recoveries_total", "reason" => reason.as_str()).increment(recoveries);
}

/// Starts the counters at 0. A counter that first appears at 1 shows no increase in Prometheus.
pub fn register_metrics() {
    use Reason::*;
    for reason in [WorkerLost, WorkerRestarted, GuestLost, VolumeDamaged, WorkerDiskFull, MemoryImageUnusable]
    {
        count_recoveries(reason, 0);
    }
}
