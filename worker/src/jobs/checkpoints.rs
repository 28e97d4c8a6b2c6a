//! An Environment's explicit checkpoints, and its forks.

use anyhow::{Result, bail};
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_core::engine::jobs::{self, Job};
use berm_core::environments::forks::Fork;
use berm_core::environments::memory_checkpoints;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::work::Work;
use berm_core::workflows::{finish, submit};
use berm_types::checkpoints::CheckpointKind;
use berm_types::events::Reason;
use berm_types::jobs::JobKind;

use super::Handled;
use super::context::JobContext;

pub async fn checkpoint(cx: &JobContext<'_>, job: &Job, name: Option<&str>) -> Result<()> {
    let pending = cx.checkpointer().store_volume().await?;
    let new_checkpoint =
        NewCheckpoint { name: name.map(String::from), ..NewCheckpoint::new(CheckpointKind::Manual) };
    fenced!(cx.db, |db, sandbox| {
        let checkpoint = pending.record(db, sandbox, &new_checkpoint).await?;
        finish::succeed(db, job, Outcome::Checkpoint(checkpoint)).await?
    })?;
    pending.committed();
    Ok(())
}

/// Readies a checkpoint or a fork that needs the guest's memory. The sandbox hibernates for that, and the job
/// then needs no guest. Unless other jobs decide, a start is queued so that the sandbox runs on afterwards.
pub async fn prepare_for_memory(cx: &JobContext<'_>, job: &Job) -> Result<Handled> {
    cx.host.require_platform()?;
    // The fork would be refused anyway, but only after the source had lost its connections.
    if job.kind == JobKind::Fork && cx.guest.agent.has_secret_holders().await? {
        bail!(memory_checkpoints::secrets_in_memory());
    }
    fenced!(cx.db, |db, sandbox| {
        if jobs::queue(db, &sandbox.id).await?.len() == 1 {
            submit::submit_internal(db, sandbox, &Work::Start { reason: Reason::Checkpoint }).await?;
        }
    })?;
    Ok(Handled::Pause(Reason::Checkpoint))
}

/// The fork itself is only rows. The guest's part is to save what no checkpoint has yet.
pub async fn fork(cx: &JobContext<'_>, job: &Job, fork: &Fork) -> Result<()> {
    if fork.snapshot_id.is_none() {
        cx.checkpointer().save_if_unsaved(CheckpointKind::Fork).await?;
    }
    fenced!(cx.db, |db, source| {
        if jobs::is_unfinished(db, &job.id).await? {
            finish::complete_fork(db, source, job, fork).await?;
        }
    })
}
