//! Volumes on the worker's disk: `live/` has those in use, `cached/` clones of checkpoints, and
//! `partial/` files that are still being written.

mod build_scripts;
pub mod cache;
mod cache_locks;
mod checkpoint_cache;
mod compaction;
mod disk_reservation;
mod eviction;
mod extents;
mod memory;
mod patches;
mod pool;
mod volume_snapshot;

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result};
use berm_core::engine::sandboxes::Sandbox;
use berm_storage::Store;
use berm_storage::manifest::AccountStore;
use berm_types::id::SandboxId;
use berm_types::sandboxes::Resources;
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use self::cache_locks::{CacheLock, CacheLocks};
use self::checkpoint_cache::Purpose;
use self::compaction::{Compaction, Compactor};
use self::disk_reservation::Reservations;
pub use self::memory::MemoryFiles;
use self::pool::Pool;
pub use self::pool::check_cloning;
pub use self::volume_snapshot::StoredSnapshot;
use crate::sys::{files, programs};

#[derive(Debug, thiserror::Error)]
#[error("the volume is damaged")]
pub struct VolumeDamaged;

/// All volumes and cached checkpoints of one worker.
pub struct Volumes {
    pool: Pool,
    reserve_mib: u64,
    reservations: Reservations,
    cache_locks: CacheLocks,
    compactor: Compactor,
    /// The earliest time at which to measure the cached checkpoints again.
    next_measurement: Mutex<Instant>,
}

/// A sandbox's volume.
pub struct Volume {
    pub path: PathBuf,
    file: Arc<File>,
    /// The manifest of the last committed checkpoint.
    manifest: Option<String>,
    /// The cached file of that checkpoint. Held open, so that it stays readable if evicted.
    base: Option<Base>,
    compaction: Compaction,
}

struct Base {
    file: Arc<File>,
    /// Set if this volume's sandbox made the file, and so may be able to update it in place.
    lock: Option<CacheLock>,
}

/// The size of the device that offers `disk_mib` to a sandbox: the journal, the reserve and
/// ext4's own reserve come on top, and metadata takes up to one part in 30.
pub fn device_bytes(disk_mib: i32) -> u64 {
    ((disk_mib as u64 + 56) * 30).div_ceil(29) << 20
}

fn find_mkfs() -> Result<PathBuf> {
    programs::find("mkfs.ext4", "e2fsprogs")
}

/// Makes a file into an empty volume of this size.
pub async fn format(volume: &NamedTempFile, bytes: u64) -> Result<()> {
    volume.as_file().set_len(bytes)?;
    let mut mkfs = tokio::process::Command::new(find_mkfs()?);
    mkfs.args(["-q", "-m0", "-b4096", "-I256", "-i8192", "-Jsize=16", "-O^resize_inode"]);
    mkfs.arg("-Elazy_itable_init=1,lazy_journal_init=1,root_owner=0:0").arg(volume.path());
    programs::output(&mut mkfs).await?;
    Ok(())
}

/// The name includes the epoch, so that a volume from an earlier placement is never mistaken for current.
fn volume_name(sandbox: &SandboxId, epoch: i64) -> String {
    format!("{sandbox}-{epoch}")
}

impl Volumes {
    pub async fn open(folder: &Path, reserve_mib: u64) -> Result<Self> {
        find_mkfs()?;
        let pool = Pool::open(folder).await?;
        fs::remove_dir_all(pool.root.join("partial")).ok();
        for name in ["live", "cached", "partial"] {
            files::create_private_folder(&pool.root.join(name))?;
        }
        Ok(Self {
            compactor: Compactor::new(pool.root.join("partial")),
            next_measurement: Mutex::new(Instant::now()),
            pool,
            reserve_mib,
            reservations: Reservations::default(),
            cache_locks: CacheLocks::default(),
        })
    }

    pub fn live_folder(&self) -> PathBuf {
        self.pool.root.join("live")
    }

    fn live_path(&self, sandbox: &SandboxId, epoch: i64) -> PathBuf {
        self.live_folder().join(volume_name(sandbox, epoch))
    }

    fn partial_file(&self) -> Result<NamedTempFile> {
        Ok(NamedTempFile::new_in(self.scratch_folder())?)
    }

    /// Emptied when the worker starts.
    pub fn scratch_folder(&self) -> PathBuf {
        self.pool.root.join("partial")
    }

    pub fn scratch_file(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(self.scratch_folder())?)
    }

    pub fn has(&self, sandbox: &SandboxId, epoch: i64) -> bool {
        self.live_path(sandbox, epoch).exists()
    }

    /// The free space beyond the reserve.
    pub fn spare_mib(&self) -> i64 {
        self.pool.free_mib().saturating_sub(self.reserve_mib).cast_signed()
    }

    pub fn remove(&self, sandbox: &SandboxId, epoch: i64) {
        block_in_place(|| fs::remove_file(self.live_path(sandbox, epoch)).ok());
    }

    /// Every live volume.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        Ok(fs::read_dir(self.live_folder())?.flatten().map(|entry| entry.path()).collect())
    }

    /// Removes each path in `found`, from [`Self::list`], unless `held` has its sandbox and epoch.
    pub fn remove_unless_held<'a>(
        &self,
        found: Vec<PathBuf>,
        held: impl Iterator<Item = (&'a SandboxId, i64)>,
    ) {
        let held: HashSet<_> =
            held.map(|(sandbox, epoch)| OsString::from(volume_name(sandbox, epoch))).collect();
        for stale in found.iter().filter(|path| path.file_name().is_some_and(|name| !held.contains(name))) {
            // The sandbox's own task may be removing it too.
            block_in_place(|| fs::remove_file(stale).ok());
        }
    }

    /// Returns the volume that this epoch has left on disk. Without one, clones the last checkpoint or else
    /// an empty volume. The clone is made in `placeholder`, if given, which a spare guest already has open.
    pub async fn provide(
        &self,
        store: &Store,
        sandbox: &Sandbox,
        placeholder: Option<NamedTempFile>,
    ) -> Result<Volume> {
        let base = match &sandbox.manifest {
            Some(manifest) => {
                let account_store = AccountStore { store, account: &sandbox.account_id };
                let file = self.fetch(account_store, manifest, Purpose::Cloning).await?;
                Some(Base { file, lock: None })
            }
            None => None,
        };
        let path = self.live_path(&sandbox.id, sandbox.epoch);
        if !path.exists() {
            let source = match &base {
                Some(base) => base.file.clone(),
                None => self.empty_volume(device_bytes(sandbox.spec.resources.disk_mib)).await?,
            };
            let clone = self.clone_of(&source, placeholder)?;
            block_in_place(|| files::publish(clone, &path))?;
        }
        Ok(Volume {
            file: Arc::new(File::open(&path)?),
            path,
            manifest: sandbox.manifest.clone(),
            base,
            compaction: Compaction::default(),
        })
    }

    /// An empty volume for a spare guest, which has no sandbox yet.
    pub async fn placeholder_volume(&self, resources: Resources) -> Result<NamedTempFile> {
        let empty = self.empty_volume(device_bytes(resources.disk_mib)).await?;
        self.clone_of(&empty, None)
    }

    fn clone_of(&self, source: &File, target: Option<NamedTempFile>) -> Result<NamedTempFile> {
        let target = target.map_or_else(|| self.partial_file(), Ok)?;
        block_in_place(|| {
            target.as_file().set_len(0)?;
            pool::allocate_coarsely(target.as_file(), source.metadata()?.len());
            self.pool.clone_file(source, target.as_file())
        })
        .context("clone the volume")?;
        Ok(target)
    }
}

impl Volume {
    pub fn manifest(&self) -> Option<&str> {
        self.manifest.as_deref()
    }

    /// Forgets the base unless `current` is its manifest. The next checkpoint then stores the whole volume.
    pub fn discard_base_unless(&mut self, current: Option<&str>) {
        if self.manifest() != current {
            self.manifest = None;
            self.base = None;
        }
    }
}
