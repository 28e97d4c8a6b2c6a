//! The result of running user code: how it ended, and the start of its output.

use berm_types::failure::Failure;
use berm_types::jobs::JobStatus;
use berm_types::runs::ExecStatus;

pub const OUTPUT_LIMIT: usize = 64 << 10;

#[derive(Debug, Clone, Default)]
pub struct Execution {
    pub status: ExecStatus,
    pub exit_code: Option<i32>,
    pub output: Output,
    pub error: Option<Failure>,
}

impl Execution {
    /// The status of the job that ran the code. The job succeeds whatever the exit code was.
    pub fn job_status(&self) -> JobStatus {
        match self.status {
            ExecStatus::Completed | ExecStatus::TimedOut => JobStatus::Succeeded,
            ExecStatus::Cancelled => JobStatus::Cancelled,
            ExecStatus::Interrupted => JobStatus::Interrupted,
            ExecStatus::Queued | ExecStatus::Running | ExecStatus::Failed => JobStatus::Failed,
        }
    }
}

/// The first [`OUTPUT_LIMIT`] bytes of standard output and error.
#[derive(Debug, Clone, Default)]
pub struct Output {
    pub bytes: Vec<u8>,
    pub truncated: bool,
}

impl Output {
    pub fn push(&mut self, chunk: &[u8]) {
        let remaining = OUTPUT_LIMIT - self.bytes.len();
        self.bytes.extend(chunk.iter().take(remaining));
        self.truncated |= chunk.len() > remaining;
    }

    /// Invalid UTF-8 becomes U+FFFD, but a character that the limit cut in two is dropped.
    pub fn text(&self) -> String {
        let cut_bytes = if self.truncated { unfinished_character_bytes(&self.bytes) } else { 0 };
        String::from_utf8_lossy(&self.bytes[..self.bytes.len() - cut_bytes]).into_owned()
    }
}

/// How many bytes at the end are the start of a UTF-8 character whose rest is missing.
pub fn unfinished_character_bytes(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if is_unfinished { tail.len() } else { 0 }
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
            bytes.chunks(size).for_each(|chunk| output.push(chunk));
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
