//! Finds a checkpoint or an empty volume in the cache, or puts it there.
//!
//! A checkpoint is cached whole, or as a patch that undoes its successor.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use berm_storage::manifest::{self, AccountStore};
use berm_types::id::AccountId;
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::claims::Use;
use super::patches::{self, Undo};
use super::{Volumes, eviction};
use crate::sys::files;

pub fn undo_path(whole: &Path) -> PathBuf {
    whole.with_added_extension("undo")
}

impl Volumes {
    pub(super) fn cached(&self, account: &AccountId, manifest: &str) -> PathBuf {
        self.pool.root.join("cached").join(format!("{account}-{manifest}"))
    }

    pub(super) async fn fetch(&self, account_store: AccountStore<'_>, manifest: &str) -> Result<Arc<File>> {
        self.through_cache(&self.cached(account_store.account, manifest), async {
            match self.rebuild(account_store.account, manifest).await {
                Ok(Some(rebuilt)) => return Ok(rebuilt),
                Ok(None) => {}
                Err(error) => tracing::info!("a cached checkpoint was not rebuilt: {error:#}"),
            }
            metrics::counter!("berm_checkpoint_fetches_total").increment(1);
            let target = self.partial()?;
            manifest::restore(account_store, manifest, Arc::new(target.reopen()?)).await.map(|()| target)
        })
        .await
    }

    /// From the nearest later checkpoint that is whole, if all the patches between are left.
    async fn rebuild(&self, account: &AccountId, manifest: &str) -> Result<Option<NamedTempFile>> {
        let (mut path, mut steps) = (self.cached(account, manifest), Vec::new());
        while steps.len() < eviction::KEPT
            && let Ok(patch) = File::open(undo_path(&path))
            && let Ok(undo) = Undo::of(&patch)
        {
            path = self.cached(account, &undo.later);
            steps.push((patch, undo.ranges));
            let whole = lend(&path, &mut *self.claims.on(&path).lock().await);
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

    pub(super) async fn empty(&self, bytes: u64) -> Result<Arc<File>> {
        self.through_cache(&self.pool.root.join(format!("cached/empty-{bytes}")), async {
            let target = self.partial()?;
            super::format(&target, bytes).await.map(|()| target)
        })
        .await
    }

    /// Of many who want a missing file, one makes it.
    async fn through_cache(
        &self,
        path: &Path,
        make: impl Future<Output = Result<NamedTempFile>>,
    ) -> Result<Arc<File>> {
        let mut usage = self.claims.on(path).lock_owned().await;
        if let Some(file) = lend(path, &mut usage) {
            files::touch(&file);
            return Ok(Arc::new(file));
        }
        let made = make.await?;
        let file = Arc::new(made.reopen()?);
        block_in_place(|| files::publish(made, path))?;
        Ok(file)
    }
}

fn lend(path: &Path, usage: &mut Use) -> Option<File> {
    *usage = Use::Lent;
    File::open(path).ok()
}
