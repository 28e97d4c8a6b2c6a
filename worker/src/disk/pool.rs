//! The filesystem that volumes are kept on, and cloning a file in it.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use berm_sandbox_os::sys::ioctl;
use linux_raw_sys::general::{FS_XFLAG_EXTSIZE, fsxattr};
use linux_raw_sys::ioctl::{FS_IOC_FSGETXATTR, FS_IOC_FSSETXATTR};
use rustix::fs::{ioctl_ficlone, statvfs};
use rustix::mount::MountFlags;
use tempfile::{NamedTempFile, tempfile_in};
use tokio::process::Command;

use crate::sys::loop_devices::LoopDevice;
use crate::sys::mounts::{self, Mount};
use crate::sys::{files, programs, sparse};

const XFS_FILE: &str = "volumes.xfs";
/// The number of allocation pieces that [`allocate_coarsely`] aims to stay under.
const MAX_PIECES: u64 = 4096;

pub struct Pool {
    pub root: PathBuf,
    /// Whether a clone shares its blocks with the original. If not, it is a sparse copy.
    pub can_reflink: bool,
    folder: PathBuf,
    _mount: Option<Mount>,
}

impl Pool {
    /// Uses the folder's own filesystem if it can clone files. Otherwise a root worker mounts an XFS image
    /// file.
    pub async fn open(folder: &Path) -> Result<Self> {
        let (root, xfs) = (folder.join("volumes"), folder.join(XFS_FILE));
        // Existing volumes stay where they are, because a mount would hide them.
        let in_place = root.join("live").exists() || can_clone(folder)? || !mounts::is_root();
        let mount = if xfs.exists() || !in_place { Some(mount_xfs(&xfs, &root).await?) } else { None };
        files::create_private_folder(&root)?;
        let can_reflink = can_clone(&root)?;
        if !can_reflink {
            tracing::info!("this filesystem cannot clone files, so checkpoints and forks make sparse copies");
        }
        Ok(Self { root, can_reflink, folder: folder.into(), _mount: mount })
    }

    pub fn clone_file(&self, source: &File, target: &File) -> Result<()> {
        if self.can_reflink {
            return Ok(ioctl_ficlone(target, source)?);
        }
        sparse::copy(source, target)
    }

    pub fn free_mib(&self) -> u64 {
        free_mib(&self.folder).min(free_mib(&self.root))
    }

    pub fn used_bytes(&self) -> u64 {
        statvfs(&self.root).map_or(u64::MAX, |space| (space.f_blocks - space.f_bfree) * space.f_frsize)
    }

    /// Fails if the filesystem has shut down, as an XFS image does when the disk under it is full. The image
    /// has then lost writes, so it is deleted, which also frees space for a new image.
    pub fn require_healthy(&self) -> Result<()> {
        let Err(error) = std::fs::metadata(&self.root) else { return Ok(()) };
        let free_mib = free_mib(&self.folder);
        std::fs::remove_file(self.folder.join(XFS_FILE)).ok();
        bail!(
            "the volumes' filesystem has failed, with {free_mib} MiB free on the disk ({error}); \
             its sandboxes restart from their checkpoints"
        )
    }
}

/// Sets the XFS extent size hint of an empty file that will hold `bytes`, so that blocks are allocated in
/// pieces of 1 to 8 MiB. A guest writes its files in no order, and without the hint each would be an extent.
/// XFS also reserves a piece for some minutes after each write to a shared block, so pieces are no larger
/// than necessary. Other filesystems refuse the hint, which does no harm.
pub fn allocate_coarsely(file: &File, bytes: u64) {
    let piece = (bytes / MAX_PIECES).next_power_of_two().clamp(1 << 20, 8 << 20) as u32;
    let mut attributes = fsxattr {
        fsx_xflags: 0,
        fsx_extsize: 0,
        fsx_nextents: 0,
        fsx_projid: 0,
        fsx_cowextsize: 0,
        fsx_pad: [0; 8],
    };
    // SAFETY: both requests take a `struct fsxattr`.
    unsafe {
        if ioctl(file, FS_IOC_FSGETXATTR, &raw mut attributes).is_ok() {
            attributes.fsx_xflags |= FS_XFLAG_EXTSIZE;
            attributes.fsx_extsize = piece;
            ioctl(file, FS_IOC_FSSETXATTR, &raw mut attributes).ok();
        }
    }
}

/// How a worker whose folder is below `folder` would clone volumes.
pub async fn check_cloning(folder: &Path) -> Result<String> {
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    let trial =
        tempfile::tempdir_in(existing).with_context(|| format!("cannot write in {}", existing.display()))?;
    match Pool::open(trial.path()).await? {
        Pool { can_reflink: false, .. } => bail!("checkpoints and forks copy a volume's data, which is slow"),
        Pool { _mount: None, .. } => Ok("the folder's filesystem clones files".into()),
        _ => Ok("volumes are cloned in a loop-mounted XFS file".into()),
    }
}

fn free_mib(folder: &Path) -> u64 {
    statvfs(folder).map_or(0, |space| (space.f_bavail * space.f_frsize) >> 20)
}

fn can_clone(folder: &Path) -> Result<bool> {
    let mut source = tempfile_in(folder)?;
    source.write_all(&[1; 4096])?;
    Ok(ioctl_ficlone(tempfile_in(folder)?, source).is_ok())
}

/// Mounts the XFS image, and first creates it if it is missing. The image is sparse and as large as the
/// filesystem under it, and returns freed blocks to that filesystem.
async fn mount_xfs(xfs: &Path, root: &Path) -> Result<Mount> {
    if !xfs.exists() {
        let folder = xfs.with_file_name("");
        let file = NamedTempFile::new_in(&folder)?;
        let space = statvfs(&folder)?;
        file.as_file().set_len((space.f_blocks * space.f_frsize).clamp(1 << 30, 8 << 40) & !4095)?;
        let mut mkfs = Command::new(programs::find("mkfs.xfs", "xfsprogs")?);
        programs::output(mkfs.args(["-q", "-mreflink=1", "-ssize=4096", "-lsize=64m"]).arg(file.path()))
            .await?;
        files::publish(file, xfs)?;
    }
    Mount::device(&LoopDevice::writable(xfs)?.path, root.into(), "xfs", MountFlags::NOATIME, c"discard")
}
