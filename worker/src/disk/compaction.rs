//! Keeps the extents of a volume few, because a clone takes time for each.
//!
//! Every write after a clone splits an extent. The regions of a checkpoint that are split most are
//! copied, and the kernel is asked to share the copy with the checkpoint and the volume. It does so
//! only where the bytes are equal, so the guest may go on writing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use berm_sandbox_os::sys::ioctl;
use linux_raw_sys::ioctl::FIDEDUPERANGE;
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, spawn_blocking};

use super::extents;

const REGION_BYTES: u64 = 4 << 20;
/// A volume may keep this many splits, and one more for each region with data. Fewer would cost more
/// in copying than they save in cloning.
const SPLITS_LIMIT: usize = 256;
/// A changed range makes at most two splits, and pays for mending this many. So the work follows the
/// change, and a fork does not copy what it shares with its source.
const SPLITS_PER_CHANGE: usize = 4;

pub struct Compactor {
    scratch: Arc<Path>,
    /// One region is copied at a time, for all of a worker's volumes.
    turn: Arc<Mutex<()>>,
}

/// That of one volume. It goes on after the volume's end, for the sake of the checkpoint's forks.
#[derive(Default)]
pub struct Compaction {
    /// How many splits may yet be mended.
    credit: Arc<AtomicUsize>,
    task: Option<AbortHandle>,
}

impl Compaction {
    pub fn pause(&self) {
        self.task.iter().for_each(AbortHandle::abort);
    }

    pub fn note_changes(&self, ranges: usize) {
        self.credit.fetch_add(SPLITS_PER_CHANGE * ranges, Relaxed);
    }
}

/// Its extents, each cut to fit.
type Region = Vec<Range<u64>>;

impl Compactor {
    pub fn new(scratch: PathBuf) -> Self {
        Self { scratch: scratch.into(), turn: Arc::default() }
    }

    /// Copies at most `room` bytes.
    pub fn start(&self, compaction: &mut Compaction, checkpoint: Arc<File>, volume: &Arc<File>, room: u64) {
        let (scratch, turn, credit, volume) =
            (self.scratch.clone(), self.turn.clone(), compaction.credit.clone(), Arc::downgrade(volume));
        let compacting = async move {
            let mapped = checkpoint.clone();
            let regions = worst(&spawn_blocking(move || extents::in_file(&mapped)).await??);
            for region in regions.into_iter().take((room / REGION_BYTES) as usize) {
                let turn = turn.clone().lock_owned().await;
                if credit.try_update(Relaxed, Relaxed, |credit| credit.checked_sub(splits(&region))).is_err()
                {
                    return Ok(());
                }
                let (checkpoint, volume, scratch) = (checkpoint.clone(), volume.upgrade(), scratch.clone());
                spawn_blocking(move || {
                    join(&region, &checkpoint, volume.as_deref(), &scratch).inspect(|()| drop(turn))
                })
                .await??;
            }
            credit.store(0, Relaxed);
            anyhow::Ok(())
        };
        let task = tokio::spawn(async {
            compacting.await.unwrap_or_else(|error| tracing::info!("a volume was not compacted: {error:#}"))
        });
        compaction.task = Some(task.abort_handle());
    }
}

fn splits(region: &Region) -> usize {
    region.windows(2).filter(|pair| pair[0].end == pair[1].start).count()
}

/// The regions to copy.
fn worst(extents: &[Range<u64>]) -> Vec<Region> {
    let mut regions: BTreeMap<u64, Region> = BTreeMap::new();
    for extent in extents {
        for number in extent.start / REGION_BYTES..extent.end.div_ceil(REGION_BYTES) {
            let piece = extent.start.max(number * REGION_BYTES)..extent.end.min((number + 1) * REGION_BYTES);
            regions.entry(number).or_default().push(piece);
        }
    }
    let (limit, mut left) = (SPLITS_LIMIT + regions.len(), regions.values().map(splits).sum::<usize>());
    let mut regions: Vec<_> = regions.into_values().collect();
    regions.sort_by_cached_key(|region| Reverse(splits(region)));
    let is_needed = |region: &Region| (left > limit).then(|| left -= splits(region)).is_some();
    regions.into_iter().take_while(is_needed).collect()
}

/// `struct file_dedupe_range`, with one `struct file_dedupe_range_info`.
#[derive(Default)]
#[repr(C)]
struct Sharing {
    offset: u64,
    length: u64,
    targets: u16,
    reserved: [u16; 3],
    target: i64,
    target_offset: u64,
    outcome: [u64; 2],
}

/// Holes stay holes.
fn join(region: &Region, checkpoint: &File, volume: Option<&File>, scratch: &Path) -> Result<()> {
    let (Some(first), Some(last)) = (region.first(), region.last()) else { return Ok(()) };
    let (copy, mut bytes) = (tempfile::tempfile_in(scratch)?, vec![0; (last.end - first.start) as usize]);
    checkpoint.read_exact_at(&mut bytes, first.start)?;
    for run in region.chunk_by(|one, next| one.end == next.start) {
        let (start, end) = (run[0].start - first.start, run[run.len() - 1].end - first.start);
        copy.write_all_at(&bytes[start as usize..end as usize], start)?;
    }
    // What takes the place of durable blocks must be durable.
    copy.sync_data()?;
    for file in volume.into_iter().chain([checkpoint]) {
        // The kernel would read what it compares a page at a time, with the guest's writes held up.
        file.read_exact_at(&mut bytes, first.start)?;
        let (length, target) = (last.end - first.start, file.as_raw_fd().into());
        let mut sharing =
            Sharing { length, targets: 1, target, target_offset: first.start, ..Sharing::default() };
        // SAFETY: `Sharing` has the layout that the request takes.
        unsafe { ioctl(&copy, FIDEDUPERANGE, &raw mut sharing) }?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_left_is_within_the_limit_and_no_hole_is_copied(
            pieces in prop::collection::vec((1..64u64, prop::bool::weighted(0.9)), 0..2000),
        ) {
            let mut end = 0;
            let extent = |(blocks, has_data): &(u64, bool)| {
                end += blocks << 12;
                has_data.then_some(end - (blocks << 12)..end)
            };
            let extents: Region = pieces.iter().filter_map(extent).collect();
            let (regions, count) = (worst(&extents), end.div_ceil(REGION_BYTES) as usize);
            let left = splits(&extents) - regions.iter().map(splits).sum::<usize>();
            prop_assert!(left <= SPLITS_LIMIT + 2 * count);
            prop_assert!(splits(&extents) > SPLITS_LIMIT || regions.is_empty());
            for piece in regions.iter().flatten() {
                prop_assert!(extents.iter().any(|extent| extent.start <= piece.start && piece.end <= extent.end));
            }
        }
    }
}
