//! The outcome of a batch's task, as stored in `status.json` and printed at the end.

use anyhow::Result;
use berm_types::batches::{Task, TaskStatus};
use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, RunId};
use berm_types::runs::{ExecStatus, Run};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::client::reply::{Untyped, WithJson};

/// The content of `status.json`. The names and the order of the fields are a released format, so a new field is
/// optional, and goes last.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskResult {
    pub number: i32,
    pub task: String,
    pub run_id: RunId,
    /// Whether the task's fork is kept, rather than deleted.
    pub kept: bool,
    pub changed_files: Option<usize>,
    pub environment_id: EnvironmentId,
    pub status: ExecStatus,
    pub exit_code: Option<i32>,
    /// The code is `diff_failed` if the patch, the output or the files could not be collected.
    pub error: Option<WithJson<Failure>>,
    pub diff: Untyped,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<TaskStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<CheckResult>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckResult {
    pub run_id: RunId,
    pub status: ExecStatus,
    pub exit_code: Option<i32>,
}

impl TaskResult {
    pub fn of_run(number: i32, task: &str, run: &WithJson<Run>) -> Self {
        Self {
            number,
            task: task.into(),
            run_id: run.id.clone(),
            kept: false,
            changed_files: run.diff.as_ref().map(|diff| diff.files.len()),
            environment_id: run.environment_id.clone(),
            status: run.status,
            exit_code: run.exit_code,
            error: WithJson::deserialize(run.raw_field("error")).ok(),
            diff: run.raw_field("diff").clone(),
            started_at: run.started_at,
            finished_at: run.finished_at,
            id: None,
            attempt: None,
            outcome: None,
            check: None,
        }
    }

    /// Adds what the server's task says beyond its Run.
    pub fn describe_attempt(&mut self, task: Task) -> Result<()> {
        self.id = task.id;
        self.attempt = Some(task.attempt);
        self.outcome = Some(task.status);
        self.kept = task.kept;
        match task.error {
            Some(loss) if loss.code == Code::DiffFailed && task.kept => {
                self.keep_fork_because(&loss.message)?
            }
            Some(error) => self.error = Some(WithJson::new(error)?),
            None => {}
        }
        Ok(())
    }

    pub fn keep_fork_because(&mut self, loss: &str) -> Result<()> {
        let message = format!("{loss} Its files are in the fork {}, which is kept.", self.environment_id);
        self.error = Some(WithJson::new(Failure { code: Code::DiffFailed, message, detail: None })?);
        self.kept = true;
        Ok(())
    }

    pub fn has_lost_results(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.code == Code::DiffFailed)
    }

    /// A folder of version 1 has no `outcome`.
    pub fn outcome(&self) -> TaskStatus {
        self.outcome.unwrap_or(match self.status {
            _ if self.has_lost_results() => TaskStatus::Error,
            ExecStatus::Completed if self.exit_code == Some(0) => TaskStatus::Passed,
            ExecStatus::Completed | ExecStatus::TimedOut => TaskStatus::Failed,
            ExecStatus::Cancelled => TaskStatus::Cancelled,
            ExecStatus::Interrupted => TaskStatus::Interrupted,
            _ => TaskStatus::Error,
        })
    }

    pub fn has_passed(&self) -> bool {
        self.outcome() == TaskStatus::Passed
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum TaskOutcome {
    Finished(Box<WithJson<TaskResult>>),
    /// This is never stored, so a resumed batch tries the task again.
    NotBegun {
        number: i32,
        task: String,
        status: &'static str,
        error: Option<Failure>,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<String>,
        outcome: TaskStatus,
    },
}

impl TaskOutcome {
    pub fn not_begun(task: Task, text: &str) -> Self {
        let (status, outcome) = match task.status {
            TaskStatus::Cancelled => ("cancelled", TaskStatus::Cancelled),
            _ => ("refused", TaskStatus::Error),
        };
        Self::NotBegun {
            number: task.number,
            task: text.into(),
            status,
            error: task.error,
            id: task.id,
            outcome,
        }
    }

    pub fn number(&self) -> i32 {
        match self {
            Self::Finished(result) => result.number,
            Self::NotBegun { number, .. } => *number,
        }
    }

    /// The task's id, or else its number and its line.
    pub fn name(&self) -> String {
        let (id, text) = match self {
            Self::Finished(result) => (&result.id, &result.task),
            Self::NotBegun { id, task, .. } => (id, task),
        };
        id.clone().unwrap_or_else(|| format!("{}: {text:.200}", self.number()))
    }

    pub fn outcome(&self) -> TaskStatus {
        match self {
            Self::Finished(result) => result.outcome(),
            Self::NotBegun { outcome, .. } => *outcome,
        }
    }

    pub fn has_passed(&self) -> bool {
        self.outcome() == TaskStatus::Passed
    }

    /// False if berm failed to run the task or to collect its results, whatever the task's own exit code.
    pub fn has_complete_results(&self) -> bool {
        let has_lost_results = matches!(self, Self::Finished(result) if result.has_lost_results());
        !has_lost_results && !matches!(self.outcome(), TaskStatus::Error | TaskStatus::Interrupted)
    }

    pub fn error(&self) -> Option<&Failure> {
        match self {
            Self::Finished(result) => result.error.as_deref(),
            Self::NotBegun { error, .. } => error.as_ref(),
        }
    }

    /// How the task and its check have ended, in words that can follow "the task".
    pub fn describe(&self) -> String {
        let words = |status: ExecStatus, exit_code: Option<i32>| match exit_code {
            Some(code) => format!("{status} with exit code {code}"),
            None => status.as_str().replace('_', " "),
        };
        match self {
            Self::NotBegun { status, .. } => status.to_string(),
            Self::Finished(result) => {
                let check = result.check.as_ref().map(|check| words(check.status, check.exit_code));
                let check = check.map(|ending| format!(", and its check {ending}")).unwrap_or_default();
                words(result.status, result.exit_code) + &check
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_status_file_is_written_back_unchanged() {
        let released = include_str!("../../../../tests/formats/batch-v1/1/status.json");
        let result: TaskResult = serde_json::from_str(released).unwrap();
        assert_eq!(serde_json::to_string_pretty(&result).unwrap(), released.trim_end());
        assert!(result.has_passed());
    }
}
