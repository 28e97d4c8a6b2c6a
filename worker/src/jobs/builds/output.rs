//! Turns what a step prints into lines for the build's log.

use std::collections::VecDeque;

use berm_core::builds::logs::OUTPUT_LIMIT;
use berm_core::engine::executions::unfinished_character_bytes;

/// A longer line is broken into several.
const LINE_BYTES: usize = 8 << 10;
const TAIL_LINES: usize = 30;
const TAIL_LINE_CHARS: usize = 500;

#[derive(Default)]
pub struct StepOutput {
    line: Vec<u8>,
    waiting: Vec<String>,
    /// How much memory all lines that were given to the log have taken.
    logged_bytes: usize,
    tail: VecDeque<String>,
}

impl StepOutput {
    pub fn push(&mut self, piece: &[u8]) {
        for &byte in piece {
            match byte {
                b'\n' => self.end_line(),
                // Postgres cannot store NUL in text.
                0 => {}
                _ => self.line.push(byte),
            }
            if self.line.len() >= LINE_BYTES && unfinished_character_bytes(&self.line[LINE_BYTES - 4..]) == 0
                || self.line.len() > LINE_BYTES + 4
            {
                self.end_line();
            }
        }
    }

    pub fn end_line_if_begun(&mut self) {
        if !self.line.is_empty() {
            self.end_line();
        }
    }

    fn end_line(&mut self) {
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.line)).trim_end_matches('\r').to_owned();
        self.tail.push_back(line.chars().take(TAIL_LINE_CHARS).collect());
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
        // The log counts each line with more than this, so it reaches its limit, and says so, before this does.
        if self.logged_bytes <= OUTPUT_LIMIT as usize {
            self.logged_bytes += size_of::<String>() + line.len();
            self.waiting.push(line);
        }
    }

    pub fn take_lines(&mut self) -> Vec<String> {
        std::mem::take(&mut self.waiting)
    }

    /// The last lines, even if the log has left them out.
    pub fn tail(&self) -> Option<String> {
        (!self.tail.is_empty()).then(|| self.tail.iter().map(|line| format!("{line}\n")).collect())
    }
}

#[test]
fn long_lines_are_broken_between_characters_and_the_tail_outlasts_the_limit() {
    let mut output = StepOutput::default();
    let text = format!("a{}", "é".repeat(LINE_BYTES));
    output.push(format!("{text}\r\n").as_bytes());
    assert_eq!(output.take_lines().concat(), text);

    output.logged_bytes = OUTPUT_LIMIT as usize + 1;
    output.push(b"the\0 end");
    output.end_line_if_begun();
    assert!(output.take_lines().is_empty());
    assert!(output.tail().is_some_and(|tail| tail.ends_with("\nthe end\n")));
}
