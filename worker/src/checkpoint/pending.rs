//! A checkpoint whose data is in the store, and whose row is yet to be committed.

use anyhow::Result;
use berm_core::engine::checkpoints::{self, Coverage, NewCheckpoint};
use berm_core::engine::sandboxes::Sandbox;
use berm_storage::manifest::StoredVolume;
use berm_types::checkpoints::Checkpoint;
use berm_types::id::{AccountId, CheckpointId};
use sqlx::PgConnection;
use tokio::sync::MutexGuard;

use crate::disk::{StoredSnapshot, Volume, Volumes};
use crate::guest::save_state::{Attempt, SaveTracker};

/// Record it in a transaction, and call [`Self::committed`] after that transaction's commit. If it is
/// dropped instead, the guest stays unsaved.
pub struct PendingCheckpoint<'a> {
    pub(super) volumes: &'a Volumes,
    pub(super) account: &'a AccountId,
    pub(super) saves: &'a SaveTracker,
    pub(super) volume: MutexGuard<'a, Volume>,
    pub(super) stored: StoredVolume,
    /// `None` if nothing was written since the last checkpoint.
    pub(super) snapshot: Option<StoredSnapshot>,
    pub(super) attempt: Attempt,
}

impl PendingCheckpoint<'_> {
    pub async fn record(
        &self,
        db: &mut PgConnection,
        sandbox: &Sandbox,
        new_checkpoint: &NewCheckpoint,
    ) -> Result<Checkpoint> {
        checkpoints::record(db, sandbox, new_checkpoint, &self.stored, self.coverage()).await
    }

    /// Records nothing if the current checkpoint has the same content, and returns that one's id.
    pub async fn record_if_new(
        &self,
        db: &mut PgConnection,
        sandbox: &Sandbox,
        new_checkpoint: &NewCheckpoint,
    ) -> Result<CheckpointId> {
        match &sandbox.checkpoint_id {
            Some(current) if sandbox.manifest.as_ref() == Some(&self.stored.manifest) => {
                if self.coverage() == Coverage::Complete {
                    checkpoints::mark_saved(db, sandbox).await?;
                }
                Ok(current.clone())
            }
            _ => Ok(self.record(db, sandbox, new_checkpoint).await?.id),
        }
    }

    pub fn committed(mut self) {
        self.saves.state().checkpoint_committed(self.attempt);
        if let Some(snapshot) = self.snapshot
            && let Err(error) =
                self.volumes.advance(self.account, &mut self.volume, snapshot, self.stored.manifest)
        {
            tracing::warn!("a checkpoint is stored, but not cached: {error:#}");
        }
    }

    /// Ask under the lock on the sandbox's row. A job that begins later marks the row unsaved again.
    fn coverage(&self) -> Coverage {
        let holds_everything = self.saves.state().holds_everything(&self.attempt);
        if holds_everything { Coverage::Complete } else { Coverage::MayLackWrites }
    }
}
