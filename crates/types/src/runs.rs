//! Runs and Sessions.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::checkpoints::CheckpointStatus;
use crate::failure::Failure;
use crate::id::{CheckpointId, EnvironmentId, JobId, RunId, SessionId};

/// Output of a Run beyond this size is discarded.
pub const OUTPUT_LIMIT_BYTES: usize = 64 << 20;

string_enum! {
    #[derive(Default)]
    ExecStatus {
        #[default]
        Queued,
        Running,
        /// The shell exited, with any code.
        Completed,
        TimedOut,
        Cancelled,
        /// The outcome is unknown. It will not run again.
        Interrupted,
        Failed,
    }
}

// `berm batch` replays this request under a stored idempotency key, and the API tells a null from an absent
// field. So a new field must be skipped when it is `None`, and the existing fields must serialize as they do.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewRun {
    /// Run by Bash, as root. Give this or `prompt`.
    #[schema(min_length = 1, max_length = 32_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The standard input of the Environment's harness.
    #[schema(min_length = 1, max_length = 1_000_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// Without one, a prompt gets a new Session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    /// As `env`, but encrypted until the Run ends, then erased, and masked in all that it prints.
    #[schema(write_only)]
    pub secret_env: Option<BTreeMap<String, String>>,
    /// Absolute, or relative to `/workspace`.
    pub cwd: Option<String>,
    #[schema(minimum = 1, maximum = 86_400, default = 600)]
    pub timeout_seconds: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub id: RunId,
    pub job_id: JobId,
    pub environment_id: EnvironmentId,
    pub session_id: Option<SessionId>,
    pub command: Option<String>,
    pub prompt: Option<String>,
    pub status: ExecStatus,
    /// Null unless `completed`. 128 + N after signal N.
    pub exit_code: Option<i32>,
    /// The first 64 KiB of standard output and error, once the Run has ended.
    pub output: String,
    /// Whether the Run printed more than `output` has, or may have.
    pub truncated: bool,
    /// Whether `/output` lacks the end too: it was over 64 MiB, could not be stored, or the worker died.
    // The default lets the client read the Runs of an older server, which lacks this field.
    #[serde(default)]
    #[schema(required = true)]
    pub output_incomplete: bool,
    /// Null until the Run has ended, and if there is none to be had.
    pub diff: Option<Diff>,
    pub checkpoint: RunCheckpoint,
    /// The workspace revision that the Run led to.
    pub revision: Option<i64>,
    pub error: Option<Failure>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunCheckpoint {
    pub status: CheckpointStatus,
    pub snapshot_id: Option<CheckpointId>,
}

/// What a Run changed in `/workspace`, less ignored files.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub files: Vec<ChangedFile>,
    /// Whether more files changed than are listed, or the patch was too long to keep.
    pub truncated: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ChangedFile {
    pub path: String,
    pub change: Change,
}

string_enum! {
    Change { Added, Modified, Deleted }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub id: SessionId,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    pub environment_id: EnvironmentId,
    pub name: Option<String>,
    pub created_at: DateTime<Utc>,
}

json_column!(Diff);
