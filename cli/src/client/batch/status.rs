//! The outcome of a batch's task, as stored in `status.json` and printed at the end.

use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, RunId};
use berm_types::runs::ExecStatus;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::client::reply::{Untyped, WithJson};

/// The content of `status.json`. The names and the order of the fields are a released format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskStatus {
    pub number: usize,
    pub task: String,
    pub run_id: RunId,
    /// Whether the task's fork is kept, rather than deleted.
    pub kept: bool,
    pub changed_files: Option<usize>,
    pub environment_id: EnvironmentId,
    pub status: ExecStatus,
    pub exit_code: Option<i32>,
    /// The code is `diff_failed` if the patch or the output could not be collected.
    pub error: Option<WithJson<Failure>>,
    pub diff: Untyped,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum TaskOutcome {
    Finished(Box<WithJson<TaskStatus>>),
    /// The API rejected the task. This is never stored, so a resumed batch tries the task again.
    Refused {
        number: usize,
        task: String,
        status: &'static str,
        error: Failure,
    },
}

impl TaskOutcome {
    pub fn refused(number: usize, task: &str, error: Failure) -> Self {
        Self::Refused { number, task: task.into(), status: "refused", error }
    }

    pub fn number(&self) -> usize {
        match self {
            Self::Finished(finished) => finished.number,
            Self::Refused { number, .. } => *number,
        }
    }

    pub fn status_name(&self) -> &'static str {
        match self {
            Self::Finished(finished) => finished.status.as_str(),
            Self::Refused { status, .. } => status,
        }
    }

    pub fn exit_code(&self) -> Option<i32> {
        match self {
            Self::Finished(finished) => finished.exit_code,
            Self::Refused { .. } => None,
        }
    }

    /// False if berm failed to run the task or to collect its results, whatever the task's own exit code.
    pub fn has_complete_results(&self) -> bool {
        let Self::Finished(finished) = self else { return false };
        let has_known_end =
            matches!(finished.status, ExecStatus::Completed | ExecStatus::TimedOut | ExecStatus::Cancelled);
        let lost_results = finished.error.as_ref().is_some_and(|error| error.code == Code::DiffFailed);
        has_known_end && !lost_results
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_status_file_is_written_back_unchanged() {
        let released = include_str!("../../../../tests/formats/batch-v1/1/status.json");
        let status: TaskStatus = serde_json::from_str(released).unwrap();
        assert_eq!(serde_json::to_string_pretty(&status).unwrap(), released.trim_end());
    }
}
