//! Patches: sparse files that hold clones of some ranges of a volume. Making a patch takes time only for the
//! extents in those ranges.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use berm_sandbox_os::sys::ioctl;
use berm_storage::manifest::CHUNK_BYTES;
use linux_raw_sys::general::file_clone_range;
use linux_raw_sys::ioctl::FICLONERANGE;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use serde::{Deserialize, Serialize};

/// The most ranges that fit into an extended attribute, even on btrfs.
pub const MAX_RANGES: usize = 1000;
/// The extended attribute that holds an [`Undo`], encoded with postcard. The number is the format's version.
const UNDO_ATTRIBUTE: &str = "user.berm.undo.1";

/// Widens the ranges to whole chunks, and merges neighbours. `changed` must be sorted.
pub fn align_to_chunks(changed: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for range in changed {
        let start = range.start - range.start % CHUNK_BYTES;
        let end = range.end.next_multiple_of(CHUNK_BYTES);
        match ranges.last_mut() {
            Some(last) if start <= last.end => last.end = end,
            _ => ranges.push(start..end),
        }
    }
    ranges
}

/// Makes `target` equal to `source` within `ranges`, holes included.
pub fn clone_ranges(source: &File, target: &File, ranges: &[Range<u64>]) -> Result<()> {
    target.set_len(source.metadata()?.len())?;
    for range in ranges {
        let mut request = file_clone_range {
            src_fd: source.as_raw_fd().into(),
            src_offset: range.start,
            src_length: range.end - range.start,
            dest_offset: range.start,
        };
        // SAFETY: FICLONERANGE reads a `struct file_clone_range`.
        unsafe { ioctl(target, FICLONERANGE, &raw mut request) }.context("clone part of the volume")?;
    }
    Ok(())
}

/// Describes a patch that turns a later checkpoint back into the one before it.
#[derive(Serialize, Deserialize)]
pub struct Undo {
    /// The manifest of the later checkpoint.
    pub later: String,
    pub ranges: Vec<Range<u64>>,
}

impl Undo {
    pub fn attach_to(&self, patch: &File) -> Result<()> {
        Ok(fsetxattr(patch, UNDO_ATTRIBUTE, &postcard::to_stdvec(self)?, XattrFlags::empty())?)
    }

    pub fn read_from(patch: &File) -> Result<Self> {
        let mut bytes = Vec::with_capacity(64 << 10);
        fgetxattr(patch, UNDO_ATTRIBUTE, spare_capacity(&mut bytes))?;
        Ok(postcard::from_bytes(&bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn exactly_the_touched_chunks_are_covered_once(
            pieces in prop::collection::vec((0..80u64, 1..80u64), 0..40),
        ) {
            let mut end = 0;
            let range = |(gap, length): &(u64, u64)| {
                end += (gap + length) << 12;
                end - (length << 12)..end
            };
            let changed: Vec<_> = pieces.iter().map(range).collect();
            let blocks = changed.iter().flat_map(|range| range.clone().step_by(4096));
            let touched: BTreeSet<_> = blocks.map(|offset| offset / CHUNK_BYTES * CHUNK_BYTES).collect();
            let ranges = align_to_chunks(&changed);
            prop_assert!(ranges.iter().all(|range| range.end % CHUNK_BYTES == 0));
            prop_assert!(ranges.into_iter().flat_map(|range| range.step_by(CHUNK_BYTES as usize)).eq(touched));
        }
    }
}
