//! A rollback saves an Environment's present state as a checkpoint, and makes an earlier checkpoint current.

use anyhow::{Context, Result, ensure};
use berm_types::checkpoints::CheckpointKind;
use berm_types::events::{EventKind, Reason};
use berm_types::failure::{Code, Failure};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use super::memory_checkpoints;
use crate::engine::checkpoints::{self, NewCheckpoint};
use crate::engine::events;
use crate::engine::sandboxes::{self, Sandbox};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rollback {
    pub snapshot_id: String,
    pub expected_revision: Option<i64>,
    /// Whether the checkpoint's memory comes back too, and so its running processes.
    #[serde(default)]
    pub memory: bool,
}

impl Rollback {
    /// Fails if the checkpoint does not exist, or lacks the memory that is asked for.
    pub async fn check_target(&self, db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
        let target = checkpoints::source(db, &sandbox.id, &self.snapshot_id).await?;
        if self.memory {
            memory_checkpoints::require_microvm(sandbox)?;
            target.require_memory()?;
        }
        Ok(())
    }

    /// Also fails if the revision is not the expected one.
    pub async fn check(&self, db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
        self.check_target(db, sandbox).await?;
        let expected = self.expected_revision.unwrap_or(sandbox.revision);
        let message = format!("The workspace is at revision {}, not {expected}.", sandbox.revision);
        ensure!(expected == sandbox.revision, Failure::new(Code::RevisionConflict, message));
        Ok(())
    }

    /// The sandbox must be saved and stopped, and no worker may keep its volume.
    pub async fn apply(&self, db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
        let target = checkpoints::source(db, &sandbox.id, &self.snapshot_id).await?;
        let present = sandbox.manifest.clone().context("the sandbox has no checkpoint")?;
        let new_checkpoint = NewCheckpoint::new(CheckpointKind::Rollback);
        checkpoints::record_existing(db, sandbox, &new_checkpoint, present).await?;
        sqlx::query!(
            "UPDATE sandboxes SET checkpoint_id = $2, manifest = $3, revision = revision + 1 WHERE id = $1",
            sandbox.id.as_str(),
            target.id.as_str(),
            target.manifest
        )
        .execute(&mut *db)
        .await?;
        events::record(db, &sandbox.id, EventKind::RolledBack, Reason::Request, Some(target.id.as_str()))
            .await?;
        if self.memory {
            let stopped = sandboxes::reread(db, &sandbox.id).await?;
            memory_checkpoints::restore(db, &stopped, target.require_memory()?).await?;
        }
        Ok(())
    }
}
