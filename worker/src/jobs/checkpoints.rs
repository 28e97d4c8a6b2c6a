//! An Environment's explicit checkpoints, and its forks.

use anyhow::Result;
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_core::engine::jobs::{self, Job};
use berm_core::environments::forks::Fork;
use berm_core::workflows::finish;
use berm_core::workflows::outcome::Outcome;
use berm_types::checkpoints::CheckpointKind;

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
