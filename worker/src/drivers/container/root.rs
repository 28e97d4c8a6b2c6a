//! A container's root filesystem: an overlay of the image and the volume, mounted by the host.
//!
//! Both are idmapped mounts, which shift file owners to the container's ids. So the owners stored on a volume
//! do not depend on the host that ran it.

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
use crate::drivers::LaunchConfig;
use crate::sys::loop_devices::LoopDevice;
use crate::sys::mounts::{Mount, PRIVATE_DIR};

pub struct Roots {
    /// The user namespace whose id maps the idmapped mounts apply.
    user_namespace: File,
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
        // `cat` keeps the new namespace alive until `wait` closes its standard input.
        let mut holder = Command::new("cat");
        // SAFETY: the closure makes one system call, which leaves the table of descriptors alone.
        unsafe { holder.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWUSER)?)) };
        let mut holder = holder.stdin(Stdio::piped()).spawn().context("create a user namespace")?;
        let process = Path::new("/proc").join(holder.id().to_string());
        // overlayfs makes its work files as the host's root, who therefore needs an id as well.
        for map in ["uid_map", "gid_map"] {
            fs::write(process.join(map), format!("0 {FIRST_ID} {ID_COUNT}\n{ID_COUNT} 0 1\n"))?;
        }
        let user_namespace = File::open(process.join("ns/user"))?;
        holder.wait()?;
        Ok(Self { user_namespace, images: Mutex::default() })
    }

    pub fn assemble(&self, name: &str, config: &LaunchConfig) -> Result<Root> {
        let folder = tempfile::Builder::new().prefix(name).tempdir_in(PRIVATE_DIR)?;
        fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o711))?;
        let image = self.image(&config.guest_spec.image)?;

        let unmapped = mount_volume(&LoopDevice::writable(config.volume)?).context(VolumeDamaged)?;
        volume::lay_out(unmapped.path())?;
        let volume = self.idmapped(&unmapped, folder.path().join("volume"))?;
        let overlay = Mount::with(folder.path().join("root"), |root| {
            volume::mount_overlay(image.path(), volume.path(), root)
        })?;
        Ok(Root {
            filesystem: Filesystem::open(volume.path(), config.sandbox)?,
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
        let unmapped = Mount::device(
            &LoopDevice::read_only(file)?.path,
            new_mount_point(),
            "erofs",
            MountFlags::RDONLY,
            c"",
        );
        let mount = Arc::new(self.idmapped(&unmapped.context("mount the image")?, new_mount_point())?);
        images.insert(file.into(), Arc::downgrade(&mount));
        Ok(mount)
    }

    fn idmapped(&self, source: &Mount, target: PathBuf) -> Result<Mount> {
        let tree =
            open_tree(CWD, source.path(), OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
        let userns_fd = self.user_namespace.as_raw_fd() as u64;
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

    /// The sandbox's own `/run`. `None` if it is a symbolic link, which the host must not follow.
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

/// Thaws a volume that a dead worker left mounted. A frozen filesystem outlives its last mount, and blocks
/// every process that writes to it.
pub fn thaw_leftover(volume_file: &Path) -> Result<()> {
    if let Some(device) = LoopDevice::find_attached(volume_file)? {
        volume::thaw(&File::open(mount_volume(&device)?.path())?).ok();
    }
    Ok(())
}

fn mount_volume(device: &LoopDevice) -> Result<Mount> {
    Mount::device(&device.path, new_mount_point(), "ext4", MOUNT_FLAGS, MOUNT_OPTIONS)
        .context("mount the volume")
}

fn new_mount_point() -> PathBuf {
    Path::new(PRIVATE_DIR).join(random_text(16))
}
