//! Keeps the cached checkpoints within their limit.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Volumes, extents};
use crate::sys::files;

/// The most files that the cache keeps.
pub const MAX_FILES: usize = 256;
/// Files unused for this long are evicted, which bounds how long a deleted sandbox's data stays on a worker.
const UNUSED_LIMIT: Duration = Duration::from_secs(86_400);
/// Blocks that clones share are counted once. They are tracked in pieces of this size.
const MAX_PAYLOAD_BYTES: u64 = 256 << 10;

impl Volumes {
    /// Evicts cached files until the rest fit in `limit` bytes. Blocks the thread. Fails only if the volumes'
    /// filesystem has failed.
    pub fn maintain(&self, limit: u64) -> Result<()> {
        self.pool.require_healthy()?;
        if let Ok(mut cached) = files::newest_first(&self.pool.root.join("cached")) {
            let mut kept = cached.len().min(MAX_FILES);
            let began = Instant::now();
            if let Ok(mut next_measurement) = self.next_measurement.lock()
                && *next_measurement <= began
            {
                kept = self.count_fitting(&cached[..kept], limit);
                // Measuring hundreds of clones is slow, so it may take only a fiftieth of the time.
                *next_measurement = began + 50 * began.elapsed();
            }
            // Cached files can be fetched again, so they give way when sandboxes run short of disk.
            while cached.len() > kept || (!cached.is_empty() && self.pool.free_mib() < 2 * self.reserve_mib) {
                if let Some(oldest) = cached.pop() {
                    fs::remove_file(oldest).ok();
                }
            }
        }
        Ok(())
    }

    /// How many of the newest files are recently used and fit in `limit` bytes together.
    fn count_fitting(&self, newest_first: &[PathBuf], limit: u64) -> usize {
        let is_recently_used = |file: &fs::Metadata| {
            !file.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age > UNUSED_LIMIT))
        };
        let sizes: Vec<_> = newest_first
            .iter()
            .map_while(|path| fs::metadata(path).ok().filter(is_recently_used))
            .map(|file| file.blocks() * 512)
            .collect();
        if sizes.iter().sum::<u64>().min(self.pool.used_bytes()) <= limit {
            return sizes.len();
        }
        let mut pieces = HashSet::new();
        let mut unmapped_bytes = 0;
        for (count, (path, bytes)) in newest_first.iter().zip(&sizes).enumerate() {
            let file = File::open(path).ok().filter(|_| self.pool.can_reflink);
            match file.and_then(|file| extents::on_device(&file).ok()) {
                Some(ranges) => {
                    for range in ranges {
                        pieces.extend(range.start / MAX_PAYLOAD_BYTES..range.end.div_ceil(MAX_PAYLOAD_BYTES));
                    }
                }
                None => unmapped_bytes += bytes,
            }
            if unmapped_bytes + pieces.len() as u64 * MAX_PAYLOAD_BYTES > limit {
                return count;
            }
        }
        sizes.len()
    }
}
