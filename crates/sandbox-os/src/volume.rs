//! A mounted volume: its layout, the overlay on it, and freezing it for a checkpoint.
//!
//! The layout is a stored format, at version 1 in each checkpoint's manifest:
//! `upper/` and `work/` belong to overlayfs, and `state/` holds the reserve, the diff base,
//! the Sessions' folders and the mark that a template was applied.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use berm_protocol::agent::{Prepare, Written};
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

/// Creates the layout's folders in a mounted volume, and frees the reserve for the start.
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

/// Takes as much of the reserve as there is room for.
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
    touches: Option<WriteTracker>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The device's write counter as it stands if nothing was written since the last freeze.
    clean_at: Option<u64>,
    /// The kernel reports a failed write only once, so it is remembered here.
    damaged: bool,
}

impl Filesystem {
    pub fn open(mountpoint: &Path, sandbox: &Prepare) -> Result<Self> {
        let root = File::open(mountpoint)?;
        let number = root.metadata()?.dev();
        let device = fs::canonicalize(format!("/sys/dev/block/{}:{}", major(number), minor(number)))?;
        let name = device.file_name().context("the volume's device has no name")?;
        Ok(Self {
            touches: sandbox.is_diffed.then(|| WriteTracker::watch(&root).ok()).flatten(),
            root,
            block_stats: File::open(device.join("stat"))?,
            error_count: File::open(Path::new("/sys/fs/ext4").join(name).join("errors_count"))?,
            state: Mutex::default(),
        })
    }

    /// See [`WriteTracker::take`].
    pub fn take_written_paths(&self) -> Vec<u8> {
        self.touches.as_ref().map_or(write_tracker::EVERYTHING.into(), WriteTracker::take)
    }

    /// Writes out everything cached, and tells what that came to since the last freeze.
    pub fn flush(&self) -> Result<Written> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.damaged |= syncfs(&self.root).is_err() || field(&self.error_count, 0)? > 0;
        Ok(if state.damaged {
            Written::Damaged
        } else if state.clean_at == Some(self.sectors_written()?) {
            Written::Nothing
        } else {
            Written::Something
        })
    }

    /// Hands freed blocks back, so that deleted data is not stored. Call [`Self::flush`] first:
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
        let clean_at = self.sectors_written().ok().map(|sectors| sectors + SECTORS_WRITTEN_BY_THAW);
        self.state.lock().unwrap_or_else(PoisonError::into_inner).clean_at = clean_at;
        Ok(())
    }

    /// Fails if the volume was not frozen, or met an error on the way there.
    pub fn thaw(&self) -> Result<()> {
        thaw(&self.root).context("thaw the volume")?;
        anyhow::ensure!(field(&self.error_count, 0)? == 0, "the volume has filesystem errors");
        Ok(())
    }

    fn sectors_written(&self) -> Result<u64> {
        field(&self.block_stats, 6)
    }
}

/// Thaws the filesystem that `file` is on.
pub fn thaw(file: &File) -> io::Result<()> {
    // SAFETY: FITHAW ignores its argument.
    unsafe { ioctl(file, FITHAW, null_mut::<()>()) }.map(drop)
}

/// Reads one number of a sysfs file afresh.
fn field(file: &File, index: usize) -> Result<u64> {
    let mut buffer = [0; 512];
    let length = file.read_at(&mut buffer, 0)?;
    let text = str::from_utf8(&buffer[..length])?;
    Ok(text.split_whitespace().nth(index).context("a device counter is missing")?.parse()?)
}
