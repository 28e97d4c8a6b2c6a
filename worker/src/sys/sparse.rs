//! Reading and copying files that are mostly holes or zeroes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const PAGE_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 1 << 20;

/// The byte ranges of a file that are not holes.
pub fn data_ranges(file: &File) -> Result<Vec<Range<u64>>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    loop {
        match seek(file, SeekFrom::Data(ranges.last().map_or(0, |range| range.end))) {
            Ok(start) => ranges.push(start..seek(file, SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => return Ok(ranges),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Copies a file into an empty one. Pages of zeroes become holes.
pub fn copy(source: &File, target: &File) -> Result<()> {
    target.set_len(source.metadata()?.len())?;
    for_each_nonzero_run(source, |offset, bytes| Ok(target.write_all_at(bytes, offset)?))
}

/// Calls `visit` with the offset and bytes of each run of pages that are not all zeroes. The runs
/// depend on the file's content alone, and not on where its holes are.
fn for_each_nonzero_run(file: &File, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
    let length = file.metadata()?.len();
    let mut buffer = vec![0; BUFFER_BYTES];
    let covering =
        |range: Range<u64>| range.start / BUFFER_BYTES as u64..range.end.div_ceil(BUFFER_BYTES as u64);
    let mut pieces: Vec<_> = data_ranges(file)?.into_iter().flat_map(covering).collect();
    pieces.dedup();
    for mut offset in pieces.into_iter().map(|piece| piece * BUFFER_BYTES as u64) {
        let mut rest = &mut buffer[..length.saturating_sub(offset).min(BUFFER_BYTES as u64) as usize];
        file.read_exact_at(rest, offset)?;
        let is_nonzero = |page: &[u8]| ![0; PAGE_BYTES].starts_with(page);
        while let Some(run_is_nonzero) = rest.chunks(PAGE_BYTES).next().map(is_nonzero) {
            let bytes = rest
                .chunks(PAGE_BYTES)
                .take_while(|page| is_nonzero(page) == run_is_nonzero)
                .map(<[u8]>::len)
                .sum();
            if run_is_nonzero {
                visit(offset, &rest[..bytes])?;
            }
            offset += bytes as u64;
            rest = &mut rest[bytes..];
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn runs(file: &File) -> Vec<(u64, Vec<u8>)> {
        let mut runs = Vec::new();
        for_each_nonzero_run(file, |offset, bytes| {
            runs.push((offset, bytes.to_vec()));
            Ok(())
        })
        .unwrap();
        runs
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_runs_hold_the_whole_content_wherever_the_holes_are(
            writes in prop::collection::vec((0..3 * BUFFER_BYTES, 1..3 * PAGE_BYTES, 0..3u8), 1..8),
        ) {
            let (holey, dense) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
            let mut content = vec![0; writes.iter().map(|(offset, length, _)| offset + length).max().unwrap()];
            for (offset, length, byte) in writes {
                content[offset..offset + length].fill(byte);
                holey.write_all_at(&vec![byte; length], offset as u64).unwrap();
            }
            dense.write_all_at(&content, 0).unwrap();
            let mut rebuilt = vec![0; content.len()];
            runs(&holey).iter().for_each(|(offset, bytes)| rebuilt[*offset as usize..][..bytes.len()].copy_from_slice(bytes));
            prop_assert!(rebuilt == content && runs(&holey) == runs(&dense));
        }
    }
}
