//! Replaces the values of Secrets in a stream of output with `[secret:NAME]`.

use serde::{Deserialize, Serialize};

use crate::link::MAX_PAYLOAD_BYTES;

/// Each line of a multi-line value that is at least this long is also masked by itself, because Git and
/// other tools put markers and line numbers between the lines.
const MIN_LINE_BYTES: usize = 8;
/// How many lines of one value are masked by themselves.
const LINE_LIMIT: usize = 100;

/// One value to mask, matched with the Knuth-Morris-Pratt algorithm.
struct Pattern {
    label: String,
    bytes: Vec<u8>,
    /// For each prefix, the length of its longest proper suffix that is a prefix too.
    fallback: Vec<usize>,
    /// The length of the partial match at the end of the output so far. That many bytes must be held back.
    matched: usize,
}

impl Pattern {
    fn new(name: &str, value: &str) -> Self {
        let mut pattern =
            Self { label: format!("[secret:{name}]"), bytes: value.into(), fallback: vec![0], matched: 0 };
        for byte in value.bytes().skip(1) {
            let previous = pattern.fallback[pattern.fallback.len() - 1];
            pattern.fallback.push(pattern.step(previous, byte));
        }
        pattern
    }

    /// The length of the partial match after `byte`, given its length before.
    fn step(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes[matched] != byte {
            matched = self.fallback[matched - 1];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

/// A complete match of a pattern. Longer matches compare as greater. The default stands for no match.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    length: usize,
    pattern_index: usize,
}

#[derive(Default)]
pub struct Masker {
    patterns: Vec<Pattern>,
    /// Output that is held back, because it may yet turn out to be part of a value.
    held: Vec<u8>,
    /// For each held byte, the longest match that starts there.
    starts: Vec<Match>,
    /// How many of the held bytes belong to a match whose label was already returned.
    covered: usize,
}

/// What a masker holds back. With this, another masker for the same secrets can go on with the output.
#[derive(Clone, Serialize, Deserialize)]
pub struct HeldOutput {
    bytes: Vec<u8>,
    covered: usize,
}

impl Masker {
    pub fn new<'a>(secrets: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        let mut patterns = Vec::new();
        for (name, value) in secrets {
            let lines =
                value.lines().map(str::trim).filter(|line| line.len() >= MIN_LINE_BYTES).take(LINE_LIMIT);
            let mut forms: Vec<_> =
                [value, value.trim()].into_iter().chain(lines).filter(|form| !form.is_empty()).collect();
            forms.dedup();
            patterns.extend(forms.into_iter().map(|form| Pattern::new(name, form)));
        }
        Self { patterns, ..Self::default() }
    }

    pub fn held_output(&self) -> HeldOutput {
        HeldOutput { bytes: self.held.clone(), covered: self.covered }
    }

    /// Call before any output is pushed.
    pub fn take_over(&mut self, held: &HeldOutput) {
        // These bytes are all one partial match, so none is released.
        self.push(&held.bytes);
        self.covered = held.covered;
    }

    /// Whether there is no value to mask.
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Takes the next piece of output. Returns the masked output that later pieces can no longer change.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        if self.patterns.is_empty() {
            return piece.into();
        }
        let piece_start = self.held.len();
        self.held.extend(piece);
        self.starts.resize(self.held.len(), Match::default());
        for (pattern_index, pattern) in self.patterns.iter_mut().enumerate() {
            for (end, byte) in (piece_start + 1..).zip(piece) {
                pattern.matched = pattern.step(pattern.matched, *byte);
                if pattern.matched == pattern.bytes.len() {
                    let found = Match { length: pattern.matched, pattern_index };
                    let longest = &mut self.starts[end - found.length];
                    *longest = found.max(*longest);
                    pattern.matched = pattern.fallback[pattern.matched - 1];
                }
            }
        }
        let longest_partial_match = self.patterns.iter().map(|pattern| pattern.matched).max().unwrap_or(0);
        self.release(self.held.len() - longest_partial_match)
    }

    /// Ends the output and returns what was held back. The masker is then ready for another output. If the
    /// output was truncated, the caller must drop the result, which may be the start of a value.
    pub fn finish(&mut self) -> Vec<u8> {
        for pattern in &mut self.patterns {
            pattern.matched = 0;
        }
        self.release(self.held.len())
    }

    /// Masks a whole output at once.
    pub fn mask(&mut self, output: &[u8]) -> Vec<u8> {
        let mut masked = self.push_all(output);
        masked.extend(self.finish());
        masked
    }

    /// Masks an output whose end was cut off. Its last bytes are left out if they may be the start of a
    /// secret.
    pub fn mask_truncated(&mut self, output: &[u8]) -> Vec<u8> {
        let masked = self.push_all(output);
        self.finish();
        masked
    }

    fn push_all(&mut self, output: &[u8]) -> Vec<u8> {
        let mut masked = Vec::with_capacity(output.len());
        for piece in output.chunks(MAX_PAYLOAD_BYTES) {
            masked.extend(self.push(piece));
        }
        masked
    }

    /// Removes the first `count` held bytes, and returns them with each match replaced by its label.
    fn release(&mut self, count: usize) -> Vec<u8> {
        let mut released = Vec::with_capacity(count);
        for (byte, Match { length, pattern_index }) in
            self.held.drain(..count).zip(self.starts.drain(..count))
        {
            if length > self.covered {
                released.extend(self.patterns[pattern_index].label.as_bytes());
                self.covered = length;
            }
            match self.covered {
                0 => released.push(byte),
                _ => self.covered -= 1,
            }
        }
        released
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn masker(values: &[&str]) -> Masker {
        Masker::new(
            &(1..)
                .zip(values)
                .map(|(number, value)| (number.to_string(), value.to_string()))
                .collect::<BTreeMap<_, _>>(),
        )
    }

    #[test]
    fn the_longest_value_wins_and_lines_are_masked_by_themselves() {
        assert_eq!(masker(&["abc", "abcdef"]).mask(b"abcdef abc ab"), b"[secret:2] [secret:1] ab");
        assert_eq!(
            masker(&["first line\nsecond line\n"]).mask(b"+first line\n+second line\n"),
            b"+[secret:1]\n+[secret:1]\n"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn another_masker_can_take_over_at_any_byte(
            values in prop::collection::vec("[xy]{1,5}", 0..4), before in "[xyz]{0,20}", after in "[xyz]{0,20}",
        ) {
            let values: Vec<_> = values.iter().map(String::as_str).collect();
            let mut first = masker(&values);
            let mut masked = first.push(before.as_bytes());
            let mut second = masker(&values);
            second.take_over(&first.held_output());
            masked.extend(second.mask(after.as_bytes()));
            prop_assert_eq!(masked, masker(&values).mask((before + &after).as_bytes()));
        }

        #[test]
        fn exactly_the_bytes_of_values_vanish_however_the_output_is_cut(
            values in prop::collection::vec("[xy]{1,5}", 0..4), text in "[xyz]{0,40}", size in 1..7usize,
        ) {
            let values: Vec<_> = values.iter().map(String::as_str).collect();
            let mut streaming = masker(&values);
            let mut masked: Vec<u8> = text.as_bytes().chunks(size).flat_map(|piece| streaming.push(piece)).collect();
            masked.extend(streaming.finish());
            prop_assert_eq!(&masked, &masker(&values).mask(text.as_bytes()));

            let is_secret = |at: usize| (0..=at).any(|start| values.iter().any(|it| text[start..].starts_with(it) && start + it.len() > at));
            let open: Vec<u8> = (0..text.len()).filter(|at| !is_secret(*at)).map(|at| text.as_bytes()[at]).collect();
            masked.retain(|byte| b"xyz".contains(byte));
            prop_assert_eq!(masked, open);
        }
    }
}
