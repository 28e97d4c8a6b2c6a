//! Finds a checkpoint or an empty volume in the cache, or puts it there.
//!
//! A checkpoint is cached either whole, or as an undo patch: the blocks that the next checkpoint replaced.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use berm_storage::manifest::{self, AccountStore};
use berm_types::id::AccountId;
use rustix::fs::{OFlags, fcntl_setfl};
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::cache_locks::Sharing;
use super::patches::{self, Undo};
use super::{Volumes, eviction};
use crate::sys::files;

/// What a fetched file is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A clone shares no page cache with its source, so the download goes straight to the disk.
    Cloning,
    Mapping,
}

pub fn undo_path(whole: &Path) -> PathBuf {
    whole.with_added_extension("undo")
}

impl Volumes {
    pub(super) fn cached_path(&self, account: &AccountId, manifest: &str) -> PathBuf {
        self.pool.root.join("cached").join(format!("{account}-{manifest}"))
    }

    /// A checkpoint's file: from the cache, else rebuilt from undo patches, else downloaded from the store.
    pub(super) async fn fetch(
        &self,
        account_store: AccountStore<'_>,
        manifest: &str,
        purpose: Purpose,
    ) -> Result<Arc<File>> {
        self.open_or_create(&self.cached_path(account_store.account, manifest), async {
            match self.rebuild(account_store.account, manifest).await {
                Ok(Some(rebuilt)) => return Ok(rebuilt),
                Ok(None) => {}
                Err(error) => tracing::info!("a cached checkpoint was not rebuilt: {error:#}"),
            }
            metrics::counter!("berm_checkpoint_fetches_total").increment(1);
            let target = self.partial_file()?;
            let file = target.reopen()?;
            if purpose == Purpose::Cloning && self.pool.can_reflink {
                fcntl_setfl(&file, OFlags::DIRECT).ok();
            }
            manifest::restore(account_store, manifest, Arc::new(file)).await?;
            Ok(target)
        })
        .await
    }

    /// Applies undo patches to the nearest later checkpoint that is cached whole. `None` if a patch in
    /// between is missing.
    async fn rebuild(&self, account: &AccountId, manifest: &str) -> Result<Option<NamedTempFile>> {
        let mut path = self.cached_path(account, manifest);
        let mut steps = Vec::new();
        while steps.len() < eviction::MAX_FILES
            && let Ok(patch) = File::open(undo_path(&path))
            && let Ok(undo) = Undo::read_from(&patch)
        {
            path = self.cached_path(account, &undo.later);
            steps.push((patch, undo.ranges));
            let whole = open_shared(&path, &mut *self.cache_locks.for_path(&path).lock().await);
            if let Some(whole) = whole {
                let target = self.clone_of(&whole, None)?;
                for (patch, ranges) in steps.iter().rev() {
                    block_in_place(|| patches::clone_ranges(patch, target.as_file(), ranges))?;
                }
                return Ok(Some(target));
            }
        }
        Ok(None)
    }

    pub(super) async fn empty_volume(&self, bytes: u64) -> Result<Arc<File>> {
        self.open_or_create(&self.pool.root.join(format!("cached/empty-{bytes}")), async {
            let target = self.partial_file()?;
            super::format(&target, bytes).await?;
            Ok(target)
        })
        .await
    }

    /// Opens a cached file. If the file is missing, one caller makes it while the others wait.
    async fn open_or_create(
        &self,
        path: &Path,
        make: impl Future<Output = Result<NamedTempFile>>,
    ) -> Result<Arc<File>> {
        let mut sharing = self.cache_locks.for_path(path).lock_owned().await;
        if let Some(file) = open_shared(path, &mut sharing) {
            files::touch(&file);
            return Ok(Arc::new(file));
        }
        let made = make.await?;
        let file = Arc::new(made.reopen()?);
        block_in_place(|| files::publish(made, path))?;
        Ok(file)
    }
}

/// Opens a cached file, and marks it so that its creator no longer changes it in place.
fn open_shared(path: &Path, sharing: &mut Sharing) -> Option<File> {
    *sharing = Sharing::Shared;
    File::open(path).ok()
}
