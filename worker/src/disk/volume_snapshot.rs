//! A checkpoint's way from the volume to the store and the cache.
//!
//! A clone takes time for each extent, so only what changed is cloned. Once that has committed, it
//! is laid over the last checkpoint's file, and what it replaces is kept as that checkpoint.

use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use berm_storage::manifest::{self, AccountStore, StoredVolume};
use berm_types::id::AccountId;
use tempfile::NamedTempFile;
use tokio::sync::OwnedMutexGuard;
use tokio::task::block_in_place;

use super::cached::undo_path;
use super::claims::Use;
use super::patches::{self, MOST_RANGES, Undo};
use super::{Base, Volume, Volumes, extents};
use crate::sys::files;

/// The volume as it was at one instant.
pub struct VolumeSnapshot {
    file: NamedTempFile,
    changed: Vec<Range<u64>>,
    /// The parts that the file has, unless it has all.
    patch: Option<Vec<Range<u64>>>,
}

/// A still that is in the store. Until it is cached or dropped, a fork of it waits here.
pub struct StoredSnapshot(VolumeSnapshot, OwnedMutexGuard<Use>);

impl Volumes {
    /// The volume's filesystem must be frozen.
    pub fn capture(&self, volume: &Volume) -> Result<VolumeSnapshot> {
        volume.compaction.pause();
        let base = volume.base.as_ref().map(|base| &*base.file);
        block_in_place(|| {
            let Some(base) = base.filter(|_| self.pool.clones) else {
                let file = self.clone_of(&volume.file, None)?;
                let changed = match (base, volume.manifest()) {
                    (None, Some(_)) => Vec::from_iter(Some(0..file.as_file().metadata()?.len())),
                    _ => extents::data_of_both(base, file.as_file())?,
                };
                return Ok(VolumeSnapshot { file, changed, patch: None });
            };
            let changed = extents::unshared(base, &volume.file)?;
            let ranges = patches::cover(&changed);
            if ranges.len() > MOST_RANGES {
                return Ok(VolumeSnapshot { file: self.clone_of(&volume.file, None)?, changed, patch: None });
            }
            Ok(VolumeSnapshot { file: self.patch_of(&volume.file, &ranges)?, changed, patch: Some(ranges) })
        })
    }

    fn patch_of(&self, source: &File, ranges: &[Range<u64>]) -> Result<NamedTempFile> {
        let patch = self.partial()?;
        patches::clone_ranges(source, patch.as_file(), ranges).map(|()| patch)
    }

    /// Stores what differs between `still` and the last committed checkpoint.
    pub async fn store(
        &self,
        account_store: AccountStore<'_>,
        volume: &Volume,
        still: VolumeSnapshot,
    ) -> Result<(StoredVolume, StoredSnapshot)> {
        volume.compaction.note_changes(still.changed.len());
        let stored =
            manifest::save(account_store, volume.manifest(), Arc::new(still.file.reopen()?), &still.changed)
                .await?;
        let usage = self.claims.on(&self.cached(account_store.account, &stored.manifest)).lock_owned().await;
        Ok((stored, StoredSnapshot(still, usage)))
    }

    /// Makes a still what the next checkpoint is compared with, once its row has committed. If that
    /// fails, the next hashes the whole volume.
    pub fn advance(
        &self,
        account: &AccountId,
        volume: &mut Volume,
        StoredSnapshot(still, usage): StoredSnapshot,
        manifest: String,
    ) -> Result<()> {
        let earlier = volume.manifest.replace(manifest.clone()).zip(volume.base.take());
        block_in_place(|| {
            let whole = match still.patch {
                None => still.file,
                Some(ranges) => {
                    let (name, base) = earlier.context("the patch has no checkpoint under it")?;
                    let undo = Undo { later: manifest.clone(), ranges };
                    let whole = self.take_over(&base, &self.cached(account, &name), &undo)?;
                    patches::clone_ranges(still.file.as_file(), whole.as_file(), &undo.ranges)?;
                    whole
                }
            };
            let (path, file) = (self.cached(account, &manifest), Arc::new(whole.reopen()?));
            if self.pool.clones {
                let half_of_spare = self.spare_mib().unsigned_abs() << 19;
                self.compactor.start(&mut volume.compaction, file.clone(), &volume.file, half_of_spare);
            }
            volume.base = Some(Base { file, claim: Some(OwnedMutexGuard::mutex(&usage).clone()) });
            files::publish(whole, &path)
        })
    }

    /// A file that equals `base` and may be changed: its own, with `undo` left in its place, or a
    /// clone if another has it or it was evicted. Only one who was lent it can make the same manifest, so
    /// until then `path` names no other file.
    fn take_over(&self, base: &Base, path: &Path, undo: &Undo) -> Result<NamedTempFile> {
        let usage = base.claim.as_ref().and_then(|claim| claim.try_lock().ok());
        let taken = self.partial()?.into_temp_path();
        if usage.as_deref() != Some(&Use::OnlyByMaker) || fs::rename(path, &taken).is_err() {
            return self.clone_of(&base.file, None);
        }
        let patch = self.patch_of(&base.file, &undo.ranges)?;
        undo.attach_to(patch.as_file())?;
        files::publish(patch, &undo_path(path))?;
        // No power cut may leave changed blocks under the old name.
        File::open(path.with_file_name("."))?.sync_all()?;
        Ok(NamedTempFile::from_parts(base.file.try_clone()?, taken))
    }
}
