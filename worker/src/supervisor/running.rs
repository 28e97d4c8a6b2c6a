//! The `Running` phase: the guest takes its jobs in order, until it is saved and ready to pause or stop.

use std::convert::Infallible;
use std::time::Instant;

use anyhow::Result;
use berm_core::engine::jobs::order::{self, Lane};
use berm_core::engine::jobs::{self, Job};
use berm_core::engine::sandboxes::{RequestedState, State};
use berm_core::workflows::finish;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::jobs::{JobKind, JobStatus};
use chrono::Utc;
use tracing::Instrument;

use super::{Stop, Supervisor, Transition, paused, stopping};
use crate::errors::{catch_failure, is_fatal};
use crate::fenced_db::FencedDb;
use crate::guest::Guest;
use crate::guest::save_state::Writer;
use crate::jobs::{Handled, processes, sampling, servers};

/// What a lane finds when it looks at the queue.
enum Next {
    /// A job, which is now marked as running.
    Job(BegunJob),
    /// It is the other lane's turn.
    Blocked,
    Empty {
        /// Whether a terminal, a process or a hold keeps the guest from pausing.
        is_kept_awake: bool,
    },
}

struct BegunJob {
    job: Box<Job>,
    writer: Option<Writer>,
    is_last: bool,
}

pub(super) async fn run(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Transition> {
    tokio::select! {
        transition = serve(supervisor, guest) => transition,
        Err(error) = suspend_while_lease_is_lapsed(supervisor, guest) => Err(error),
        error = guest.agent.closed() => Err(error),
    }
}

async fn serve(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Transition> {
    let cx = supervisor.job_context(guest);
    processes::load(&cx).await?;
    let _registration = supervisor.host.rpc.unregister_guest_on_drop(&supervisor.sandbox.id);
    supervisor.register_guest(guest);
    tokio::select! {
        transition = run_ordinary_lane(supervisor, guest) => transition,
        Err(error) = run_immediate_lane(supervisor, guest) => Err(error),
        Err(error) = cx.checkpointer().save_periodically() => Err(error),
        Err(error) = servers::follow_log(&cx) => Err(error),
        Err(error) = processes::record_exits(&cx) => Err(error),
        never = sampling::sample_periodically(&cx) => match never {},
    }
}

async fn run_ordinary_lane(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Transition> {
    let Supervisor { host, lanes, .. } = supervisor;
    let mut wakeups = supervisor.wakeups.clone();
    // An Environment pauses as soon as its queue is empty after a Run.
    let mut wants_pause = false;

    while !host.shutdown.is_cancelled() {
        wakeups.mark_unchanged();
        let next = begin_next_job(supervisor, guest, Lane::Ordinary).await?;
        let is_blocked = matches!(next, Next::Blocked);
        match next {
            Next::Job(BegunJob { job, writer, is_last }) => {
                let only_saves = matches!(job.kind, JobKind::Checkpoint | JobKind::Fork | JobKind::Pause);
                let ends_in_pause =
                    job.kind == JobKind::Run && Work::of(&job).is_ok_and(|work| work.ends_in_pause());
                wants_pause = ends_in_pause || (wants_pause && only_saves);
                if let Some(transition) = run_job(supervisor, guest, &job, writer).await? {
                    return Ok(transition);
                }
                // After the last job there is no need to look again: a newer job has brought a wake-up.
                if !is_last || wants_pause {
                    continue;
                }
            }
            Next::Empty { is_kept_awake: false } if wants_pause => {
                // No queued job stands for this pause, so an immediate job could write after its checkpoint.
                let _no_immediate_job = lanes.immediate_job.lock().await;
                let pausing = paused::prepare(supervisor, guest, Reason::RunEnded).await;
                match catch_failure(Code::CheckpointFailed, pausing)? {
                    Ok(true) => return Ok(Transition::Pause),
                    Ok(false) => {}
                    // The failure is logged, and the scheduler asks again once the sandbox is idle.
                    Err(_) => wants_pause = false,
                }
            }
            Next::Empty { .. } => wants_pause = false,
            Next::Blocked => {}
        }

        // While this lock is held, the watcher of urgent requests skips its query.
        let _idle = if is_blocked { None } else { lanes.idle.try_lock().ok() };
        tokio::select! {
            _ = wakeups.changed() => {}
            () = lanes.ordinary.notified() => {}
            () = host.shutdown.cancelled() => {}
        }
    }
    save_for_shutdown(supervisor, guest).await
}

async fn save_for_shutdown(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Transition> {
    let _no_immediate_job = supervisor.lanes.immediate_job.lock().await;
    let cx = supervisor.job_context(guest);
    if cx.moves_with_memory() {
        servers::drain_requests(&cx).await;
        paused::prepare(supervisor, guest, Reason::Shutdown).await?;
        return Ok(Transition::Pause);
    }
    Ok(Transition::Stop(stopping::prepare(supervisor, guest, None, Reason::Shutdown).await?))
}

async fn run_immediate_lane(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Infallible> {
    let lanes = &supervisor.lanes;
    loop {
        lanes.immediate.notified().await;
        let _running = lanes.immediate_job.lock().await;
        while !supervisor.host.shutdown.is_cancelled()
            && let Next::Job(begun) = begin_next_job(supervisor, guest, Lane::Immediate).await?
        {
            run_job(supervisor, guest, &begun.job, begun.writer).await?;
            lanes.ordinary.notify_one();
        }
    }
}

async fn begin_next_job(supervisor: &Supervisor<'_>, guest: &Guest, lane: Lane) -> Result<Next> {
    fenced!(supervisor.db, |db, sandbox| {
        supervisor.network.load_rules(db, sandbox).await?;
        let queue = jobs::queue(db, &sandbox.id).await?;
        if lane == Lane::Ordinary && queue.iter().any(|job| job.immediate) {
            supervisor.lanes.immediate.notify_one();
        }
        let lane_is_open = lane == Lane::Ordinary || sandbox.state == State::Running;
        match order::current(&queue, lane) {
            Some(next) if lane_is_open => {
                // The guest must count as unsaved before the row does, or a checkpoint could clear the row.
                let writer = next.kind.writes().then(|| guest.saves.writer());
                let job = Box::new(finish::begin(db, sandbox, &next.id).await?);
                Next::Job(BegunJob { job, writer, is_last: queue.len() == 1 })
            }
            _ if queue.is_empty() => {
                let has_terminal = sandbox.awake_until > Utc::now();
                let is_requested_awake = sandbox.requested_state == Some(RequestedState::Awake);
                Next::Empty {
                    is_kept_awake: has_terminal
                        || is_requested_awake
                        || guest.processes.has_keep_awake_process(),
                }
            }
            _ => Next::Blocked,
        }
    })
}

/// Returns only the errors that end the guest. Any other error fails the job.
async fn run_job(
    supervisor: &Supervisor<'_>,
    guest: &Guest,
    job: &Job,
    writer: Option<Writer>,
) -> Result<Option<Transition>> {
    let running = async {
        let began = Instant::now();
        let result = Box::pin(handle(supervisor, guest, job, writer)).await;
        metrics::histogram!("berm_job_seconds", "kind" => job.kind.as_str()).record(began.elapsed());
        tracing::info!(millis = began.elapsed().as_millis() as u64, "performed");
        match result {
            Err(error) if !is_fatal(&error) => fail_job(&supervisor.db, job, error).await.map(|()| None),
            result => result,
        }
    };
    running.instrument(tracing::info_span!("job", id = %job.id, kind = %job.kind)).await
}

async fn handle(
    supervisor: &Supervisor<'_>,
    guest: &Guest,
    job: &Job,
    writer: Option<Writer>,
) -> Result<Option<Transition>> {
    let cx = supervisor.job_context(guest);
    match crate::jobs::perform(&cx, job, writer).await? {
        Handled::Done => Ok(None),
        Handled::Stop(reason) => {
            let stop = stopping::prepare(supervisor, guest, Some(job), reason).await?;
            Ok(Some(Transition::Stop(stop)))
        }
        Handled::Pause(reason) => {
            if paused::prepare(supervisor, guest, reason).await? {
                // The job stays at the head of the queue, and ends once the guest is halted.
                return Ok(Some(Transition::Pause));
            }
            cx.succeed_with_owner(job).await?;
            Ok(None)
        }
        Handled::Parked => pause_with_parked_run(supervisor, guest).await,
    }
}

/// If the pause fails, the Run is the next job again. It then finds that it has not moved, and is killed.
async fn pause_with_parked_run(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Option<Transition>> {
    let _no_immediate_job = supervisor.lanes.immediate_job.lock().await;
    let reason = if supervisor.host.shutdown.is_cancelled() { Reason::Shutdown } else { Reason::Drain };
    let paused = catch_failure(Code::CheckpointFailed, paused::prepare(supervisor, guest, reason).await)?;
    Ok(paused.is_ok().then_some(Transition::Hibernate(Stop { job: None, reason })))
}

async fn fail_job(fenced_db: &FencedDb, job: &Job, error: anyhow::Error) -> Result<()> {
    let failure: Failure = error.downcast().unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        Failure::new(Code::InternalError, "The job failed. The worker's log has the cause.")
    });
    let status = match failure.code {
        // This worker is ending. The job stays open, and the next worker repeats it.
        Code::Interrupted if !job.kind.runs_user_code() => return Ok(()),
        Code::Cancelled => JobStatus::Cancelled,
        _ => JobStatus::Failed,
    };
    fenced!(fenced_db, |db, _sandbox| finish::abandon(db, job, status, &failure).await?)
}

/// Without its lease, the sandbox may be about to restart on another worker.
async fn suspend_while_lease_is_lapsed(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Infallible> {
    let lease = &supervisor.host.lease;
    loop {
        lease.until_held_is(false).await;
        guest.set_suspended(true).await?;
        lease.until_held_is(true).await;
        // Fails if the sandbox was taken away meanwhile.
        fenced!(supervisor.db, |_db, _sandbox| ())?;
        guest.set_suspended(false).await?;
        guest.agent.refresh().await?;
    }
}
