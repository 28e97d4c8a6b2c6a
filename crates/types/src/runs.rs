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
        /// The shell exited, with any exit code.
        Completed,
        TimedOut,
        Cancelled,
        /// The outcome is unknown. It will not run again.
        Interrupted,
        Failed,
    }
}

// The client can replay this request with `--key`, and the API tells a null from an absent field. So a new field
// must be skipped when it is `None`, and the existing fields must serialize as they do.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewRun {
    /// A Bash script. Give either `command` or `prompt`.
    #[schema(min_length = 1, max_length = 32_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// Text for the Environment's harness, which receives the text on its standard input.
    #[schema(min_length = 1, max_length = 1_000_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// The Session to continue. By default, a prompt starts a new Session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    /// Environment variables with secret values. The values are encrypted until the Run ends, and then
    /// erased. They are masked in the Run's output.
    #[schema(write_only)]
    pub secret_env: Option<BTreeMap<String, String>>,
    /// The folder that the Run starts in: an absolute path, or a path relative to `/workspace`.
    pub cwd: Option<String>,
    #[schema(minimum = 1, maximum = 86_400, default = 600)]
    pub timeout_seconds: Option<i64>,
    /// The name or id of the user to run as. The default is the Environment's `user`, or else root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Text for the standard input of a `command`. It is stored until the Run ends.
    #[schema(max_length = 1_000_000, write_only)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<String>,
    /// Give standard output and standard error a pipe each, so that each can be read by `stream`. The combined
    /// output then has the two only roughly in the order in which they were written.
    #[schema(default = false)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separate_streams: Option<bool>,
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
    /// Null unless the status is `completed`. If signal N ended the command, the exit code is 128 + N.
    pub exit_code: Option<i32>,
    /// The first 64 KiB of standard output and error, once the Run has ended.
    pub output: String,
    /// True if the Run printed, or may have printed, more than `output` contains.
    pub truncated: bool,
    /// True if `GET /v1/runs/{id}/output` is also missing the end of the output. This happens when the output
    /// is over 64 MiB, the output could not be stored, or the worker died.
    // The default lets the client read the Runs of an older server, which lacks this field.
    #[serde(default)]
    #[schema(required = true)]
    pub output_incomplete: bool,
    /// Whether the output can be read by `stream`.
    #[serde(default)]
    #[schema(required = true)]
    pub separate_streams: bool,
    /// The Run's changes. Null until the Run has ended, and also if no diff could be made.
    pub diff: Option<Diff>,
    pub checkpoint: RunCheckpoint,
    /// The workspace revision after the Run.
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

/// What a Run changed in `/workspace`, except for the files that Git ignores.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub files: Vec<ChangedFile>,
    /// True if more files changed than are listed, or if the patch was too long to keep.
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
