//! Volumes on the worker's disk: `live/` has those in use, `cached/` clones of checkpoints, and
//! `partial/` files that are not whole yet.

pub mod cache;
mod cached;
mod claims;
mod compaction;
mod disk_reservation;
mod eviction;
mod extents;
mod memory_images;
mod patches;
mod pool;
mod recipes;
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

use self::claims::{Claim, Claims};
use self::compaction::{Compaction, Compactor};
use self::disk_reservation::{Promise, Promises};
pub use self::memory_images::MemoryImage;
use self::pool::Pool;
pub use self::pool::check_cloning;
pub use self::volume_snapshot::StoredSnapshot;
use crate::sys::{files, programs};

#[derive(Debug, thiserror::Error)]
#[error("the volume is damaged")]
pub struct VolumeDamaged;

pub struct Volumes {
    pool: Pool,
    reserve_mib: u64,
    memory_images: PathBuf,
    promises: Promises,

    claims: Claims,
    compactor: Compactor,
    /// When the cached checkpoints are next to be measured.
    recount_at: Mutex<Instant>,
}

/// A sandbox's volume.
pub struct Volume {
    pub path: PathBuf,
    file: Arc<File>,
    /// That of the last committed checkpoint.
    manifest: Option<String>,
    /// The clone behind that manifest. Held open, so that eviction cannot take it.
    base: Option<Base>,
    compaction: Compaction,
}

struct Base {
    file: Arc<File>,
    /// Set if this volume's sandbox made the file.
    claim: Option<Claim>,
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
    programs::output(&mut mkfs).await.map(drop)
}

/// A volume belongs to one epoch, so none from an earlier placement is ever taken for current.
fn name(sandbox: &SandboxId, epoch: i64) -> String {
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
        let memory_images = folder.join("memory");
        files::create_private_folder(&memory_images)?;
        Ok(Self {
            compactor: Compactor::new(pool.root.join("partial")),
            recount_at: Mutex::new(Instant::now()),
            pool,
            reserve_mib,
            memory_images,
            promises: Promises::default(),
            claims: Claims::default(),
        })
    }

    pub fn live_folder(&self) -> PathBuf {
        self.pool.root.join("live")
    }

    fn live(&self, sandbox: &SandboxId, epoch: i64) -> PathBuf {
        self.live_folder().join(name(sandbox, epoch))
    }

    fn partial(&self) -> Result<NamedTempFile> {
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
        self.live(sandbox, epoch).exists()
    }

    pub fn memory_image(&self, sandbox: &SandboxId, epoch: i64) -> MemoryImage {
        MemoryImage {
            folder: self.memory_images.join(name(sandbox, epoch)),
            volume: self.live(sandbox, epoch),
        }
    }

    /// Twice the guest's memory, because cloud-hypervisor writes all of it to a file that is then copied.
    pub async fn room_for_memory_image(&self, resources: Resources) -> Result<Promise<'_>> {
        self.promises.make(2 * i64::from(resources.memory_mib), || self.spare_mib()).await
    }

    /// The free space beyond the reserve.
    pub fn spare_mib(&self) -> i64 {
        self.pool.free_mib().saturating_sub(self.reserve_mib).cast_signed()
    }

    /// Whether any volume is left, other than those of hibernating sandboxes.
    pub fn any_in_use(&self) -> Result<bool> {
        Ok(fs::read_dir(self.live_folder())?
            .flatten()
            .any(|volume| !self.memory_images.join(volume.file_name()).exists()))
    }

    pub fn remove(&self, sandbox: &SandboxId, epoch: i64) {
        self.memory_image(sandbox, epoch).remove();
        block_in_place(|| fs::remove_file(self.live(sandbox, epoch)).ok());
    }

    /// Every live volume and memory image.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        let entries = fs::read_dir(&self.memory_images)?.chain(fs::read_dir(self.live_folder())?);
        Ok(entries.flatten().map(|entry| entry.path()).collect())
    }

    /// `found` is from [`Self::list`], and `held` has each sandbox with its epoch.
    pub fn remove_unless_held<'a>(
        &self,
        found: Vec<PathBuf>,
        held: impl Iterator<Item = (&'a SandboxId, i64)>,
    ) {
        let held: HashSet<_> = held.map(|(sandbox, epoch)| OsString::from(name(sandbox, epoch))).collect();
        for stale in found.iter().filter(|path| path.file_name().is_some_and(|name| !held.contains(name))) {
            // The sandbox's own task may be removing it too.
            block_in_place(|| fs::remove_file(stale).or_else(|_| fs::remove_dir_all(stale)).ok());
        }
    }

    /// The volume that this epoch has left on disk, else one made from the last checkpoint, else
    /// an empty one. Those two take over a `stand_in`.
    pub async fn provide(
        &self,
        store: &Store,
        sandbox: &Sandbox,
        stand_in: Option<NamedTempFile>,
    ) -> Result<Volume> {
        let base = match &sandbox.manifest {
            Some(manifest) => {
                let file = self.fetch(AccountStore { store, account: &sandbox.account_id }, manifest).await?;
                Some(Base { file, claim: None })
            }
            None => None,
        };
        let path = self.live(&sandbox.id, sandbox.epoch);
        if !path.exists() {
            let source = match &base {
                Some(base) => base.file.clone(),
                None => self.empty(device_bytes(sandbox.spec.resources.disk_mib)).await?,
            };
            let clone = self.clone_of(&source, stand_in)?;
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

    /// An empty volume that belongs to no sandbox.
    pub async fn stand_in(&self, resources: Resources) -> Result<NamedTempFile> {
        self.clone_of(&*self.empty(device_bytes(resources.disk_mib)).await?, None)
    }

    fn clone_of(&self, source: &File, target: Option<NamedTempFile>) -> Result<NamedTempFile> {
        let target = target.map_or_else(|| self.partial(), Ok)?;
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

    /// Unless `current` is the manifest that it is compared with, the next checkpoint stores it whole.
    pub fn rebase(&mut self, current: Option<&str>) {
        if self.manifest() != current {
            (self.manifest, self.base) = (None, None);
        }
    }
}
