//! Replaces the values of Secrets in a stream of output with `[secret:NAME]`.

use crate::link::PIECE_BYTES;

/// A line of a longer value is also masked by itself from this length on, because Git and other
/// tools put signs and numbers between the lines.
const LINE_BYTES: usize = 8;

/// One value, matched by the Knuth-Morris-Pratt method, whose state is just what must be held back.
struct Needle {
    label: String,
    bytes: Vec<u8>,
    /// For each prefix, the length of its longest proper suffix that is a prefix too.
    fallback: Vec<usize>,
    matched: usize,
}

impl Needle {
    fn new(name: &str, value: &str) -> Self {
        let mut needle =
            Self { label: format!("[secret:{name}]"), bytes: value.into(), fallback: vec![0], matched: 0 };
        for byte in value.bytes().skip(1) {
            needle.fallback.push(needle.step(needle.fallback[needle.fallback.len() - 1], byte));
        }
        needle
    }

    fn step(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes[matched] != byte {
            matched = self.fallback[matched - 1];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

#[derive(Default)]
pub struct Masker {
    needles: Vec<Needle>,
    /// What may yet turn out to be part of a value.
    held: Vec<u8>,
    /// For each held byte: the length and number of the longest needle found to start there.
    starts: Vec<(usize, usize)>,
    /// How many of the held bytes lie under a label that was given out already.
    covered: usize,
}

impl Masker {
    pub fn new<'a>(secrets: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        let mut needles = Vec::new();
        for (name, value) in secrets {
            let lines = value.lines().map(str::trim).filter(|line| line.len() >= LINE_BYTES).take(100);
            let mut forms: Vec<_> =
                [value, value.trim()].into_iter().chain(lines).filter(|form| !form.is_empty()).collect();
            forms.dedup();
            needles.extend(forms.into_iter().map(|form| Needle::new(name, form)));
        }
        Self { needles, ..Self::default() }
    }

    /// Whether it has no value to mask.
    pub fn is_empty(&self) -> bool {
        self.needles.is_empty()
    }

    /// Returns what is sure by now.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        if self.needles.is_empty() {
            return piece.into();
        }
        let first = self.held.len();
        self.held.extend(piece);
        self.starts.resize(self.held.len(), (0, 0));
        for (number, needle) in self.needles.iter_mut().enumerate() {
            for (end, byte) in (first + 1..).zip(piece) {
                needle.matched = needle.step(needle.matched, *byte);
                if needle.matched == needle.bytes.len() {
                    let start = &mut self.starts[end - needle.matched];
                    *start = (needle.matched, number).max(*start);
                    needle.matched = needle.fallback[needle.matched - 1];
                }
            }
        }
        self.release(self.held.len() - self.needles.iter().map(|needle| needle.matched).max().unwrap_or(0))
    }

    /// For output that has really ended, after which another may begin. Of one that was cut, what is
    /// held must be dropped.
    pub fn finish(&mut self) -> Vec<u8> {
        self.needles.iter_mut().for_each(|needle| needle.matched = 0);
        self.release(self.held.len())
    }

    /// For output that is all there, or was `cut` where it ends.
    pub fn mask(&mut self, output: &[u8], cut: bool) -> Vec<u8> {
        let mut masked = Vec::with_capacity(output.len());
        for piece in output.chunks(PIECE_BYTES) {
            masked.extend(self.push(piece));
        }
        let held = self.finish();
        if !cut {
            masked.extend(held);
        }
        masked
    }

    fn release(&mut self, count: usize) -> Vec<u8> {
        let mut released = Vec::with_capacity(count);
        for (byte, (length, number)) in self.held.drain(..count).zip(self.starts.drain(..count)) {
            if length > self.covered {
                released.extend(self.needles[number].label.as_bytes());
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
        assert_eq!(masker(&["abc", "abcdef"]).mask(b"abcdef abc ab", false), b"[secret:2] [secret:1] ab");
        assert_eq!(
            masker(&["first line\nsecond line\n"]).mask(b"+first line\n+second line\n", false),
            b"+[secret:1]\n+[secret:1]\n"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn exactly_the_bytes_of_values_vanish_however_the_output_is_cut(
            values in prop::collection::vec("[xy]{1,5}", 0..4), text in "[xyz]{0,40}", size in 1..7usize,
        ) {
            let values: Vec<_> = values.iter().map(String::as_str).collect();
            let mut streaming = masker(&values);
            let mut masked: Vec<u8> = text.as_bytes().chunks(size).flat_map(|piece| streaming.push(piece)).collect();
            masked.extend(streaming.finish());
            prop_assert_eq!(&masked, &masker(&values).mask(text.as_bytes(), false));

            let is_secret = |at: usize| (0..=at).any(|start| values.iter().any(|it| text[start..].starts_with(it) && start + it.len() > at));
            let open: Vec<u8> = (0..text.len()).filter(|at| !is_secret(*at)).map(|at| text.as_bytes()[at]).collect();
            masked.retain(|byte| b"xyz".contains(byte));
            prop_assert_eq!(masked, open);
        }
    }
}
