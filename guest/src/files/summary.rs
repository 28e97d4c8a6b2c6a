//! Surveys a file in one pass: its size, hash and line count, and a range of its lines.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::RangeInclusive;

use berm_protocol::files::{FILE_LIMIT, FileInfo};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use sha2::{Digest, Sha256};

/// Accumulates facts about the bytes that are written to it.
pub struct FileSummary {
    hash: Sha256,
    size: u64,
    /// The number of the line that the next byte belongs to, from 1.
    line_number: u64,
    /// Whether that line has any bytes yet.
    line_has_begun: bool,
    /// The start of a character that the next piece may finish. `None` once the file is not UTF-8.
    partial_character: Option<Vec<u8>>,
    line_range: RangeInclusive<u64>,
    /// The content of the lines in `line_range`, up to one byte past [`FILE_LIMIT`].
    pub selected: Vec<u8>,
}

impl FileSummary {
    fn new(line_range: RangeInclusive<u64>) -> Self {
        Self {
            hash: Sha256::new(),
            size: 0,
            line_number: 1,
            line_has_begun: false,
            partial_character: Some(Vec::new()),
            line_range,
            selected: Vec::new(),
        }
    }

    /// Reads up to the file's size at the time of the call, because a growing file might never end.
    pub fn of(mut file: &File, line_range: RangeInclusive<u64>) -> io::Result<Self> {
        let mut summary = Self::new(line_range);
        file.rewind()?;
        io::copy(
            &mut io::BufReader::with_capacity(MAX_PAYLOAD_BYTES, file.take(file.metadata()?.len())),
            &mut summary,
        )?;
        Ok(summary)
    }

    pub fn file_info(file: &File) -> io::Result<FileInfo> {
        Self::of(file, 0..=0).map(|summary| summary.info())
    }

    pub fn info(&self) -> FileInfo {
        let is_text = self.partial_character.as_ref().is_some_and(Vec::is_empty);
        let line_count =
            is_text.then_some(if self.line_has_begun { self.line_number } else { self.line_number - 1 });
        FileInfo { size: self.size, sha256: self.hash.clone().finalize().into(), line_count }
    }
}

impl Write for FileSummary {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.hash.update(piece);
        self.size += piece.len() as u64;
        self.partial_character = self.partial_character.take().and_then(|mut text| {
            text.extend(piece);
            match str::from_utf8(&text) {
                Ok(_) => Some(Vec::new()),
                Err(error) => error.error_len().is_none().then(|| text[error.valid_up_to()..].into()),
            }
        });
        for line in piece.split_inclusive(|byte| *byte == b'\n') {
            if self.line_range.contains(&self.line_number) {
                let bytes_left = FILE_LIMIT as usize + 1 - self.selected.len();
                self.selected.extend(line.iter().take(bytes_left));
            }
            let is_complete = line.ends_with(b"\n");
            if is_complete {
                self.line_number += 1;
            }
            self.line_has_begun = !is_complete;
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_survey_is_the_same_however_the_file_is_cut(
            text in "[aé😀\r\n]{0,20}", stray in prop::option::of(0x80u8..), size in 1..6usize, first in 1..4u64, count in 0..3u64,
        ) {
            let bytes = [text.as_bytes(), stray.as_slice()].concat();
            let mut summary = FileSummary::new(first..=first + count);
            bytes.chunks(size).for_each(|piece| summary.write_all(piece).unwrap());
            prop_assert_eq!(summary.info().line_count, stray.is_none().then_some(text.lines().count() as u64));
            let lines = bytes.split_inclusive(|byte| *byte == b'\n').skip(first as usize - 1).take(count as usize + 1);
            prop_assert_eq!(summary.selected, lines.collect::<Vec<_>>().concat());
        }
    }
}
