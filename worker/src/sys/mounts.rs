//! Mounts. They are made in a private mount namespace, so none outlives the process.

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// A tmpfs that only this process and its children see, and that every user can enter.
pub const PRIVATE_DIR: &str = "/run/berm";

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Gives a root process its own mount namespace. Call it before any thread starts.
pub fn make_private() -> Result<()> {
    if is_root() {
        // SAFETY: only unsharing the table of descriptors is unsafe, and that is not asked for.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }
            .context("cannot make a mount namespace; as root, berm needs CAP_SYS_ADMIN")?;
        mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
        fs::create_dir_all(PRIVATE_DIR)?;
        mount("tmpfs", PRIVATE_DIR, "tmpfs", MountFlags::empty(), c"mode=711")?;
        open_kvm_to_all().context("cannot give VMMs access to /dev/kvm")?;
    }
    Ok(())
}

/// Each VMM runs as its own user, so a world-writable device node is mounted over `/dev/kvm`. Only this mount
/// namespace sees the change.
fn open_kvm_to_all() -> Result<()> {
    if let Ok(kvm) = rustix::fs::stat("/dev/kvm") {
        let node = Path::new(PRIVATE_DIR).join("kvm");
        rustix::fs::mknodat(CWD, &node, FileType::CharacterDevice, Mode::empty(), kvm.st_rdev)?;
        rustix::fs::chmod(&node, Mode::from(0o666))?;
        rustix::mount::mount_bind(node, "/dev/kvm")?;
    }
    Ok(())
}

/// Unmounts when dropped, and removes the mount point.
pub(crate) struct Mount(PathBuf);

impl Mount {
    /// Creates the folder `target`, and has `attach` mount something on it.
    pub fn with(target: PathBuf, attach: impl FnOnce(&Path) -> Result<()>) -> Result<Self> {
        fs::create_dir_all(&target)?;
        let mount = Self(target);
        attach(&mount.0)?;
        Ok(mount)
    }

    pub fn device(
        device: &Path,
        target: PathBuf,
        kind: &str,
        flags: MountFlags,
        options: &CStr,
    ) -> Result<Self> {
        Self::with(target, |target| {
            mount(device, target, kind, flags, options)
                .with_context(|| format!("mount a filesystem of type {kind}"))
        })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        unmount(&self.0, UnmountFlags::DETACH).ok();
        fs::remove_dir(&self.0).ok();
    }
}
