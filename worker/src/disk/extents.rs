//! Which parts of two clones may differ, judged without reading them.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use berm_sandbox_os::sys::ioctl;
use linux_raw_sys::ioctl::FS_IOC_FIEMAP;

use crate::sys::sparse::data;

/// From `linux/fiemap.h`.
const FLAG_SYNC: u32 = 0x1;
const EXTENT_LAST: u32 = 0x1;
const EXTENT_UNWRITTEN: u32 = 0x800;
const EXTENT_MERGED: u32 = 0x1000;
const EXTENT_SHARED: u32 = 0x2000;
const EXTENT_HARMLESS: u32 = EXTENT_LAST | EXTENT_MERGED | EXTENT_SHARED;
const BATCH: usize = 256;

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved: [u64; 2],
    flags: u32,
    reserved_too: [u32; 3],
}

#[repr(C)]
struct Query {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    room: u32,
    reserved: u32,
    extents: [Extent; BATCH],
}

/// The byte ranges outside which the files hold the same bytes, in order.
pub fn unshared(old: &File, new: &File) -> Result<Vec<Range<u64>>> {
    Ok(difference(&written(old)?, &written(new)?))
}

/// The byte ranges outside which both files are all zeroes.
pub fn data_of_both(old: Option<&File>, new: &File) -> Result<Vec<Range<u64>>> {
    Ok(old.into_iter().chain([new]).map(data).collect::<Result<Vec<_>, _>>()?.concat())
}

/// Where the file's blocks are.
pub fn on_device(file: &File) -> Result<Vec<Range<u64>>> {
    Ok(map(file)?.iter().map(|extent| extent.physical..extent.physical + extent.length).collect())
}

/// The byte ranges of the file's extents, in order.
pub fn in_file(file: &File) -> Result<Vec<Range<u64>>> {
    Ok(map(file)?.iter().map(|extent| extent.logical..extent.logical + extent.length).collect())
}

/// Blocks that are only set aside read as zeroes, and a clone has a hole for them.
fn written(file: &File) -> Result<Vec<Extent>> {
    let mut extents = map(file)?;
    extents.retain(|extent| extent.flags & !EXTENT_HARMLESS != EXTENT_UNWRITTEN);
    Ok(extents)
}

fn map(file: &File) -> Result<Vec<Extent>> {
    let mut extents: Vec<Extent> = Vec::new();
    loop {
        let start = extents.last().map_or(0, |last| last.logical + last.length);
        let mut query = Query {
            start,
            length: u64::MAX - start,
            flags: FLAG_SYNC,
            mapped: 0,
            room: BATCH as u32,
            reserved: 0,
            extents: [Extent::default(); BATCH],
        };
        // SAFETY: `Query` is a `struct fiemap`, followed by the `room` extents that it announces.
        unsafe { ioctl(file, FS_IOC_FIEMAP, &raw mut query) }.context("map the volume's extents")?;
        if query.mapped == 0 {
            return Ok(extents);
        }
        extents.extend(query.extents.iter().take(query.mapped as usize));
    }
}

/// Two files hold the same bytes where both have a hole, or both point at the same blocks. An
/// extent with any unusual flag (encoded, delayed, inline) counts as changed.
fn difference(old: &[Extent], new: &[Extent]) -> Vec<Range<u64>> {
    let covering = |extents: &[Extent], offset: u64| {
        let found = extents.get(extents.partition_point(|extent| extent.logical + extent.length <= offset));
        found.filter(|extent| extent.logical <= offset).copied()
    };
    let plain = |extent: Extent| extent.flags & !EXTENT_HARMLESS == 0;
    let shift = |extent: Extent| extent.physical.wrapping_sub(extent.logical);

    let mut edges: Vec<_> =
        old.iter().chain(new).flat_map(|at| [at.logical, at.logical + at.length]).collect();
    edges.sort_unstable();
    edges.dedup();
    let pieces = edges.windows(2).map(|pair| pair[0]..pair[1]);
    pieces
        .filter(|piece| match (covering(old, piece.start), covering(new, piece.start)) {
            (None, None) => false,
            (Some(old), Some(new)) => !(plain(old) && plain(new) && shift(old) == shift(new)),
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
