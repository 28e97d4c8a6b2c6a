//! A mounted volume: its layout, the overlay on it, and freezing it for a checkpoint.
//!
//! The layout is a stored format, at version 1 in each checkpoint's manifest:
//! `upper/` and `work/` belong to overlayfs, and `state/` holds the file of reserved space, the diff base,
//! the Sessions' folders, Docker's data and the marker that a template was applied.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use berm_protocol::agent::{Prepare, VolumeChanges};
use linux_raw_sys::ioctl::{FIFREEZE, FITHAW, FITRIM};
use rustix::fs::{FallocateFlags, fallocate, major, minor, syncfs};
use rustix::mount::{MountFlags, mount};

use crate::sys::ioctl;
use crate::write_tracker::{self, WriteTracker};

/// Space that the agent holds back, so that a full sandbox can still start and commit.
const RESERVE_BYTES: u64 = 16 << 20;

/// Neither reading nor background initialization may write, or no volume would ever be clean.
pub const MOUNT_FLAGS: MountFlags = MountFlags::NOATIME;
pub const MOUNT_OPTIONS: &CStr = c"noinit_itable,errors=remount-ro";

/// Thawing rewrites the superblock: one 4 KiB block.
const SECTORS_WRITTEN_BY_THAW: u64 = 8;
/// The position of "sectors written" in a block device's `stat` file.
const SECTORS_WRITTEN_INDEX: usize = 6;

/// Creates the layout's folders in a mounted volume, and frees the reserved space so that the sandbox can
/// start.
pub fn lay_out(volume: &Path) -> Result<()> {
    release_reserve(&volume.join("state"));
    for name in ["upper", "work", "state"] {
        fs::create_dir_all(volume.join(name)).with_context(|| format!("create {name} on the volume"))?;
    }
    Ok(())
}

/// Joins an image and a volume at `target`. The options are spelled out because kernels differ
/// in their defaults, and they decide what is stored on the volume.
pub fn mount_overlay(image: &Path, volume: &Path, target: &Path) -> Result<()> {
    let options = CString::new(format!(
        "lowerdir={},upperdir={1}/upper,workdir={1}/work,redirect_dir=on,index=off,metacopy=off",
        image.display(),
        volume.display(),
    ))?;
    mount("overlay", target, "overlay", MountFlags::NOATIME, &*options).context("mount the overlay")
}

pub fn release_reserve(state: &Path) {
    fs::remove_file(state.join("reserve")).ok();
}

/// Reserves [`RESERVE_BYTES`] on the volume, or as much as there is room for.
pub fn take_reserve(state: &Path) {
    if let Ok(file) = File::create(state.join("reserve")) {
        fallocate(&file, FallocateFlags::empty(), 0, RESERVE_BYTES).ok();
    }
}

/// The ext4 filesystem of a volume. All methods block.
pub struct Filesystem {
    root: File,
    block_stats: File,
    error_count: File,
    write_tracker: Option<WriteTracker>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The value that the device's write counter has if nothing was written since the last freeze.
    sectors_when_clean: Option<u64>,
    /// The kernel reports a failed write only once, so it is remembered here.
    damaged: bool,
}

impl Filesystem {
    pub fn open(mountpoint: &Path, sandbox: &Prepare) -> Result<Self> {
        let root = File::open(mountpoint)?;
        let number = root.metadata()?.dev();
        let device = fs::canonicalize(format!("/sys/dev/block/{}:{}", major(number), minor(number)))?;
        let name = device.file_name().context("the volume's device has no name")?;
        let write_tracker = if sandbox.is_diffed { WriteTracker::watch(&root).ok() } else { None };
        Ok(Self {
            write_tracker,
            root,
            block_stats: File::open(device.join("stat"))?,
            error_count: File::open(Path::new("/sys/fs/ext4").join(name).join("errors_count"))?,
            state: Mutex::default(),
        })
    }

    /// See [`WriteTracker::take`].
    pub fn take_written_paths(&self) -> Vec<u8> {
        self.write_tracker.as_ref().map_or(write_tracker::EVERYTHING.into(), WriteTracker::take)
    }

    /// Writes out everything cached, and reports whether the volume has changed since the last freeze.
    pub fn flush(&self) -> Result<VolumeChanges> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.damaged |= syncfs(&self.root).is_err() || read_counter(&self.error_count, 0)? > 0;
        Ok(if state.damaged {
            VolumeChanges::Damaged
        } else if state.sectors_when_clean == Some(self.sectors_written()?) {
            VolumeChanges::Nothing
        } else {
            VolumeChanges::Something
        })
    }

    /// Discards free blocks, so that deleted data is not stored. Call [`Self::flush`] first:
    /// blocks count as free only once the journal is committed.
    pub fn trim(&self) {
        let mut everything: [u64; 3] = [0, u64::MAX, 0];
        // SAFETY: FITRIM takes a `struct fstrim_range`, which is three u64.
        // A host filesystem without holes cannot trim, which is no error.
        unsafe { ioctl(&self.root, FITRIM, &raw mut everything) }.ok();
    }

    /// Trims, and freezes.
    pub fn freeze(&self) -> Result<()> {
        self.trim();
        // SAFETY: FIFREEZE ignores its argument.
        unsafe { ioctl(&self.root, FIFREEZE, null_mut::<()>()) }.context("freeze the volume")?;
        let sectors_when_clean = self.sectors_written().ok().map(|sectors| sectors + SECTORS_WRITTEN_BY_THAW);
        self.state.lock().unwrap_or_else(PoisonError::into_inner).sectors_when_clean = sectors_when_clean;
        Ok(())
    }

    /// Fails if the volume was not frozen, or has had a filesystem error.
    pub fn thaw(&self) -> Result<()> {
        thaw(&self.root).context("thaw the volume")?;
        anyhow::ensure!(read_counter(&self.error_count, 0)? == 0, "the volume has filesystem errors");
        Ok(())
    }

    fn sectors_written(&self) -> Result<u64> {
        read_counter(&self.block_stats, SECTORS_WRITTEN_INDEX)
    }
}

/// Thaws the filesystem that `file` is on.
pub fn thaw(file: &File) -> io::Result<()> {
    // SAFETY: FITHAW ignores its argument.
    unsafe { ioctl(file, FITHAW, null_mut::<()>()) }.map(drop)
}

/// Reads the current value of the number at `index` in a sysfs file.
fn read_counter(file: &File, index: usize) -> Result<u64> {
    let mut buffer = [0; 512];
    let length = file.read_at(&mut buffer, 0)?;
    let text = str::from_utf8(&buffer[..length])?;
    Ok(text.split_whitespace().nth(index).context("a device counter is missing")?.parse()?)
}
