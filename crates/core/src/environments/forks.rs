//! A fork is a new Environment whose first checkpoint points at a manifest of its source. No data is copied.

use anyhow::{Context, Result, bail};
use berm_types::checkpoints::CheckpointKind;
use berm_types::environments::{ForkMode, ForkedFrom, Labels};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::EnvironmentId;
use berm_types::jobs::JobKind;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use super::connections;
use super::e2b::ForkPurpose;
use super::processes::services;
use crate::engine::checkpoints::{self, NewCheckpoint};
use crate::engine::jobs::order::QueuedJob;
use crate::engine::sandboxes::{self, Sandbox};
use crate::environments;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fork {
    pub child: EnvironmentId,
    pub name: String,
    pub labels: Labels,
    /// The checkpoint to fork. `None` means the source's current files.
    pub snapshot_id: Option<String>,
    /// Set if the source is an E2B sandbox, and the fork was asked for through E2B's protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub e2b: Option<ForkPurpose>,
}

impl Fork {
    /// Whether the source's guest may hold files that the fork needs and no checkpoint has.
    pub fn needs_checkpoint(&self, source: &Sandbox) -> bool {
        self.snapshot_id.is_none() && source.unsaved
    }
}

/// Refuses a fork of a source whose files are about to change.
pub(crate) async fn admit(
    db: &mut PgConnection,
    source: &Sandbox,
    queue: &[QueuedJob],
    fork: &Fork,
) -> Result<()> {
    if let Some(id) = &fork.snapshot_id {
        checkpoints::source(db, &source.id, id).await?;
    }
    let conflicting = [JobKind::Initialize, JobKind::Run, JobKind::Rollback, JobKind::Checkpoint];
    if let Some(job) = queue.iter().find(|job| conflicting.contains(&job.kind)) {
        let message =
            format!("The source has an unfinished {} job, {}. Wait for it to end.", job.kind, job.id);
        bail!(Failure::new(Code::EnvironmentBusy, message));
    }
    Ok(())
}

/// The checkpoint that the fork needs must be recorded already.
pub async fn create_child(db: &mut PgConnection, source: &Sandbox, fork: &Fork) -> Result<Sandbox> {
    let (mode, manifest) = match &fork.snapshot_id {
        Some(id) => (ForkMode::Checkpoint, checkpoints::source(db, &source.id, id).await?.manifest),
        None => (ForkMode::Current, source.manifest.clone().context("the source has no checkpoint")?),
    };
    let origin = ForkedFrom {
        environment_id: source.owner_id.parse()?,
        mode,
        snapshot_id: fork.snapshot_id.clone(),
        revision: source.revision,
    };
    let child =
        sandboxes::create(db, &source.account_id, fork.child.as_str(), &source.spec, Reason::Fork).await?;
    let setup = environments::setup(db, source).await?;
    environments::create(db, &child, &fork.name, &fork.labels, &setup, Some(&origin)).await?;
    connections::inherit(db, &source.owner_id, &fork.child).await?;
    services::inherit(db, source, &fork.child).await?;

    // The source's worker has the files cached. The source's checkpoint becomes the parent of the child's first
    // checkpoint.
    sqlx::query!(
        "UPDATE sandboxes SET last_worker_id = $2, checkpoint_id = coalesce($3, $4) WHERE id = $1",
        child.id.as_str(),
        source.last_worker_id as _,
        fork.snapshot_id,
        source.checkpoint_id as _
    )
    .execute(&mut *db)
    .await?;
    let new_checkpoint = NewCheckpoint::new(CheckpointKind::Initial);
    checkpoints::record_existing(db, &child, &new_checkpoint, manifest).await?;
    environments::finish_initialization(db, &child, &new_checkpoint.id).await?;
    sandboxes::reread(db, &child.id).await
}
