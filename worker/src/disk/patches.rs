//! Parts of a volume, cloned into a file that has holes elsewhere. They take time for their own
//! extents only.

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

/// So many fit into an extended attribute, also on btrfs.
pub const MOST_RANGES: usize = 1000;
/// Holds an [`Undo`], with postcard. The number is the format's version.
const UNDO_ATTRIBUTE: &str = "user.berm.undo.1";

/// The whole chunks that `changed` touches, which must be in order.
pub fn cover(changed: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for range in changed {
        let (start, end) = (range.start - range.start % CHUNK_BYTES, range.end.next_multiple_of(CHUNK_BYTES));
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
    ranges.iter().try_for_each(|range| {
        let mut request = file_clone_range {
            src_fd: source.as_raw_fd().into(),
            src_offset: range.start,
            src_length: range.end - range.start,
            dest_offset: range.start,
        };
        // SAFETY: FICLONERANGE reads a `struct file_clone_range`.
        unsafe { ioctl(target, FICLONERANGE, &raw mut request) }.map(drop).context("clone part of the volume")
    })
}

/// Describes a patch that turns a later checkpoint back into the one before it.
#[derive(Serialize, Deserialize)]
pub struct Undo {
    /// A manifest.
    pub later: String,
    pub ranges: Vec<Range<u64>>,
}

impl Undo {
    pub fn attach_to(&self, patch: &File) -> Result<()> {
        Ok(fsetxattr(patch, UNDO_ATTRIBUTE, &postcard::to_stdvec(self)?, XattrFlags::empty())?)
    }

    pub fn of(patch: &File) -> Result<Self> {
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
            let ranges = cover(&changed);
            prop_assert!(ranges.iter().all(|range| range.end % CHUNK_BYTES == 0));
            prop_assert!(ranges.into_iter().flat_map(|range| range.step_by(CHUNK_BYTES as usize)).eq(touched));
        }
    }
}
