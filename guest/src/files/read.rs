//! Reading one file.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::files::{self, FILE_LIMIT, FileInfo, Part, Refusal};
use berm_protocol::link::PIECE_BYTES;
use berm_protocol::paths::Access;
use sha2::{Digest, Sha256};

use super::Workdir;
use crate::wire::Wire;

/// What one pass over a file finds.
pub struct Survey {
    hash: Sha256,
    size: u64,
    /// The number of the line that the next byte is in, and whether that has begun.
    line: (u64, bool),
    /// The start of a character that the next piece may finish. `None` once the file is not UTF-8.
    unfinished: Option<Vec<u8>>,
    wanted: RangeInclusive<u64>,
    /// The wanted lines, up to one byte past the limit.
    kept: Vec<u8>,
}

impl Survey {
    fn new(wanted: RangeInclusive<u64>) -> Self {
        Self {
            hash: Sha256::new(),
            size: 0,
            line: (1, false),
            unfinished: Some(Vec::new()),
            wanted,
            kept: Vec::new(),
        }
    }

    /// Stops at the size that the file has now, because one that grows might never end.
    fn of(mut file: &File, wanted: RangeInclusive<u64>) -> io::Result<Self> {
        let mut survey = Self::new(wanted);
        file.rewind()?;
        io::copy(
            &mut io::BufReader::with_capacity(PIECE_BYTES, file.take(file.metadata()?.len())),
            &mut survey,
        )?;
        Ok(survey)
    }

    pub fn info_of(file: &File) -> io::Result<FileInfo> {
        Self::of(file, 0..=0).map(|survey| survey.info())
    }

    fn info(&self) -> FileInfo {
        let is_text = self.unfinished.as_ref().is_some_and(Vec::is_empty);
        let line_count = is_text.then_some(self.line.0 - u64::from(!self.line.1));
        FileInfo { size: self.size, sha256: self.hash.clone().finalize().into(), line_count }
    }
}

impl Write for Survey {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.hash.update(piece);
        self.size += piece.len() as u64;
        self.unfinished = self.unfinished.take().and_then(|mut text| {
            text.extend(piece);
            match str::from_utf8(&text) {
                Ok(_) => Some(Vec::new()),
                Err(error) => error.error_len().is_none().then(|| text[error.valid_up_to()..].into()),
            }
        });
        for line in piece.split_inclusive(|byte| *byte == b'\n') {
            if self.wanted.contains(&self.line.0) {
                self.kept.extend(line.iter().take(FILE_LIMIT as usize + 1 - self.kept.len()));
            }
            self.line = if line.ends_with(b"\n") { (self.line.0 + 1, false) } else { (self.line.0, true) };
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Workdir {
    pub(super) fn read(&self, path: &str, part: Part, unless: &[String], wire: &mut Wire) -> Result<()> {
        let mut file = self.file(&self.resolve(path.as_ref(), Access::Read)?)?;
        let survey =
            Survey::of(&file, if let Part::Lines(first, last) = part { first..=last } else { 1..=u64::MAX })?;
        let (info, whole) = (survey.info(), survey.kept.len() as u64 <= FILE_LIMIT);
        let (size, sha256) = (info.size, info.sha256);
        match (part, info.line_count) {
            _ if files::lists(unless, Some(&hex::encode(sha256))) => return wire.send(&Reply::File(info)),
            (Part::Text | Part::Lines(..), None) => return wire.send(&Reply::File(info)),
            (Part::Lines(first, _), Some(count)) if first > count => {
                bail!(
                    Refusal::LineOutOfRange
                        .because(format!("Line {first} is past the end: the file has {count} lines."))
                )
            }
            (Part::Text | Part::Lines(..), _) if !whole => {
                let advice =
                    "Ask for fewer `lines`, or for the bytes with `Accept: application/octet-stream`";
                bail!(Refusal::FileLimit.because(format!("The text is over 1 MiB. {advice}.")))
            }
            _ => wire.send(&Reply::File(info))?,
        }
        if whole {
            return Ok(wire.write_all(&survey.kept)?);
        }
        // The last piece is held back until it is sure that these are the bytes that were hashed.
        file.rewind()?;
        let (mut rest, mut hash, mut held) = (file.take(size), Sha256::new(), Vec::new());
        while rest.limit() > 0 {
            wire.write_all(&std::mem::take(&mut held))?;
            ensure!(
                rest.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut held)? > 0,
                "the file shrank while it was read"
            );
            hash.update(&held);
        }
        ensure!(hash.finalize()[..] == sha256, "the file changed while it was read");
        Ok(wire.write_all(&held)?)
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
            let mut survey = Survey::new(first..=first + count);
            bytes.chunks(size).for_each(|piece| survey.write_all(piece).unwrap());
            prop_assert_eq!(survey.info().line_count, stray.is_none().then_some(text.lines().count() as u64));
            let lines = bytes.split_inclusive(|byte| *byte == b'\n').skip(first as usize - 1).take(count as usize + 1);
            prop_assert_eq!(survey.kept, lines.collect::<Vec<_>>().concat());
        }
    }
}
