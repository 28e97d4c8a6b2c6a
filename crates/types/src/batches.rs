//! Batches: many tasks, each run in a fork of its own.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::environments::Variables;
use crate::failure::Failure;
use crate::id::{BatchId, CheckpointId, EnvironmentId, ProjectId, RunId};

pub const MAX_TASKS: usize = 100_000;
/// The most tasks that one request can add or name.
pub const MAX_TASKS_PER_REQUEST: usize = 1000;

string_enum! {
    BatchStatus {
        Running,
        /// No further task starts. The tasks that have started go on.
        Paused,
        Finished,
    }
}

string_enum! {
    TaskStatus {
        Queued,
        Running,
        /// The task and its check exited with 0.
        Passed,
        /// The task or its check exited with another code, or timed out.
        Failed,
        Cancelled,
        /// The task's sandbox or worker ended while the task ran.
        Interrupted,
        /// berm could not run the task, or could not store all of its results.
        Error,
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewBatch {
    #[schema(min_length = 1, max_length = 100)]
    pub name: Option<String>,
    /// The Environment to fork for each task that names no other.
    pub base: EnvironmentId,
    /// The checkpoint of `base` to fork. By default, the batch saves the base's current files as a new one.
    #[schema(min_length = 1, max_length = 200)]
    pub snapshot_id: Option<String>,
    pub recipe: Option<Recipe>,
    pub options: Option<BatchOptions>,
    #[schema(max_items = 1000)]
    pub tasks: Option<Vec<NewTask>>,
}

/// What all tasks of a batch have in common. It never changes, so that their results compare.
// This is stored as JSON, so a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Recipe {
    /// The Bash script of the tasks that have neither a command nor a prompt.
    #[schema(min_length = 1, max_length = 32_000)]
    pub command: Option<String>,
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Variables,
    pub cwd: Option<String>,
    /// A Bash script that runs after each task, once the task's patch is made.
    #[schema(min_length = 1, max_length = 32_000)]
    pub check: Option<String>,
    /// Globs of the files and folders to keep after the task and its check, from the top of the workspace.
    #[schema(max_items = 100)]
    pub collect: Vec<String>,
    /// Globs of the files and folders to leave out of the patch and of the collected files. A glob without a `/`
    /// matches at any depth.
    #[schema(max_items = 100)]
    pub exclude: Vec<String>,
}

/// The settings of a batch that can be changed. A change applies to the tasks that start afterwards.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct BatchOptions {
    /// How many tasks run at once.
    #[schema(minimum = 1, maximum = 256, default = 4)]
    pub parallel: Option<i32>,
    /// Keep each task's fork, instead of deleting it once the task's results are stored.
    #[schema(default = false)]
    pub keep: Option<bool>,
    /// The time limit of each task that has none of its own, and of its check.
    #[schema(minimum = 1, maximum = 86_400, default = 600)]
    pub timeout_seconds: Option<i32>,
    /// Let each fork use its base's egress credentials while its task runs.
    #[schema(default = false)]
    pub lend_credentials: Option<bool>,
    /// If berm itself interrupts a task, run the task again in a new fork, up to twice.
    #[schema(default = false)]
    pub retry_interrupted: Option<bool>,
    /// Secret variables, as in a Run. They are erased when the batch has finished.
    #[schema(value_type = Option<BTreeMap<String, String>>, write_only)]
    pub secret_env: Option<Variables>,
    /// While this is true, no task starts.
    #[schema(default = false)]
    pub paused: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Batch {
    pub id: BatchId,
    pub name: Option<String>,
    pub status: BatchStatus,
    pub base: EnvironmentId,
    /// The checkpoint of `base` that is forked. Null until that checkpoint is stored.
    pub snapshot_id: Option<CheckpointId>,
    pub project_id: Option<ProjectId>,
    pub recipe: Recipe,
    pub options: BatchOptions,
    pub tasks: TaskCounts,
    /// Why berm has paused the batch. To go on, remove the cause, and set `paused` to false.
    pub error: Option<Failure>,
    pub created_at: DateTime<Utc>,
    /// Set once every task has ended. Adding or retrying a task clears it.
    pub finished_at: Option<DateTime<Utc>>,
}

/// How many tasks have each status.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct TaskCounts {
    pub queued: u32,
    pub running: u32,
    pub passed: u32,
    pub failed: u32,
    pub cancelled: u32,
    pub interrupted: u32,
    pub error: u32,
}

// This is stored as JSON, so a new field must be optional.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewTask {
    /// Your own name for the task. No two tasks of a batch have the same.
    #[schema(min_length = 1, max_length = 200)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// By default, one more than the highest number so far.
    #[schema(minimum = 1, maximum = 10_000_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<i32>,
    /// A Bash script. Give this or a `prompt`, unless the batch's recipe has a `command`.
    #[schema(min_length = 1, max_length = 32_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// Text for the base's harness.
    #[schema(min_length = 1, max_length = 1_000_000)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// Variables for the task and its check, on top of the recipe's.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<Variables>,
    /// The id of the Environment to fork, in place of the batch's base.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
    #[schema(minimum = 1, maximum = 86_400)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<i32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTasks {
    #[schema(min_items = 1, max_items = 1000)]
    pub tasks: Vec<NewTask>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TaskSelection {
    /// The numbers of the tasks. By default, a cancellation is for all tasks, and a retry for all that did not pass.
    #[schema(max_items = 1000)]
    pub tasks: Option<Vec<i32>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    pub number: i32,
    pub id: Option<String>,
    /// The first 200 characters of the task's command or prompt, or else of its variable `TASK`.
    pub title: String,
    pub base: EnvironmentId,
    pub status: TaskStatus,
    /// Counts from 1, and rises with each retry. The fields below describe this attempt.
    pub attempt: i32,
    /// The task's fork.
    pub environment_id: Option<EnvironmentId>,
    /// Whether the fork was kept when the task ended.
    pub kept: bool,
    /// The Run that has the task's output and patch. It outlives the fork.
    pub run_id: Option<RunId>,
    pub exit_code: Option<i32>,
    /// The Run that has the check's output.
    pub check_run_id: Option<RunId>,
    pub check_exit_code: Option<i32>,
    pub changed_files: Option<i32>,
    pub collected_files: Option<i32>,
    pub error: Option<Failure>,
    /// Rises in the order in which the batch's tasks end. Lists take it as `finishedAfter`.
    pub finish_seq: Option<i64>,
    /// Null for a task that has ended before its command began.
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}
