//! Turns what an App's install, build and server print into masked lines for its log.

use std::collections::VecDeque;

use berm_core::apps::logs::KEPT_LINES;
use berm_core::db::root_key::SecretValues;
use berm_protocol::masking::Masker;

const LINE_BYTES: usize = 2000;
const TAIL_LINES: usize = 100;

#[derive(Default)]
pub struct LogBuffer {
    /// `None` until the buffer has been given the Secrets.
    masker: Option<Masker>,
    line: Vec<u8>,
    waiting: VecDeque<String>,

    tail: VecDeque<String>,
}

impl LogBuffer {
    pub fn has_begun(&self) -> bool {
        self.masker.is_some()
    }

    /// Call before the output of a new process.
    pub fn begin(&mut self, secrets: &SecretValues) {
        self.end();
        self.masker = Some(Masker::new(secrets));
        self.tail.clear();
    }

    /// Call once the process has ended.
    pub fn end(&mut self) {
        let held = self.masker.as_mut().map(Masker::finish).unwrap_or_default();
        self.add(&held);
        self.end_line();
    }

    pub fn push(&mut self, piece: &[u8]) {
        let masked = self.masker.as_mut().map(|masker| masker.push(piece)).unwrap_or_default();
        self.add(&masked);
    }

    fn add(&mut self, masked: &[u8]) {
        for part in masked.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(part.iter().filter(|byte| **byte != 0).take(LINE_BYTES - self.line.len()));
            if part.ends_with(b"\n") {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        let line = String::from_utf8_lossy(std::mem::take(&mut self.line).trim_ascii_end()).into_owned();
        if !line.is_empty() {
            self.waiting.push_back(line.clone());
            self.tail.push_back(line);
            self.waiting.drain(..self.waiting.len().saturating_sub(KEPT_LINES));
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
        }
    }

    /// The last lines of a process that has ended or timed out.
    pub fn tail(&mut self) -> String {
        self.end_line();
        self.tail.iter().map(|line| format!("{line}\n")).collect()
    }

    pub fn take_lines(&mut self) -> Vec<String> {
        self.waiting.drain(..).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn lines_are_masked_before_they_are_cut_and_the_newest_are_kept(long in 1990..2005usize, count in 0..3000usize, size in 1..5000usize) {
            let mut buffer = LogBuffer::default();
            buffer.begin(&SecretValues::from([("K".into(), "qqqqqqqq".into()), ("L".into(), "last-held".into())]));
            let output = format!("{}{}qqqqqqqq\r\n\0last", "a\n".repeat(count), "x".repeat(long));
            output.as_bytes().chunks(size).for_each(|piece| buffer.push(piece));
            buffer.end();
            prop_assert!(buffer.tail().ends_with("\nlast\n"));
            let lines = buffer.take_lines();
            prop_assert!(lines.iter().all(|line| line.len() <= LINE_BYTES && !line.contains(['q', '\r', '\0'])));
            prop_assert_eq!(lines.len(), KEPT_LINES.min(count + 2));
        }
    }
}
