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

use super::e2b::ForkPurpose;
use super::processes::services;
use super::{connections, memory_checkpoints};
use crate::engine::checkpoints::{self, CheckpointMemory, NewCheckpoint, Source};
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
    /// Whether the fork also gets the memory, and so the running processes.
    #[serde(default)]
    pub memory: bool,
    /// Set if the source is an E2B sandbox, and the fork was asked for through E2B's protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub e2b: Option<ForkPurpose>,
}

impl Fork {
    /// Whether the source's guest may hold files or memory that the fork needs and the store lacks.
    pub fn needs_guest(&self, source: &Sandbox) -> bool {
        let lacks_memory = self.memory && source.hibernated_memory().is_none();
        self.snapshot_id.is_none() && (source.unsaved || lacks_memory)
    }

    /// Whether the fork is to get the memory that its source has now.
    pub fn takes_current_memory(&self) -> bool {
        self.memory && self.snapshot_id.is_none()
    }

    /// Fails if the source has hibernated with memory that this fork wants, and must not get.
    pub fn check_current_memory(&self, source: &Sandbox) -> Result<()> {
        let wanted = source.hibernated_memory().filter(|_| self.takes_current_memory());
        wanted.map_or(Ok(()), memory_checkpoints::require_no_secrets)
    }
}

/// Refuses a fork of a source whose files are about to change.
pub(crate) async fn admit(
    db: &mut PgConnection,
    source: &Sandbox,
    queue: &[QueuedJob],
    fork: &Fork,
) -> Result<()> {
    if fork.memory {
        memory_checkpoints::require_microvm(source)?;
    }
    if let Some(id) = &fork.snapshot_id {
        memory_to_copy(&checkpoints::source(db, &source.id, id).await?, fork)?;
    }
    let conflicting = [JobKind::Initialize, JobKind::Run, JobKind::Rollback, JobKind::Checkpoint];
    if let Some(job) = queue.iter().find(|job| conflicting.contains(&job.kind)) {
        let message =
            format!("The source has an unfinished {} job, {}. Wait for it to end.", job.kind, job.id);
        bail!(Failure::new(Code::EnvironmentBusy, message));
    }
    Ok(())
}

/// The checkpoint's memory, if the fork wants it. Fails if there is none, or if it holds secrets.
fn memory_to_copy<'a>(checkpoint: &'a Source, fork: &Fork) -> Result<Option<&'a CheckpointMemory>> {
    if !fork.memory {
        return Ok(None);
    }
    let memory = checkpoint.require_memory()?;
    memory_checkpoints::require_no_secrets(&memory.stored)?;
    Ok(Some(memory))
}

/// The checkpoint that the fork starts from. For the current memory, the source gets a new checkpoint.
pub async fn starting_point(db: &mut PgConnection, source: &Sandbox, fork: &Fork) -> Result<Source> {
    if let Some(id) = &fork.snapshot_id {
        return checkpoints::source(db, &source.id, id).await;
    }
    if fork.memory {
        let recorded =
            memory_checkpoints::record(db, source, NewCheckpoint::new(CheckpointKind::Fork)).await?;
        return checkpoints::source(db, &source.id, recorded.id.as_str()).await;
    }
    let (id, manifest) =
        source.checkpoint_id.clone().zip(source.manifest.clone()).context("the source has no checkpoint")?;
    Ok(Source { id, manifest, memory: None })
}

/// `start` is the fork's [`starting_point`].
pub async fn create_child(
    db: &mut PgConnection,
    source: &Sandbox,
    fork: &Fork,
    start: &Source,
) -> Result<Sandbox> {
    let memory = memory_to_copy(start, fork)?;
    let mode = if fork.snapshot_id.is_some() { ForkMode::Checkpoint } else { ForkMode::Current };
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

    // The source's worker has the files cached. The source's checkpoint becomes the parent of the child's first
    // checkpoint.
    sqlx::query!(
        "UPDATE sandboxes SET last_worker_id = $2, checkpoint_id = $3 WHERE id = $1",
        child.id.as_str(),
        source.last_worker_id as _,
        start.id.as_str()
    )
    .execute(&mut *db)
    .await?;

    if let Some(memory) = memory {
        return memory_checkpoints::initialize_as_copy(db, &child, &start.manifest, memory).await;
    }
    services::inherit(db, source, &fork.child).await?;
    let initial = NewCheckpoint::new(CheckpointKind::Initial);
    checkpoints::record_existing(db, &child, &initial, start.manifest.clone()).await?;
    environments::finish_initialization(db, &child, &initial.id).await?;
    sandboxes::reread(db, &child.id).await
}
