//! Keeps the cached checkpoints within their limit.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Volumes, extents};
use crate::sys::files;

pub const KEPT: usize = 256;
/// The data of a deleted sandbox stays on a worker for no longer.
const UNUSED_LIMIT: Duration = Duration::from_secs(86_400);
/// Clones share most of their blocks, which are counted once, in pieces of this size.
const PIECE_BYTES: u64 = 256 << 10;

impl Volumes {
    /// Blocks. Fails only if no volume can be used any more.
    pub fn tend(&self, limit: u64) -> Result<()> {
        self.pool.require_sound()?;
        if let Ok(mut cached) = files::newest_first(&self.pool.root.join("cached")) {
            let (mut kept, began) = (cached.len().min(KEPT), Instant::now());
            if let Ok(mut recount_at) = self.recount_at.lock()
                && *recount_at <= began
            {
                kept = self.count_fitting(&cached[..kept], limit);
                // Mapping hundreds of clones takes a while, and may have a fiftieth of the time.
                *recount_at = began + 50 * began.elapsed();
            }
            // Nothing that can be fetched again may cost a sandbox its room.
            while cached.len() > kept || (!cached.is_empty() && self.pool.free_mib() < 2 * self.reserve_mib) {
                cached.pop().map(fs::remove_file);
            }
        }
        Ok(())
    }

    fn count_fitting(&self, newest_first: &[PathBuf], limit: u64) -> usize {
        let is_used = |file: &fs::Metadata| {
            !file.modified().is_ok_and(|at| at.elapsed().is_ok_and(|age| age > UNUSED_LIMIT))
        };
        let sizes: Vec<_> = newest_first
            .iter()
            .map_while(|path| fs::metadata(path).ok().filter(is_used))
            .map(|file| file.blocks() * 512)
            .collect();
        if sizes.iter().sum::<u64>().min(self.pool.used_bytes()) <= limit {
            return sizes.len();
        }
        let (mut pieces, mut unshared) = (HashSet::new(), 0);
        let fits = |(path, bytes): &(&PathBuf, u64)| {
            match File::open(path)
                .ok()
                .filter(|_| self.pool.clones)
                .and_then(|file| extents::on_device(&file).ok())
            {
                Some(ranges) => pieces.extend(
                    ranges
                        .iter()
                        .flat_map(|range| range.start / PIECE_BYTES..range.end.div_ceil(PIECE_BYTES)),
                ),
                None => unshared += bytes,
            }
            unshared + pieces.len() as u64 * PIECE_BYTES <= limit
        };
        newest_first.iter().zip(sizes).take_while(fits).count()
    }
}
