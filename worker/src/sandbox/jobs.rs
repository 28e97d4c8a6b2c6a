//! Takes a running sandbox's jobs in turn.

use std::time::Instant;

use anyhow::{Result, bail};
use berm_core::checkpoints::{CheckpointKind, Label};
use berm_core::events::Reason;
use berm_core::failure::{Code, Failure};
use berm_core::forks::{self, Fork};
use berm_core::jobs::{self, Ending, Job, JobKind, JobStatus, Work, order};
use berm_core::sandboxes::Profile;
use berm_core::{commits, environments};
use tracing::Instrument;

use super::exec::as_failure;
use super::guest::{Busy, Guest};
use super::{Tenancy, Turn, git, is_fatal};

impl Tenancy<'_> {
    pub(super) async fn work(&self, guest: &Guest) -> Result<Turn> {
        let (mut woken, mut run_ended) = (self.woken.clone(), false);
        while !self.host.shutdown.is_cancelled() {
            woken.mark_unchanged();
            let Some((job, busy)) = self.begin_next(guest).await? else {
                if !run_ended {
                    self.host.shutdown.run_until_cancelled(woken.changed()).await;
                    continue;
                }
                match as_failure(Code::CheckpointFailed, self.prepare_pause(guest, Reason::RunEnded).await)? {
                    Ok(true) => return Ok(Turn::Pause),
                    Ok(false) => {}
                    // It is logged, and the scheduler asks again after the idle time.
                    Err(_) => run_ended = false,
                }
                continue;
            };
            run_ended = job.kind == JobKind::Run || (run_ended && job.kind != JobKind::Start);
            let (began, span) = (Instant::now(), tracing::info_span!("job", id = %job.id, kind = %job.kind));
            let outcome = self.perform(guest, &job, busy).instrument(span.clone()).await;
            metrics::histogram!("berm_job_seconds", "kind" => <&str>::from(job.kind)).record(began.elapsed());
            span.in_scope(|| tracing::info!(millis = began.elapsed().as_millis() as u64, "performed"));
            match outcome {
                Ok(Some(turn)) => return Ok(turn),
                Ok(None) => {}
                Err(error) if is_fatal(&error) => return Err(error),
                Err(error) => self.fail(&job, error).instrument(span).await?,
            }
        }
        if self.sandbox.spec.profile == Profile::Environment && self.host.driver.platform().is_some() {
            return self.prepare_pause(guest, Reason::Shutdown).await.map(|_| Turn::Pause);
        }
        self.prepare_stop(guest, None, Reason::Shutdown).await.map(Turn::Stop)
    }

    /// The guest counts as busy from before a job that may write is marked `running`.
    async fn begin_next<'g>(&self, guest: &'g Guest) -> Result<Option<(Job, Option<Busy<'g>>)>> {
        fenced!(self.ledger, |db, sandbox| match order::current(&jobs::queue(db, &sandbox.id).await?) {
            Some(next) => {
                let busy = next.kind.runs_user_code().then(|| guest.busy());
                jobs::begin(db, sandbox, &next.id).await?.map(|job| (job, busy))
            }
            None => None,
        })
    }

    async fn perform(&self, guest: &Guest, job: &Job, busy: Option<Busy<'_>>) -> Result<Option<Turn>> {
        match &job.work {
            Work::Command { id, script } => self.command(guest, job, id, script).await?,
            Work::Run { id, script } => self.run_and_save(guest, job, id, script, busy).await?,
            // The job stays at the head of the queue, and ends once the guest is halted.
            Work::Pause { reason, .. } if self.prepare_pause(guest, *reason).await? => {
                return Ok(Some(Turn::Pause));
            }
            Work::Start { .. } | Work::Pause { .. } => {
                fenced!(self.ledger, |db, sandbox| jobs::succeed_with_owner(db, sandbox, job).await?)?
            }
            Work::Stop { reason } => {
                return self.prepare_stop(guest, Some(job), *reason).await.map(Turn::Stop).map(Some);
            }
            Work::Commit { message, created_by } => self.commit(guest, job, message, created_by).await?,
            Work::Initialize => self.initialize(guest, job).await?,
            Work::Checkpoint { name } => self.checkpoint(guest, job, name).await?,
            Work::Fork(fork) => self.fork(guest, job, fork).await?,
            Work::Delete => bail!("a delete is never queued"),
        }
        Ok(None)
    }

    async fn fail(&self, job: &Job, error: anyhow::Error) -> Result<()> {
        let failure = error.downcast().unwrap_or_else(|error| {
            tracing::error!("{error:#}");
            Failure::new(Code::InternalError, "The job failed. The worker's log has the cause.")
        });
        fenced!(self.ledger, |db, _sandbox| jobs::abandon(db, job, JobStatus::Failed, &failure).await?)
    }

    async fn commit(&self, guest: &Guest, job: &Job, message: &str, created_by: &str) -> Result<()> {
        let head = git::commit(guest, message).await?;
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Auto));
        fenced!(self.ledger, |db, sandbox| {
            let backup = saved.record_if_new(db, sandbox, &label).await?;
            let commit = commits::record(db, &sandbox.owner_id.parse()?, &head, created_by, &backup).await?;
            jobs::end(db, job, Ending::success(sandbox, 200, &commit)?).await?
        })?;
        saved.committed();
        Ok(())
    }

    async fn initialize(&self, guest: &Guest, job: &Job) -> Result<()> {
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Initial));
        fenced!(self.ledger, |db, sandbox| {
            saved.record(db, sandbox, &label).await?;
            environments::finish_initialization(db, sandbox, &label.id).await?;
            jobs::succeed_with_owner(db, sandbox, job).await?
        })?;
        saved.committed();
        Ok(())
    }

    async fn checkpoint(&self, guest: &Guest, job: &Job, name: &Option<String>) -> Result<()> {
        let (saved, label) =
            (self.save(guest).await?, Label { name: name.clone(), ..Label::new(CheckpointKind::Manual) });
        fenced!(self.ledger, |db, sandbox| {
            let checkpoint = saved.record(db, sandbox, &label).await?;
            jobs::end(db, job, Ending::success(sandbox, 201, &checkpoint)?).await?
        })?;
        saved.committed();
        Ok(())
    }

    async fn fork(&self, guest: &Guest, job: &Job, fork: &Fork) -> Result<()> {
        if fork.snapshot_id.is_none() {
            self.save_now(guest, CheckpointKind::Fork).await?;
        }
        fenced!(self.ledger, |db, source| {
            if jobs::get(db, &source.account_id, &job.id).await?.finished_at.is_none() {
                forks::settle(db, source, job, fork).await?;
            }
        })
    }
}
