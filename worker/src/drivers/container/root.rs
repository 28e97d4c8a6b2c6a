//! A container's root: the image and the volume, joined by the host.
//!
//! Both are mounted with their owners shifted to the container's ids, so what is stored on a
//! volume does not depend on the host that ran it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result, ensure};
use berm_sandbox_os::volume::{self, Filesystem, MOUNT_FLAGS, MOUNT_OPTIONS};
use berm_types::id::random_text;
use linux_raw_sys::general::{MOUNT_ATTR_IDMAP, mount_attr};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

use super::{FIRST_ID, ID_COUNT};
use crate::disk::VolumeDamaged;
use crate::drivers::Plan;
use crate::sys::loops::Loop;
use crate::sys::mounts::{Mount, PRIVATE_DIR};

pub struct Roots {
    /// A user namespace whose maps are the shift.
    shift: File,
    /// Containers of one image share its mount, and so its page cache.
    images: Mutex<HashMap<PathBuf, Weak<Mount>>>,
}

/// The fields are dropped in order, from the top mount down.
pub struct Root {
    pub filesystem: Filesystem,
    overlay: Mount,
    volume: Mount,
    _image: Arc<Mount>,
    folder: TempDir,
}

impl Roots {
    pub fn new() -> Result<Self> {
        let mut holder = Command::new("cat");
        // SAFETY: the closure makes one system call, which leaves the table of descriptors alone.
        unsafe { holder.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWUSER)?)) };
        let mut holder = holder.stdin(Stdio::piped()).spawn().context("create a user namespace")?;
        let process = Path::new("/proc").join(holder.id().to_string());
        // overlayfs makes its work files as the host's root, who therefore needs an id as well.
        for map in ["uid_map", "gid_map"] {
            fs::write(process.join(map), format!("0 {FIRST_ID} {ID_COUNT}\n{ID_COUNT} 0 1\n"))?;
        }
        let shift = File::open(process.join("ns/user"))?;
        holder.wait()?;
        Ok(Self { shift, images: Mutex::default() })
    }

    pub fn assemble(&self, name: &str, plan: &Plan) -> Result<Root> {
        let folder = tempfile::Builder::new().prefix(name).tempdir_in(PRIVATE_DIR)?;
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o711))?;
        let image = self.image(&plan.shape.image)?;

        let unshifted = mount_volume(&Loop::writable(plan.volume)?).context(VolumeDamaged)?;
        volume::lay_out(unshifted.path())?;
        let volume = self.shifted(&unshifted, folder.path().join("volume"))?;
        let overlay = Mount::with(folder.path().join("root"), |root| {
            volume::mount_overlay(image.path(), volume.path(), root)
        })?;
        Ok(Root {
            filesystem: Filesystem::open(volume.path(), plan.sandbox)?,
            overlay,
            volume,
            _image: image,
            folder,
        })
    }

    fn image(&self, file: &Path) -> Result<Arc<Mount>> {
        let mut images = self.images.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(mount) = images.get(file).and_then(Weak::upgrade) {
            return Ok(mount);
        }
        let unshifted =
            Mount::device(&Loop::read_only(file)?.path, scratch(), "erofs", MountFlags::RDONLY, c"");
        let mount = Arc::new(self.shifted(&unshifted.context("mount the image")?, scratch())?);
        images.insert(file.into(), Arc::downgrade(&mount));
        Ok(mount)
    }

    fn shifted(&self, source: &Mount, target: PathBuf) -> Result<Mount> {
        let tree =
            open_tree(CWD, source.path(), OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
        let userns_fd = self.shift.as_raw_fd() as u64;
        let attributes =
            mount_attr { attr_set: MOUNT_ATTR_IDMAP.into(), attr_clr: 0, propagation: 0, userns_fd };
        // SAFETY: the arguments are those of mount_setattr(2), and all outlive the call.
        let result = unsafe {
            let (path, size) = (c"".as_ptr(), size_of::<mount_attr>());
            libc::syscall(
                libc::SYS_mount_setattr,
                tree.as_raw_fd(),
                path,
                libc::AT_EMPTY_PATH,
                &attributes,
                size,
            )
        };
        let error = std::io::Error::last_os_error();
        ensure!(result == 0, "cannot map ids on a mount, which needs Linux 5.19 or later: {error}");
        Mount::with(target, |target| {
            Ok(move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
        })
    }
}

impl Root {
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self) -> &Path {
        self.overlay.path()
    }

    /// The sandbox's own `/run`, unless that is a link, which the host must not follow.
    pub fn run_folder(&self) -> Option<PathBuf> {
        let run = self.path().join("run");
        if fs::create_dir(&run).is_ok() {
            std::os::unix::fs::lchown(&run, Some(FIRST_ID), Some(FIRST_ID)).ok()?;
        }
        run.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()).then_some(run)
    }

    pub fn state(&self) -> PathBuf {
        self.volume.path().join("state")
    }
}

/// A frozen filesystem outlives its last mount, and holds every process that writes to it.
pub fn thaw_leftover(volume_file: &Path) -> Result<()> {
    if let Some(device) = Loop::left_on(volume_file)? {
        volume::thaw(&File::open(mount_volume(&device)?.path())?).ok();
    }
    Ok(())
}

fn mount_volume(device: &Loop) -> Result<Mount> {
    Mount::device(&device.path, scratch(), "ext4", MOUNT_FLAGS, MOUNT_OPTIONS).context("mount the volume")
}

fn scratch() -> PathBuf {
    Path::new(PRIVATE_DIR).join(random_text(16))
}
