//! Stopping: commit, checkpoint, end the guest, give up the sandbox.

use anyhow::{Context, Result};
use berm_core::apps::commits;
use berm_core::engine::checkpoints::{CheckpointKind, Label};
use berm_core::engine::events::{self, EventKind, Reason};
use berm_core::engine::jobs::{self, Job, Work};
use berm_core::engine::placement;
use berm_core::engine::sandboxes::{self, Profile, State};
use berm_core::failure::{Code, Failure};

use super::guest::Guest;
use super::{Phase, Supervisor, as_failure};

/// A stop whose work is saved.
pub struct Stop {
    pub job: Option<Job>,
    pub reason: Reason,
}

impl Supervisor<'_> {
    /// If the checkpoint fails, the sandbox keeps running.
    pub(super) async fn prepare_stop(
        &self,
        guest: &Guest,
        job: Option<&Job>,
        reason: Reason,
    ) -> Result<Stop> {
        self.enter(State::Stopping, reason, None).await?;
        self.await_requests().await;
        drop(self.host.visits.doorstop(&self.sandbox.id));
        if let Err(failure) = as_failure(Code::CheckpointFailed, self.save_all(guest, reason).await)? {
            self.enter(State::Running, Reason::CheckpointFailed, Some(&failure)).await?;
            self.open_door(guest);
            return Err(failure.into());
        }
        Ok(Stop { job: job.cloned(), reason })
    }

    async fn enter(&self, state: State, reason: Reason, failure: Option<&Failure>) -> Result<()> {
        fenced!(self.fenced_db, |db, sandbox| sandboxes::transition(db, sandbox, state, reason, failure)
            .await?)
    }

    /// The backup does not depend on the commit having worked.
    async fn save_all(&self, guest: &Guest, reason: Reason) -> Result<()> {
        guest.agent.end_processes().await?;
        let head = match self.sandbox.spec.profile {
            Profile::App => {
                let (git, _busy) = (self.git(guest).await?, guest.busy());
                Some(as_failure(Code::CommitFailed, git.commit("commit-before-stop", "").await)?)
            }
            Profile::Production | Profile::Environment => None,
        };
        let (saved, label) = (self.save(guest).await?, Label::new(CheckpointKind::Auto));
        fenced!(self.fenced_db, |db, sandbox| {
            let backup = saved.record_if_new(db, sandbox, &label).await?;
            match &head {
                Some(Ok(head)) => drop(
                    commits::record(db, &sandbox.owner_id.parse()?, head, commits::SYSTEM, &backup).await?,
                ),
                Some(Err(failure)) => {
                    events::record(db, &sandbox.id, EventKind::CommitFailed, reason, Some(&failure.message))
                        .await?;
                }
                None => {}
            }
        })?;
        saved.committed();
        Ok(())
    }

    /// Call once the guest has ended. Jobs that came during the stop get a new placement.
    pub(super) async fn finish_stop(&self, stop: Stop) -> Result<Phase> {
        self.host.volumes.remove(&self.fenced_db.id, self.fenced_db.epoch);
        fenced!(self.fenced_db, |db, sandbox| {
            sandboxes::transition(db, sandbox, State::Stopped, stop.reason, None).await?;
            if let Some(Job { work: Work::Rollback(rollback), .. }) = &stop.job {
                rollback.apply(db, sandbox).await?;
            }
            placement::release(db, sandbox).await?;
            let sandbox = sandboxes::read(db, &sandbox.id).await?.context("the locked sandbox is gone")?;
            if let Some(job) = &stop.job {
                jobs::succeed_with_owner(db, &sandbox, job).await?;
            }
            placement::dispatch_if_waiting(db, &sandbox).await?;
        })?;
        Ok(Phase::Released)
    }
}
