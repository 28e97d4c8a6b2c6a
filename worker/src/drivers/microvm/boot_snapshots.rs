//! Boot snapshots: a guest's memory and devices after boot, and before it has seen a volume.
//! They hold nothing of any sandbox, so all workers of a host share them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::disk::cache::Cache;
use crate::drivers::GuestSpec;
use crate::sys::{files, short_hash};

/// Beyond this many snapshots, the least recently used are removed.
const MAX_SNAPSHOTS: usize = 16;

#[derive(Clone)]
pub struct BootSnapshots {
    folder: PathBuf,
    /// Identifies everything that a snapshot depends on, besides its spec.
    platform: String,
}

impl BootSnapshots {
    pub fn new(cache: &Cache, platform: &str) -> Result<Self> {
        Ok(Self { folder: cache.folder("boot")?, platform: platform.into() })
    }

    fn path(&self, guest_spec: &GuestSpec) -> PathBuf {
        let GuestSpec { image, resources } = guest_spec;
        // Changing this text renames every cached snapshot.
        let key = format!("{} Shape {{ image: {image:?}, resources: {resources:?} }}", self.platform);
        self.folder.join(short_hash(key))
    }

    /// The snapshot's folder. If there is none, `take` is given an empty one to fill.
    pub async fn provide(
        &self,
        guest_spec: &GuestSpec,
        take: impl AsyncFnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.path(guest_spec);
        if !path.exists() {
            let _lock = files::lock(&path).await?;
            if !path.exists() {
                let partial = path.with_extension("partial");
                fs::remove_dir_all(&partial).ok();
                fs::create_dir(&partial)?;
                take(&partial).await?;
                tokio::task::block_in_place(|| self.publish(&partial, &path))?;
            }
        }
        files::touch(&File::open(&path)?);
        Ok(path)
    }

    pub fn discard(&self, guest_spec: &GuestSpec) {
        fs::remove_dir_all(self.path(guest_spec)).ok();
    }

    fn publish(&self, partial: &Path, path: &Path) -> Result<()> {
        for file in fs::read_dir(partial)? {
            File::open(file?.path())?.sync_all()?;
        }
        fs::rename(partial, path)?;
        for old in
            files::newest_first(&self.folder)?.iter().filter(|entry| entry.is_dir()).skip(MAX_SNAPSHOTS)
        {
            fs::remove_dir_all(old).ok();
            fs::remove_file(old.with_extension("lock")).ok();
        }
        Ok(())
    }
}
