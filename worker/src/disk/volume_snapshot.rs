//! Takes a snapshot of a volume for a checkpoint, stores it and caches it.
//!
//! Cloning takes time for each extent, so only the changed ranges are cloned, as a patch. Once the checkpoint
//! has committed, the patch is applied to the previous checkpoint's file. The blocks that the patch replaces
//! are kept as an undo patch, from which the previous checkpoint can be rebuilt.

use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use berm_storage::manifest::{self, AccountStore, StoredVolume};
use berm_types::id::AccountId;
use tempfile::NamedTempFile;
use tokio::sync::OwnedMutexGuard;
use tokio::task::block_in_place;

use super::cache_locks::Sharing;
use super::checkpoint_cache::undo_path;
use super::extents::ExtentMap;
use super::patches::{self, MAX_RANGES, Undo};
use super::{Base, Volume, Volumes, extents};
use crate::sys::files;

/// The volume as it was at one instant.
pub struct VolumeSnapshot {
    file: NamedTempFile,
    /// The ranges that may differ from the last committed checkpoint.
    changed: Vec<Range<u64>>,
    /// The ranges that `file` holds if it is a patch. `None` if it is a clone of the whole volume.
    patch: Option<Vec<Range<u64>>>,
}

/// A snapshot that is in the store. It holds the lock on its cache file, so a fork of the checkpoint waits
/// until the snapshot is cached or dropped.
pub struct StoredSnapshot {
    snapshot: VolumeSnapshot,
    sharing: OwnedMutexGuard<Sharing>,
}

/// The last checkpoint's extents, which are mapped while the volume is still freezing.
pub struct EarlyMapping {
    thread: JoinHandle<Result<ExtentMap>>,
    /// The map is valid only if compaction has copied nothing before the volume is frozen. A copy frees blocks of
    /// the checkpoint, and if the guest then wrote to such a block, the map would show the write as unchanged.
    copies_before: u64,
}

impl Volumes {
    /// Call before freezing the volume, and pass the result to [`Self::capture`].
    pub fn prepare_capture(&self, volume: &Volume) -> Option<EarlyMapping> {
        volume.compaction.pause();
        let base = volume.base.as_ref().filter(|_| self.pool.can_reflink)?.file.clone();
        let copies_before = self.compactor.copies_made()?;
        let thread = thread::Builder::new().spawn(move || ExtentMap::of(&base)).ok()?;
        Some(EarlyMapping { thread, copies_before })
    }

    /// The volume's filesystem must be frozen.
    pub fn capture(&self, volume: &Volume, early: Option<EarlyMapping>) -> Result<VolumeSnapshot> {
        let base = volume.base.as_ref().map(|base| &*base.file);
        block_in_place(|| {
            let Some(base) = base.filter(|_| self.pool.can_reflink) else {
                let file = self.clone_of(&volume.file, None)?;
                let changed = match (base, volume.manifest()) {
                    (None, Some(_)) => Vec::from_iter(Some(0..file.as_file().metadata()?.len())),
                    _ => extents::data_of_both(base, file.as_file())?,
                };
                return Ok(VolumeSnapshot { file, changed, patch: None });
            };
            let is_valid = |early: &EarlyMapping| self.compactor.copies_made() == Some(early.copies_before);
            let base_map = match early.filter(is_valid) {
                Some(early) => early.thread.join().ok().context("map the last checkpoint's extents")??,
                None => ExtentMap::of(base)?,
            };
            let changed = base_map.unshared_with(&ExtentMap::of(&volume.file)?);
            let ranges = patches::align_to_chunks(&changed);
            if ranges.len() > MAX_RANGES {
                return Ok(VolumeSnapshot { file: self.clone_of(&volume.file, None)?, changed, patch: None });
            }
            Ok(VolumeSnapshot { file: self.patch_of(&volume.file, &ranges)?, changed, patch: Some(ranges) })
        })
    }

    fn patch_of(&self, source: &File, ranges: &[Range<u64>]) -> Result<NamedTempFile> {
        let patch = self.partial_file()?;
        patches::clone_ranges(source, patch.as_file(), ranges)?;
        Ok(patch)
    }

    /// Stores what differs between `snapshot` and the last committed checkpoint.
    pub async fn store(
        &self,
        account_store: AccountStore<'_>,
        volume: &Volume,
        snapshot: VolumeSnapshot,
    ) -> Result<(StoredVolume, StoredSnapshot)> {
        volume.compaction.note_changes(snapshot.changed.len());
        let file = Arc::new(snapshot.file.reopen()?);
        let stored = manifest::save(account_store, volume.manifest(), file, &snapshot.changed).await?;
        let path = self.cached_path(account_store.account, &stored.manifest);
        let sharing = self.cache_locks.for_path(&path).lock_owned().await;
        Ok((stored, StoredSnapshot { snapshot, sharing }))
    }

    /// Makes a snapshot the base that the next checkpoint is compared with. Call once the checkpoint's row
    /// has committed. After a failure here, the next checkpoint hashes the whole volume.
    pub fn advance(
        &self,
        account: &AccountId,
        volume: &mut Volume,
        StoredSnapshot { snapshot, sharing }: StoredSnapshot,
        manifest: String,
    ) -> Result<()> {
        let previous = volume.manifest.replace(manifest.clone()).zip(volume.base.take());
        block_in_place(|| {
            let whole = match snapshot.patch {
                None => snapshot.file,
                Some(ranges) => {
                    let (base_manifest, base) = previous.context("the patch has no checkpoint under it")?;
                    let undo = Undo { later: manifest.clone(), ranges };
                    let whole =
                        self.writable_base(&base, &self.cached_path(account, &base_manifest), &undo)?;
                    patches::clone_ranges(snapshot.file.as_file(), whole.as_file(), &undo.ranges)?;
                    whole
                }
            };
            let path = self.cached_path(account, &manifest);
            let file = Arc::new(whole.reopen()?);
            if self.pool.can_reflink {
                let half_of_spare = (self.spare_mib().unsigned_abs() << 20) / 2;
                self.compactor.start(&mut volume.compaction, file.clone(), &volume.file, half_of_spare);
            }
            volume.base = Some(Base { file, lock: Some(OwnedMutexGuard::mutex(&sharing).clone()) });
            files::publish(whole, &path)
        })
    }

    /// Returns a file that equals `base` and may be changed. Normally this is the base's own file, and an
    /// undo patch takes its place in the cache. If the base is shared or was evicted, this is a clone.
    ///
    /// Only a volume that shares the base can produce the same manifest, so while the base is unshared,
    /// `path` names no other file.
    fn writable_base(&self, base: &Base, path: &Path, undo: &Undo) -> Result<NamedTempFile> {
        let sharing = base.lock.as_ref().and_then(|lock| lock.try_lock().ok());
        let taken = self.partial_file()?.into_temp_path();
        let is_exclusive = sharing.as_deref() == Some(&Sharing::Exclusive);
        if !is_exclusive || fs::rename(path, &taken).is_err() {
            return self.clone_of(&base.file, None);
        }
        let patch = self.patch_of(&base.file, &undo.ranges)?;
        undo.attach_to(patch.as_file())?;
        files::publish(patch, &undo_path(path))?;
        // Make the rename durable first, so that a power cut cannot leave changed blocks under the old name.
        File::open(path.with_file_name("."))?.sync_all()?;
        Ok(NamedTempFile::from_parts(base.file.try_clone()?, taken))
    }
}
