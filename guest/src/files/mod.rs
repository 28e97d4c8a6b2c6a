//! The file API, on the working folder or on an Environment's whole filesystem.
//!
//! The agent is root, and the sandbox's user may swap any name for a symlink at any time. So each path is
//! first resolved and checked, and the resolved path is then opened with no symlink allowed in any component.

mod collect;
mod export;
mod folder;
mod glob;
mod import;
mod import_attributes;
mod list;
mod perl_syntax;
mod read;
mod search;
mod summary;
mod tracked;
mod walk;
mod write;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use berm_protocol::agent::{Prepare, Reply};
use berm_protocol::files::{Edit, Query, RefusalKind};
use berm_protocol::paths::{self, Access};
use rustix::fs::OFlags;
use rustix::io::Errno;

pub use self::collect::Choice;
use self::folder::Folder;
pub use self::folder::clear_staging;
pub use self::import::DEPTH_LIMIT;
use self::import::ImportOptions;
pub use self::tracked::TrackedFiles;
pub use self::walk::walk;
use crate::blocking_channel::BlockingChannel;

/// The most symlinks that are followed in one path, as in Linux.
const LINK_LIMIT: usize = 40;

/// The top-level folders that are not on the volume, or are the agent's own.
const UNSERVED_FOLDERS: [&str; 5] = ["/dev", "/proc", "/run", "/sys", folder::STAGING];

/// The folder that a request's paths start from.
pub struct Workdir {
    root: Folder,
    path: PathBuf,
    /// Whether reserved names and the read-only folder are enforced.
    has_reserved_paths: bool,
}

/// Creates the working folder, on the first start and after a command has removed it.
pub fn ensure_workdir(sandbox: &Prepare) -> io::Result<()> {
    if fs::symlink_metadata(&sandbox.workdir).is_ok() {
        return Ok(());
    }
    fs::create_dir_all(&sandbox.workdir)?;
    chown(&sandbox.workdir, Some(sandbox.user.id), Some(sandbox.user.id))
}

impl Workdir {
    pub fn open(sandbox: &Prepare) -> Result<Self> {
        ensure_workdir(sandbox)?;
        let path = fs::canonicalize(&sandbox.workdir)?;
        Ok(Self { root: Folder::open(&path)?, path, has_reserved_paths: sandbox.has_reserved_paths })
    }

    /// For requests with absolute paths.
    pub fn open_root() -> Result<Self> {
        let path = PathBuf::from("/");
        Ok(Self { root: Folder::open(&path)?, path, has_reserved_paths: false })
    }

    fn is_root(&self) -> bool {
        self.path == Path::new("/")
    }

    pub fn query(&self, query: Query, channel: &mut BlockingChannel) -> Result<Reply> {
        let answered = match query {
            Query::List(listing) => self.list(&listing, channel),
            Query::Read { path, part, if_none_match } => self.read(&path, part, &if_none_match, channel),
            Query::Export { path } => self.export(path.trim_start_matches('/').as_ref(), channel),
        };
        answered.map(|()| Reply::Done).map_err(into_refusal)
    }

    pub fn edit(&self, edit: Edit, channel: &mut BlockingChannel) -> Result<Reply> {
        let count = match edit {
            Edit::Write { path, conditions, sha256, is_retry } => {
                self.write(&path, &conditions, is_retry.then_some(&sha256), channel)
            }
            Edit::Delete { path, conditions, is_retry } => self.delete(&path, &conditions, is_retry),
            Edit::Import { replace, touch, .. } => self.import(
                ImportOptions { replace, touch, has_reserved_paths: self.has_reserved_paths },
                channel,
            ),
            Edit::Seed => self.seed(channel),
        };
        count.map(Reply::Count).map_err(into_refusal)
    }

    /// Follows the symlinks in `path`, and returns the result relative to the working folder. Fails if the
    /// API may not access that path. The last components need not exist.
    fn resolve(&self, path: &Path, access: Access) -> Result<PathBuf> {
        let names = |path: &Path| path.iter().map(OsString::from).collect::<VecDeque<_>>();
        let mut resolved = self.path.clone();
        let mut remaining = names(path);
        let mut links = 0;
        while let Some(name) = remaining.pop_front() {
            match name.as_bytes() {
                b"." => {}
                b".." => {
                    resolved.pop();
                }
                _ => match fs::read_link(resolved.join(&name)) {
                    Ok(target) => {
                        links += 1;
                        ensure!(
                            links <= LINK_LIMIT,
                            RefusalKind::InvalidPath.because("The path's links lead in a circle.")
                        );
                        remaining = names(&target).into_iter().chain(remaining).collect();
                    }
                    Err(_) => resolved.push(name),
                },
            }
        }
        ensure!(
            !(self.is_root() && is_unserved(&resolved)),
            RefusalKind::InvalidPath.because("Only a command reaches /dev, /proc, /run and /sys.")
        );
        let outside =
            |_| RefusalKind::InvalidPath.because("The path leads out of the working folder, through a link.");
        let resolved = resolved.strip_prefix(&self.path).map_err(outside)?;
        if self.has_reserved_paths {
            paths::check_reserved(resolved.as_os_str().as_bytes(), access)?;
        }
        Ok(resolved.into())
    }

    /// Opens a resolved path, if it is a regular file. A device is never opened at all.
    fn open_file(&self, resolved: &Path) -> Result<File> {
        let handle = self.root.open_below(resolved, OFlags::PATH)?;
        let kind = handle.metadata()?.file_type();
        ensure!(!kind.is_dir(), RefusalKind::InvalidPath.because("The path names a folder, not a file."));
        ensure!(kind.is_file(), RefusalKind::InvalidPath.because("The path names no regular file."));
        Ok(File::open(folder::proc_path(&handle))?)
    }
}

fn is_unserved(absolute: &Path) -> bool {
    UNSERVED_FOLDERS.iter().any(|folder| absolute.starts_with(folder))
}

/// The first OS error in the chain of causes.
fn errno(error: &anyhow::Error) -> Option<Errno> {
    error.chain().find_map(|cause| Errno::from_io_error(cause.downcast_ref()?))
}

/// Turns the errors that a client can cause into refusals.
fn into_refusal(error: anyhow::Error) -> anyhow::Error {
    let refused = match errno(&error) {
        Some(Errno::NOSPC | Errno::DQUOT) => {
            RefusalKind::StorageFull.because("The sandbox's storage is full. Delete files to make room.")
        }
        Some(Errno::NOENT | Errno::NOTDIR) => RefusalKind::NotFound.because("No such file."),
        Some(Errno::LOOP) => {
            RefusalKind::InvalidPath.because("A part of the path became a link during the request.")
        }
        Some(Errno::NAMETOOLONG) => RefusalKind::InvalidPath.because("The path is too long."),
        _ => return error,
    };
    refused.into()
}
