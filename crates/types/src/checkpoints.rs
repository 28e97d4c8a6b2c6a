//! An Environment's checkpoints and rollbacks.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::{CheckpointId, RunId};

string_enum! {
    CheckpointKind { Initial, Run, Manual, Rollback, Fork, Auto }
}

string_enum! {
    CheckpointStatus {
        Pending,
        Ready,
        Failed,
        /// The Run is of a batch's task, whose fork is deleted once its results are stored.
        Skipped,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// The checkpoint's id, which other requests take as `snapshotId`.
    pub id: CheckpointId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub kind: CheckpointKind,
    pub name: Option<String>,
    pub run_id: Option<RunId>,
    /// The checkpoint that was current before this checkpoint was made. For a fork's first checkpoint, the
    /// parent is a checkpoint of the source Environment. The parent may have been deleted since.
    pub parent_id: Option<CheckpointId>,
    pub revision: i64,
    pub created_at: DateTime<Utc>,
    /// Whether the checkpoint also has the memory, and so the processes that were running.
    #[serde(default)]
    pub memory: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCheckpoint {
    #[schema(min_length = 1, max_length = 100)]
    pub name: Option<String>,
    /// Also save the memory, with the running processes. Needs a MicroVM. False by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewRollback {
    #[schema(min_length = 1, max_length = 200)]
    pub snapshot_id: String,
    /// Roll back only if the Environment's `workspaceRevision` has this value when the rollback reaches the
    /// front of the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_revision: Option<i64>,
    /// Also restore the checkpoint's memory, so that its processes go on. False by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
}

impl CheckpointStatus {
    /// `is_settled` means that the work has ended, so a checkpoint that is still missing will never exist.
    pub fn of(checkpoint: Option<&CheckpointId>, is_settled: bool) -> Self {
        match checkpoint {
            Some(_) => Self::Ready,
            None if is_settled => Self::Failed,
            None => Self::Pending,
        }
    }
}
