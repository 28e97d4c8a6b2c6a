//! A fork is a new Environment whose first checkpoint points at its source's manifest.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use utoipa::ToSchema;

use super::{Labels, connections};
use crate::accounts::Scope;
use crate::engine::checkpoints::{self, CheckpointKind, Label};
use crate::engine::events::Reason;
use crate::engine::jobs::order::Place;
use crate::engine::jobs::{self, Ending, Job, JobKind};
use crate::engine::sandboxes::{self, Sandbox};
use crate::environments;
use crate::failure::{Code, Failure};
use crate::id::EnvironmentId;
use crate::manifest::Stored;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fork {
    pub child: EnvironmentId,
    pub name: String,
    pub labels: Labels,
    /// Without one, the source's current files.
    pub snapshot_id: Option<String>,
}

names! {
    ForkMode { Current, Checkpoint }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForkedFrom {
    pub environment_id: EnvironmentId,
    pub mode: ForkMode,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// The source's workspace revision when the fork was made.
    pub revision: i64,
}

impl Fork {
    /// Whether the source's guest may hold files that the fork needs and no checkpoint has.
    pub fn needs_checkpoint(&self, source: &Sandbox) -> bool {
        self.snapshot_id.is_none() && source.unsaved
    }
}

pub(crate) async fn admit(
    db: &mut PgConnection,
    source: &Sandbox,
    queue: &[Place],
    fork: &Fork,
) -> Result<()> {
    if let Some(id) = &fork.snapshot_id {
        checkpoints::get(db, &source.id, id).await?;
    }
    let busy = |job: &&Place| {
        matches!(job.kind, JobKind::Initialize | JobKind::Run | JobKind::Rollback | JobKind::Checkpoint)
    };
    if let Some(job) = queue.iter().find(busy) {
        let message =
            format!("The source has an unfinished {} job, {}. Wait for it to end.", job.kind, job.id);
        bail!(Failure::new(Code::EnvironmentBusy, message));
    }
    Ok(())
}

/// Creates the child and ends the job.
pub async fn settle(db: &mut PgConnection, source: &Sandbox, job: &Job, fork: &Fork) -> Result<()> {
    let (mode, manifest) = match &fork.snapshot_id {
        Some(id) => (ForkMode::Checkpoint, checkpoints::get(db, &source.id, id).await?.manifest),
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
    // The source's worker has the files cached, and the source's checkpoint is the parent of the child's.
    let update = "UPDATE sandboxes SET last_worker_id = $2, checkpoint_id = coalesce($3, $4) WHERE id = $1";
    let update = sqlx::query(update).bind(&child.id).bind(&source.last_worker_id);
    update.bind(&fork.snapshot_id).bind(&source.checkpoint_id).execute(&mut *db).await?;
    let (label, stored) = (Label::new(CheckpointKind::Initial), Stored::existing(manifest));
    checkpoints::record(db, &child, &label, &stored, true).await?;
    environments::finish_initialization(db, &child, &label.id).await?;

    let body = environments::get(db, &Scope::of(&source.account_id), &fork.child).await?;
    jobs::end(db, job, Ending::success(source, 201, &body)?).await
}
