//! Which parts of two clones may differ, judged without reading them.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use berm_sandbox_os::sys::ioctl;
use linux_raw_sys::ioctl::FS_IOC_FIEMAP;

use crate::sys::sparse::data_ranges;

/// From `linux/fiemap.h`.
const FLAG_SYNC: u32 = 0x1;
const EXTENT_LAST: u32 = 0x1;
const EXTENT_UNWRITTEN: u32 = 0x800;
const EXTENT_MERGED: u32 = 0x1000;
const EXTENT_SHARED: u32 = 0x2000;
/// Flags that say nothing about an extent's content.
const EXTENT_HARMLESS: u32 = EXTENT_LAST | EXTENT_MERGED | EXTENT_SHARED;
const BATCH: usize = 256;

/// `struct fiemap_extent`.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved: [u64; 2],
    flags: u32,
    reserved_2: [u32; 3],
}

/// `struct fiemap`, with space for a batch of extents.
#[repr(C)]
struct Fiemap {
    start: u64,
    length: u64,
    flags: u32,
    mapped_extents: u32,
    extent_count: u32,
    reserved: u32,
    extents: [Extent; BATCH],
}

/// Where a file's data is on the device. Mapping takes time for each extent. Map one file at a time: XFS looks up
/// each shared extent under a lock, so two threads take three times as long as one.
pub struct ExtentMap(Vec<Extent>);

impl ExtentMap {
    /// Leaves out preallocated blocks, which read as zeroes and become holes in a clone.
    pub fn of(file: &File) -> Result<Self> {
        let mut extents = all_extents(file)?;
        extents.retain(|extent| extent.flags & !EXTENT_HARMLESS != EXTENT_UNWRITTEN);
        Ok(Self(extents))
    }

    /// The byte ranges outside which the two files hold the same bytes, in order.
    pub fn unshared_with(&self, other: &Self) -> Vec<Range<u64>> {
        difference(&self.0, &other.0)
    }
}

/// The byte ranges outside which both files are all zeroes.
pub fn data_of_both(old: Option<&File>, new: &File) -> Result<Vec<Range<u64>>> {
    Ok(old.into_iter().chain([new]).map(data_ranges).collect::<Result<Vec<_>, _>>()?.concat())
}

/// The byte ranges that the file's extents occupy on the device.
pub fn on_device(file: &File) -> Result<Vec<Range<u64>>> {
    Ok(all_extents(file)?.iter().map(|extent| extent.physical..extent.physical + extent.length).collect())
}

/// The byte ranges of the file's extents, in order.
pub fn in_file(file: &File) -> Result<Vec<Range<u64>>> {
    Ok(all_extents(file)?.iter().map(|extent| extent.logical..extent.logical + extent.length).collect())
}

fn all_extents(file: &File) -> Result<Vec<Extent>> {
    let mut extents: Vec<Extent> = Vec::new();
    loop {
        let start = extents.last().map_or(0, |last| last.logical + last.length);
        let mut query = Fiemap {
            start,
            length: u64::MAX - start,
            flags: FLAG_SYNC,
            mapped_extents: 0,
            extent_count: BATCH as u32,
            reserved: 0,
            extents: [Extent::default(); BATCH],
        };
        // SAFETY: `Fiemap` is a `struct fiemap`, followed by the `extent_count` extents that it declares.
        unsafe { ioctl(file, FS_IOC_FIEMAP, &raw mut query) }.context("map the volume's extents")?;
        if query.mapped_extents == 0 {
            return Ok(extents);
        }
        extents.extend(query.extents.iter().take(query.mapped_extents as usize));
    }
}

/// Two files hold the same bytes where both have a hole, or both point at the same blocks. An
/// extent with any unusual flag (encoded, delayed, inline) counts as changed.
fn difference(old: &[Extent], new: &[Extent]) -> Vec<Range<u64>> {
    let covering = |extents: &[Extent], offset: u64| {
        let found = extents.get(extents.partition_point(|extent| extent.logical + extent.length <= offset));
        found.filter(|extent| extent.logical <= offset).copied()
    };
    let is_plain = |extent: Extent| extent.flags & !EXTENT_HARMLESS == 0;
    let displacement = |extent: Extent| extent.physical.wrapping_sub(extent.logical);

    let mut edges: Vec<_> =
        old.iter().chain(new).flat_map(|extent| [extent.logical, extent.logical + extent.length]).collect();
    // The edges are two sorted runs, which the stable sort merges in linear time.
    edges.sort();
    edges.dedup();
    let pieces = edges.windows(2).map(|pair| pair[0]..pair[1]);
    pieces
        .filter(|piece| match (covering(old, piece.start), covering(new, piece.start)) {
            (None, None) => false,
            (Some(old), Some(new)) => {
                !(is_plain(old) && is_plain(new) && displacement(old) == displacement(new))
            }
            _ => true,
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// For each block of a file: a hole, or where it is and whether its extent is encoded.
    type Blocks = Vec<Option<(u64, bool)>>;

    fn blocks() -> impl Strategy<Value = Blocks> {
        prop::collection::vec(prop::option::of((0..2u64, prop::bool::weighted(0.1))), 40)
    }

    fn extents(blocks: &Blocks) -> Vec<Extent> {
        let mut logical = 0;
        let runs = blocks.chunk_by(|one, next| one == next).filter_map(|run| {
            let (start, length) = (logical, run.len() as u64);
            logical += length;
            let (region, encoded) = run[0]?;
            let flags = if encoded { 0x8 } else { EXTENT_SHARED };
            Some(Extent {
                logical: start,
                physical: region * 1000 + start,
                length,
                flags,
                ..Extent::default()
            })
        });
        runs.collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn exactly_the_blocks_not_known_to_be_shared_are_changed(old in blocks(), new in blocks()) {
            let changed: Vec<u64> = difference(&extents(&old), &extents(&new)).into_iter().flatten().collect();
            let differs = |block: &u64| {
                let (old, new) = (old[*block as usize], new[*block as usize]);
                old != new || matches!(new, Some((_, true)))
            };
            prop_assert_eq!(changed, (0..40).filter(differs).collect::<Vec<_>>());
        }
    }
}
