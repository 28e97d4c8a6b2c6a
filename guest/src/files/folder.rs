//! An open folder. No symlink can redirect an operation on a path below the folder.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// Where uploads are written until they are complete. This folder is in the same mount as the working folder,
/// so that a rename can move them there, and is out of reach of the user, of Git and of diffs.
pub const STAGING: &str = "/.berm-staging";

pub struct Folder(pub File);

#[derive(Clone, Copy, PartialEq)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Owner {
    pub fn of(metadata: &Metadata) -> Self {
        Self { user: metadata.uid(), group: metadata.gid() }
    }
}

/// A path in `/proc` that refers to the open file, even if the file has been renamed.
pub fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// The path of the entry `name`. Use only with calls that do not follow a symlink in the last component.
    pub fn entry_path(&self, name: &OsStr) -> PathBuf {
        proc_path(&self.0).join(name)
    }

    /// Opens `path` inside this folder, and fails if any component is a symlink.
    pub fn open_below(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)?.into())
    }

    pub fn subfolder(&self, path: &Path) -> io::Result<Self> {
        self.open_below(path, OFlags::RDONLY | OFlags::DIRECTORY).map(Self)
    }

    pub fn owner(&self) -> io::Result<Owner> {
        Ok(Owner::of(&self.0.metadata()?))
    }

    /// As [`Self::subfolder`], but creates missing folders, each with the owner of its parent.
    pub fn create_subfolder(&self, path: &Path) -> io::Result<Self> {
        match (self.subfolder(path), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
                let parent = self.create_subfolder(parent)?;
                fs::create_dir(parent.entry_path(name))?;
                let folder = parent.subfolder(name.as_ref())?;
                set_owner_and_mode(&folder.0, parent.owner()?, 0o755)?;
                Ok(folder)
            }
            (found, _) => found,
        }
    }

    /// The names of the entries, in byte order.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let mut names = fs::read_dir(proc_path(&self.0))?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }
}

/// Sets the owner first, because a change of owner clears the set-id bits.
pub fn set_owner_and_mode(file: &File, owner: Owner, mode: u32) -> io::Result<()> {
    fchown(file, Some(owner.user), Some(owner.group))?;
    file.set_permissions(Permissions::from_mode(mode & 0o7777))
}

/// The staging folder, which is removed on drop. A fixed path is enough, because the worker sends one edit at
/// a time.
pub struct Staging(pub Folder);

impl Staging {
    pub fn create() -> io::Result<Self> {
        clear_staging();
        DirBuilder::new().mode(0o700).create(STAGING)?;
        Folder::open(STAGING.as_ref()).map(Self)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        clear_staging();
    }
}

pub fn clear_staging() {
    fs::remove_dir_all(STAGING).ok();
}
