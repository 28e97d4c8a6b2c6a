//! Takes a running sandbox's jobs in turn, in one loop for each lane.

use std::convert::Infallible;
use std::time::Instant;

use anyhow::{Result, bail};
use berm_core::engine::checkpoints::{CheckpointKind, Label};
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::order::{self, Lane};
use berm_core::engine::jobs::{self, Ending, Job, JobKind, JobStatus, Work};
use berm_core::engine::sandboxes::{Profile, State};
use berm_core::environments::forks::{self, Fork};
use berm_core::failure::{Code, Failure};
use berm_protocol::files::Edit;
use tokio::sync::{Mutex, Notify};
use tracing::Instrument;

use super::activity::Busy;
use super::guest::Guest;
use super::{Supervisor, Turn, as_failure, is_fatal};

/// How the two loops tell each other that a job's turn may have come.
#[derive(Default)]
pub struct Lanes {
    ordinary: Notify,
    pub immediate: Notify,
    /// Held while an immediate job is at work.
    passing: Mutex<()>,
    /// Held while the guest has no job, and the next wake-up makes it look for one.
    idling: Mutex<()>,
}

impl Lanes {
    pub fn are_idle(&self) -> bool {
        self.idling.try_lock().is_err()
    }
}

enum Next<'g> {
    Job { job: Box<Job>, busy: Option<Busy<'g>>, is_last: bool },
    OtherLane,
    Nothing { used_by_terminal: bool },
}

impl Supervisor<'_> {
    pub(super) async fn work(&self, guest: &Guest) -> Result<Turn> {
        let (mut woken, mut run_ended) = (self.woken.clone(), false);
        while !self.host.shutdown.is_cancelled() {
            woken.mark_unchanged();
            let next = self.begin_next(guest, Lane::Ordinary).await?;
            let is_idle = !matches!(next, Next::OtherLane);
            match next {
                Next::Job { job, busy, is_last } => {
                    let keeps_the_wish =
                        matches!(job.kind, JobKind::Checkpoint | JobKind::Fork | JobKind::Pause);
                    run_ended = job.kind == JobKind::Run || (run_ended && keeps_the_wish);
                    match self.attempt(guest, &job, busy).await? {
                        Some(turn) => return Ok(turn),
                        // Any job that has come since has brought a wake-up.
                        None if is_last && !run_ended => {}
                        None => continue,
                    }
                }
                // After a failure, which is logged, or a visitor, the scheduler asks again.
                Next::Nothing { used_by_terminal: false } if run_ended => match as_failure(
                    Code::CheckpointFailed,
                    self.prepare_pause(guest, Reason::RunEnded).await,
                )? {
                    Ok(true) => return Ok(Turn::Pause),
                    paused => run_ended = paused.is_ok(),
                },
                Next::Nothing { .. } => run_ended = false,
                Next::OtherLane => {}
            }
            let _idling = is_idle.then(|| self.lanes.idling.try_lock());
            tokio::select! {
                _ = woken.changed() => {}
                () = self.lanes.ordinary.notified() => {}
                () = self.host.shutdown.cancelled() => {}
            }
        }
        let _passing = self.lanes.passing.lock().await;
        if self.sandbox.spec.profile == Profile::Environment && self.host.driver.platform().is_some() {
            return self.prepare_pause(guest, Reason::Shutdown).await.map(|_| Turn::Pause);
        }
        self.prepare_stop(guest, None, Reason::Shutdown).await.map(Turn::Stop)
    }

    pub(super) async fn work_immediately(&self, guest: &Guest) -> Result<Infallible> {
        loop {
            self.lanes.immediate.notified().await;
            let _passing = self.lanes.passing.lock().await;
            while !self.host.shutdown.is_cancelled()
                && let Next::Job { job, busy, .. } = self.begin_next(guest, Lane::Immediate).await?
            {
                self.attempt(guest, &job, busy).await?;
                self.lanes.ordinary.notify_one();
            }
        }
    }

    /// The guest counts as busy from before a job that may write is marked `running`.
    async fn begin_next<'g>(&self, guest: &'g Guest, lane: Lane) -> Result<Next<'g>> {
        fenced!(self.fenced_db, |db, sandbox| {
            self.take_rules(db, sandbox).await?;
            let queue = jobs::queue(db, &sandbox.id).await?;
            if lane == Lane::Ordinary && queue.iter().any(|job| job.immediate) {
                self.lanes.immediate.notify_one();
            }
            match order::current(&queue, lane)
                .filter(|_| lane == Lane::Ordinary || sandbox.state == State::Running)
            {
                Some(next) => {
                    let busy = next.kind.writes().then(|| guest.busy());
                    Next::Job {
                        job: jobs::begin(db, sandbox, &next.id).await?.into(),
                        busy,
                        is_last: queue.len() == 1,
                    }
                }
                None if queue.is_empty() => {
                    Next::Nothing { used_by_terminal: sandbox.awake_until > chrono::Utc::now() }
                }
                None => Next::OtherLane,
            }
        })
    }

    /// Only an error that ends the guest is returned. Any other ends the job.
    async fn attempt(&self, guest: &Guest, job: &Job, busy: Option<Busy<'_>>) -> Result<Option<Turn>> {
        let attempting = async {
            let began = Instant::now();
            let outcome = Box::pin(self.perform(guest, job, busy)).await;
            metrics::histogram!("berm_job_seconds", "kind" => <&str>::from(job.kind)).record(began.elapsed());
            tracing::info!(millis = began.elapsed().as_millis() as u64, "performed");
            match outcome {
                Err(error) if !is_fatal(&error) => self.fail(job, error).await.map(|()| None),
                outcome => outcome,
            }
        };
        attempting.instrument(tracing::info_span!("job", id = %job.id, kind = %job.kind)).await
    }

    async fn perform(&self, guest: &Guest, job: &Job, busy: Option<Busy<'_>>) -> Result<Option<Turn>> {
        let is_unvisited = || self.host.visits.close_door_if_empty(&self.sandbox.id);
        match &job.work {
            Work::Command { id, script } => self.command(guest, job, id, script).await?,
            Work::Run { id, script } => self.run_and_save(guest, job, id, script, busy).await?,
            Work::Write { file, sha256 } => self.write(guest, job, file, sha256).await?,
            Work::DeleteFile { file } => self.delete_file(guest, job, file).await?,
            Work::Import { replace, touch } => {
                self.import(guest, job, Edit::Import { replace: *replace, touch: *touch }).await?
            }
            Work::Commit { message, created_by } => self.commit(guest, job, message, created_by).await?,
            Work::Restore { commit_id } => self.restore(guest, job, commit_id, busy).await?,
            Work::Serve(serve) => self.serve(guest, job, serve).await?,
            Work::Reload => self.reload(guest, job).await?,
            Work::Deploy(deploy) => self.export(guest, job, deploy, busy).await?,
            Work::Build(deploy) => self.build(guest, job, deploy).await?,
            Work::Initialize => self.initialize(guest, job).await?,
            Work::Checkpoint { name } => self.checkpoint(guest, job, name).await?,
            Work::Fork(fork) => self.fork(guest, job, fork).await?,
            Work::Rollback(rollback) => {
                fenced!(self.fenced_db, |db, sandbox| rollback.check(db, sandbox).await?)?;
                return Ok(Some(Turn::Stop(self.prepare_stop(guest, Some(job), Reason::Rollback).await?)));
            }
            Work::Stop { reason } if *reason == Reason::Request || job.ahead || is_unvisited() => {
                return Ok(Some(Turn::Stop(self.prepare_stop(guest, Some(job), *reason).await?)));
            }
            // The job stays at the head of the queue, and ends once the guest is halted.
            Work::Pause { reason, .. } if self.prepare_pause(guest, *reason).await? => {
                return Ok(Some(Turn::Pause));
            }
            Work::Start { .. } | Work::Stop { .. } | Work::Pause { .. } => {
                fenced!(self.fenced_db, |db, sandbox| jobs::succeed_with_owner(db, sandbox, job).await?)?
            }
            Work::Delete => bail!("a delete is never queued"),
        }
        Ok(None)
    }

    async fn fail(&self, job: &Job, error: anyhow::Error) -> Result<()> {
        let failure: Failure = error.downcast().unwrap_or_else(|error| {
            tracing::error!("{error:#}");
            Failure::new(Code::InternalError, "The job failed. The worker's log has the cause.")
        });
        let status = match failure.code {
            // Its worker is ending, and it can be repeated by the next.
            Code::Interrupted if !job.kind.runs_user_code() => return Ok(()),
            Code::Cancelled => JobStatus::Cancelled,
            _ => JobStatus::Failed,
        };
        fenced!(self.fenced_db, |db, _sandbox| jobs::abandon(db, job, status, &failure).await?)
    }

    async fn checkpoint(&self, guest: &Guest, job: &Job, name: &Option<String>) -> Result<()> {
        let (saved, label) =
            (self.save(guest).await?, Label { name: name.clone(), ..Label::new(CheckpointKind::Manual) });
        fenced!(self.fenced_db, |db, sandbox| {
            let checkpoint = saved.record(db, sandbox, &label).await?;
            jobs::end(db, job, Ending::success(sandbox, 201, &checkpoint)?).await?
        })?;
        saved.committed();
        Ok(())
    }

    async fn fork(&self, guest: &Guest, job: &Job, fork: &Fork) -> Result<()> {
        if fork.snapshot_id.is_none() && !guest.is_saved().await? {
            self.save_now(guest, CheckpointKind::Fork).await?;
        }
        fenced!(self.fenced_db, |db, source| {
            if jobs::is_open(db, job).await? {
                forks::settle(db, source, job, fork).await?;
            }
        })
    }
}
