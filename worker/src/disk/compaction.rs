//! Defragments volumes, because cloning takes time for each extent.
//!
//! Every write after a clone splits an extent. The most fragmented regions of a checkpoint are copied, and
//! the kernel is asked to deduplicate the checkpoint and the volume against the copy. The kernel shares
//! blocks only where the bytes are equal, so the guest may go on writing.
//!
//! Copying competes with the sandbox's next Run for the disk. So only badly split regions are copied right after
//! a checkpoint, and the others once no further checkpoint has followed for a while.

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
use std::time::Duration;

use anyhow::Result;
use berm_sandbox_os::sys::ioctl;
use linux_raw_sys::ioctl::FIDEDUPERANGE;
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::{Instant, sleep_until};

use super::extents;

const REGION_BYTES: u64 = 4 << 20;
/// A volume may keep this many splits, and one more for each region with data. A split is a boundary between
/// adjacent extents. A lower limit would cost more in copying than it saves in cloning.
const SPLITS_LIMIT: usize = 256;
/// A changed range makes at most two splits, and earns credit to remove this many. So the work is in
/// proportion to the change, and a fork does not copy what it shares with its source.
const SPLITS_PER_CHANGE: usize = 4;
/// A region with fewer splits waits until the volume rests.
const URGENT_SPLITS: usize = 24;
/// A volume rests once this long has passed since its last checkpoint.
const RESTS_AFTER: Duration = Duration::from_millis(500);

pub struct Compactor {
    scratch: Arc<Path>,
    /// One region is copied at a time, for all of a worker's volumes. The value counts the copies.
    copy_lock: Arc<Mutex<u64>>,
}

/// The compaction of one volume. It continues after the volume is dropped, to benefit forks of the
/// checkpoint.
#[derive(Default)]
pub struct Compaction {
    /// How many more splits may be removed.
    credit: Arc<AtomicUsize>,
    task: Option<AbortHandle>,
}

impl Compaction {
    pub fn pause(&self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }

    pub fn note_changes(&self, ranges: usize) {
        self.credit.fetch_add(SPLITS_PER_CHANGE * ranges, Relaxed);
    }
}

/// The extents within one span of [`REGION_BYTES`], clipped to the span.
type Region = Vec<Range<u64>>;

impl Compactor {
    pub fn new(scratch: PathBuf) -> Self {
        Self { scratch: scratch.into(), copy_lock: Arc::default() }
    }

    /// `None` while a region is being copied. No extent has moved between two calls that return the same number.
    pub fn copies_made(&self) -> Option<u64> {
        self.copy_lock.try_lock().ok().map(|count| *count)
    }

    /// Starts a background task that copies at most `max_bytes`.
    pub fn start(
        &self,
        compaction: &mut Compaction,
        checkpoint: Arc<File>,
        volume: &Arc<File>,
        max_bytes: u64,
    ) {
        let scratch = self.scratch.clone();
        let copy_lock = self.copy_lock.clone();
        let credit = compaction.credit.clone();
        let volume = Arc::downgrade(volume);
        let rests_at = Instant::now() + RESTS_AFTER;
        let compacting = async move {
            let mapped = checkpoint.clone();
            let regions = most_fragmented(&spawn_blocking(move || extents::in_file(&mapped)).await??);
            for region in regions.into_iter().take((max_bytes / REGION_BYTES) as usize) {
                if splits(&region) < URGENT_SPLITS {
                    sleep_until(rests_at).await;
                }
                let mut copy_guard = copy_lock.clone().lock_owned().await;
                *copy_guard += 1;
                let spent = credit.try_update(Relaxed, Relaxed, |credit| credit.checked_sub(splits(&region)));
                if spent.is_err() {
                    return Ok(());
                }
                let checkpoint = checkpoint.clone();
                let volume = volume.upgrade();
                let scratch = scratch.clone();
                spawn_blocking(move || {
                    // Held here, because aborting the task does not stop this thread.
                    let _copy_guard = copy_guard;
                    defragment(&region, &checkpoint, volume.as_deref(), &scratch)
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

/// The regions to copy, worst first, so that the remaining splits are within the limit.
fn most_fragmented(extents: &[Range<u64>]) -> Vec<Region> {
    let mut regions: BTreeMap<u64, Region> = BTreeMap::new();
    for extent in extents {
        for number in extent.start / REGION_BYTES..extent.end.div_ceil(REGION_BYTES) {
            let piece = extent.start.max(number * REGION_BYTES)..extent.end.min((number + 1) * REGION_BYTES);
            regions.entry(number).or_default().push(piece);
        }
    }
    let limit = SPLITS_LIMIT + regions.len();
    let mut splits_left: usize = regions.values().map(splits).sum();
    let mut regions: Vec<_> = regions.into_values().collect();
    regions.sort_by_cached_key(|region| Reverse(splits(region)));
    let mut chosen = Vec::new();
    for region in regions {
        if splits_left <= limit {
            break;
        }
        splits_left -= splits(&region);
        chosen.push(region);
    }
    chosen
}

/// `struct file_dedupe_range`, with one `struct file_dedupe_range_info`.
#[derive(Default)]
#[repr(C)]
struct DedupeRange {
    offset: u64,
    length: u64,
    targets: u16,
    reserved: [u16; 3],
    target: i64,
    target_offset: u64,
    outcome: [u64; 2],
}

/// Replaces a region's extents in the checkpoint and the volume with one fresh copy. Holes stay holes.
fn defragment(region: &Region, checkpoint: &File, volume: Option<&File>, scratch: &Path) -> Result<()> {
    let (Some(first), Some(last)) = (region.first(), region.last()) else { return Ok(()) };
    let length = last.end - first.start;
    let copy = tempfile::tempfile_in(scratch)?;
    let mut bytes = vec![0; length as usize];
    checkpoint.read_exact_at(&mut bytes, first.start)?;
    for run in region.chunk_by(|one, next| one.end == next.start) {
        let start = run[0].start - first.start;
        let end = run[run.len() - 1].end - first.start;
        copy.write_all_at(&bytes[start as usize..end as usize], start)?;
    }
    // The copy replaces durable blocks, so it must be durable too.
    copy.sync_data()?;
    for file in volume.into_iter().chain([checkpoint]) {
        // Fill the page cache first. Otherwise the kernel reads a page at a time to compare, while it blocks
        // the guest's writes.
        file.read_exact_at(&mut bytes, first.start)?;
        let target = file.as_raw_fd().into();
        let mut request =
            DedupeRange { length, targets: 1, target, target_offset: first.start, ..DedupeRange::default() };
        // SAFETY: `DedupeRange` has the layout that the request takes.
        unsafe { ioctl(&copy, FIDEDUPERANGE, &raw mut request) }?;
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
            let (regions, count) = (most_fragmented(&extents), end.div_ceil(REGION_BYTES) as usize);
            let left = splits(&extents) - regions.iter().map(splits).sum::<usize>();
            prop_assert!(left <= SPLITS_LIMIT + 2 * count);
            prop_assert!(splits(&extents) > SPLITS_LIMIT || regions.is_empty());
            for piece in regions.iter().flatten() {
                prop_assert!(extents.iter().any(|extent| extent.start <= piece.start && piece.end <= extent.end));
            }
        }
    }
}
