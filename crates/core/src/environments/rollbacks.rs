//! A rollback saves an Environment's present state as a checkpoint, and makes an earlier one current.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use crate::engine::checkpoints::{self, Checkpoint, CheckpointKind, Label};
use crate::engine::events::{self, EventKind, Reason};
use crate::engine::sandboxes::Sandbox;
use crate::failure::{Code, Failure};
use crate::manifest::Stored;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rollback {
    pub snapshot_id: String,
    pub expected_revision: Option<i64>,
}

impl Rollback {
    /// Returns the checkpoint to go back to, if the revision is the expected one.
    pub async fn check(&self, db: &mut PgConnection, sandbox: &Sandbox) -> Result<Checkpoint> {
        let target = checkpoints::get(db, &sandbox.id, &self.snapshot_id).await?;
        let expected = self.expected_revision.unwrap_or(sandbox.revision);
        let message = format!("The workspace is at revision {}, not {expected}.", sandbox.revision);
        ensure!(expected == sandbox.revision, Failure::new(Code::RevisionConflict, message));
        Ok(target)
    }

    /// The sandbox must be saved, and no worker may keep its volume.
    pub async fn apply(&self, db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
        let target = checkpoints::get(db, &sandbox.id, &self.snapshot_id).await?;
        let present = Stored::existing(sandbox.manifest.clone().context("the sandbox has no checkpoint")?);
        checkpoints::record(db, sandbox, &Label::new(CheckpointKind::Rollback), &present, true).await?;
        let update =
            "UPDATE sandboxes SET checkpoint_id = $2, manifest = $3, revision = revision + 1 WHERE id = $1";
        sqlx::query(update)
            .bind(&sandbox.id)
            .bind(&target.id)
            .bind(target.manifest)
            .execute(&mut *db)
            .await?;
        events::record(db, &sandbox.id, EventKind::RolledBack, Reason::Request, Some(target.id.as_str()))
            .await
    }
}
