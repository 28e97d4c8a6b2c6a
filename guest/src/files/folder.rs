//! An open folder. Work below it cannot be led elsewhere by a link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

/// Where content waits until it is whole: in the same mount as the working folder, so that a
/// rename moves it there, and out of reach of the user, of Git and of diffs.
const STAGING: &str = "/.berm-staging";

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

pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// For calls that do not follow a link in the last place.
    pub fn at(&self, name: &OsStr) -> PathBuf {
        path_of(&self.0).join(name)
    }

    pub fn open_below(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), how)?.into())
    }

    pub fn below(&self, path: &Path) -> io::Result<Self> {
        self.open_below(path, OFlags::RDONLY | OFlags::DIRECTORY).map(Self)
    }

    pub fn owner(&self) -> io::Result<Owner> {
        Ok(Owner::of(&self.0.metadata()?))
    }

    /// As [`Self::below`], and creates what is missing, for the owner of the folder above.
    pub fn provide(&self, path: &Path) -> io::Result<Self> {
        match (self.below(path), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
                let parent = self.provide(parent)?;
                fs::create_dir(parent.at(name))?;
                let folder = parent.below(name.as_ref())?;
                give(&folder.0, parent.owner()?, 0o755).map(|()| folder)
            }
            (found, _) => found,
        }
    }

    /// In byte order.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let mut names = fs::read_dir(path_of(&self.0))?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }
}

/// The owner first, because a change of owner clears the set-id bits.
pub fn give(file: &File, owner: Owner, mode: u32) -> io::Result<()> {
    fchown(file, Some(owner.user), Some(owner.group))?;
    file.set_permissions(Permissions::from_mode(mode & 0o7777))
}

/// Removed when dropped. The worker sends one edit at a time.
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
