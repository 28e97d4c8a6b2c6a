//! What one worker tells the next about a Run that moves with its guest's memory.

use anyhow::Result;
use berm_protocol::masking::HeldOutput;
use berm_types::failure::Failure;
use berm_types::id::RunId;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;

use crate::db::root_key::RootKey;

/// This is stored as sealed JSON, in format 1: a new field needs a default.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    /// The sandbox's epoch when the Run was parked. If the epoch is still the same, the move has failed.
    pub epoch: i64,
    /// The names and values that the Run was given, and that are masked in its output and patch.
    pub secrets: Vec<(String, String)>,
    pub recorder: RecorderState,
    /// Why the Run will have no diff.
    pub diff_failure: Option<Failure>,
}

/// The part of a Run's output that its saved record lacks.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecorderState {
    pub held_stdout: HeldOutput,
    pub held_stderr: HeldOutput,
    /// Bytes received, before masking.
    pub input_bytes: usize,
    pub is_truncated: bool,
}

impl Handover {
    /// From this commit on, the Run's command is never started again, only continued.
    pub async fn save(&self, db: &mut PgConnection, key: &RootKey, id: &RunId) -> Result<()> {
        sqlx::query!(
            "UPDATE runs SET handover = $2 WHERE id = $1 AND finished_at IS NULL",
            id.as_str(),
            key.seal(id.as_str(), self)?
        )
        .execute(db)
        .await?;
        Ok(())
    }
}
