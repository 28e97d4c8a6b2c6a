//! The outcome of running user code, and its form as an App's command.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::PgConnection;
use utoipa::ToSchema;

use crate::engine::jobs::{self, Ending, Job, JobStatus};
use crate::failure::Failure;
use crate::id::{AppId, CommandId};

pub const OUTPUT_LIMIT: usize = 64 << 10;

names! {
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

#[derive(Debug, Clone, Default)]
pub struct Execution {
    pub status: ExecStatus,
    pub exit_code: Option<i32>,
    pub output: Output,
    pub error: Option<Failure>,
}

impl Execution {
    pub(crate) fn ending(&self, http_status: u16, body: &impl Serialize) -> Result<Ending> {
        let status = match self.status {
            ExecStatus::Completed | ExecStatus::TimedOut => JobStatus::Succeeded,
            ExecStatus::Cancelled => JobStatus::Cancelled,
            ExecStatus::Interrupted => JobStatus::Interrupted,
            ExecStatus::Queued | ExecStatus::Running | ExecStatus::Failed => JobStatus::Failed,
        };
        let error = self.error.clone().filter(|_| status != JobStatus::Succeeded);
        Ok(Ending { status, http_status, result: Some(serde_json::to_string(body)?), error })
    }
}

/// The first [`OUTPUT_LIMIT`] bytes of standard output and error.
#[derive(Debug, Clone, Default, sqlx::FromRow)]
pub struct Output {
    #[sqlx(rename = "output")]
    pub bytes: Vec<u8>,
    pub truncated: bool,
}

impl Output {
    pub fn push(&mut self, piece: &[u8]) {
        let room = OUTPUT_LIMIT - self.bytes.len();
        self.bytes.extend(piece.iter().take(room));
        self.truncated |= piece.len() > room;
    }

    /// Bytes that are not UTF-8 show as U+FFFD, but a character that the limit cut is left out.
    pub fn text(&self) -> String {
        let tail = self.bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let cut = self.truncated && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        String::from_utf8_lossy(&self.bytes[..self.bytes.len() - if cut { tail.len() } else { 0 }])
            .into_owned()
    }
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Command {
    pub id: CommandId,
    pub app_id: AppId,
    pub status: ExecStatus,
    /// Null unless `completed`. 128 + N after signal N.
    pub exit_code: Option<i32>,
    /// The first 64 KiB of standard output and error.
    pub output: String,
    pub truncated: bool,
    /// Why the command was ended, if a limit or a fault ended it.
    pub error: Option<Failure>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: DateTime<Utc>,
}

/// A command that could not be started answers with an error, any other with a [`Command`].
pub async fn settle(db: &mut PgConnection, job: &Job, id: &CommandId, execution: &Execution) -> Result<()> {
    let command = Command {
        id: id.clone(),
        app_id: job.owner_id.parse()?,
        status: execution.status,
        exit_code: execution.exit_code,
        output: execution.output.text(),
        truncated: execution.output.truncated,
        error: execution.error.clone(),
        started_at: job.started_at,
        finished_at: chrono::SubsecRound::trunc_subsecs(Utc::now(), 6),
    };
    let mut ending = execution.ending(200, &command)?;
    if let (JobStatus::Failed, Some(failure)) = (ending.status, &execution.error) {
        (ending.http_status, ending.result) = (failure.code.http_status(), None);
    }
    jobs::end(db, job, ending).await
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn how_output_is_split_makes_no_difference(bytes: Vec<u8>, size in 1..9usize) {
            let mut output = Output::default();
            bytes.chunks(size).for_each(|piece| output.push(piece));
            prop_assert_eq!(output.text(), String::from_utf8_lossy(&bytes));
            prop_assert!(!output.truncated);
        }

        #[test]
        fn the_limit_never_splits_a_character(short in 0..12usize, tail in "[aé€😀]{0,8}") {
            let text = "x".repeat(OUTPUT_LIMIT - short) + &tail;
            let mut output = Output::default();
            output.push(text.as_bytes());
            prop_assert_eq!(output.text(), &text[..text.floor_char_boundary(OUTPUT_LIMIT)]);
            prop_assert_eq!(output.truncated, text.len() > OUTPUT_LIMIT);
        }
    }
}
