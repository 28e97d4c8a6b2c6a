//! The files of the working folder.
//!
//! The agent is root, and the sandbox's user may swap any name for a link at any time. So a path
//! is first followed and judged, and where it led is then opened with no link allowed on the way.

mod export;
mod folder;
mod glob;
mod import;
mod inheritance;
mod list;
mod perl;
mod read;
mod search;
mod tracked;
mod walking;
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
use berm_protocol::files::{Edit, Query, Refusal};
use berm_protocol::paths::{self, Access};
use rustix::fs::OFlags;
use rustix::io::Errno;

use self::folder::Folder;
pub use self::folder::clear_staging;
use self::import::Rules;
pub use self::tracked::Tracked;
pub use self::walking::walk;
use crate::wire::Wire;

/// As in Linux.
const LINK_LIMIT: usize = 40;

pub struct Workdir {
    root: Folder,
    path: PathBuf,

    guarded: bool,
}

/// Creates the working folder, on the first start and after a command has removed it.
pub fn ensure_workdir(sandbox: &Prepare) -> io::Result<()> {
    match fs::create_dir(&sandbox.workdir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => {
            created.and_then(|()| chown(&sandbox.workdir, Some(sandbox.user.id), Some(sandbox.user.id)))
        }
    }
}

impl Workdir {
    pub fn open(sandbox: &Prepare) -> Result<Self> {
        ensure_workdir(sandbox)?;
        let path = fs::canonicalize(&sandbox.workdir)?;
        Ok(Self { root: Folder::open(&path)?, path, guarded: sandbox.guarded })
    }

    pub fn query(&self, query: Query, wire: &mut Wire) -> Result<Reply> {
        let answered = match query {
            Query::List(listing) => self.list(&listing, wire),
            Query::Read { path, part, unless } => self.read(&path, part, &unless, wire),
            Query::Export { path } => self.export(path.as_ref(), wire),
        };
        answered.map(|()| Reply::Done).map_err(explain)
    }

    pub fn edit(&self, edit: Edit, wire: &mut Wire) -> Result<Reply> {
        let count = match edit {
            Edit::Write { path, conditions, sha256, repeated } => {
                self.write(&path, &conditions, repeated.then_some(&sha256), wire)
            }
            Edit::Delete { path, conditions, repeated } => self.delete(&path, &conditions, repeated),
            Edit::Import { replace, touch } => {
                self.import(Rules { replace, touch, guarded: self.guarded }, wire)
            }
            Edit::Seed => self.seed(wire),
        };
        count.map(Reply::Count).map_err(explain)
    }

    /// Where a path leads, relative to the working folder, if the API may go there. Its end need
    /// not exist.
    fn resolve(&self, path: &Path, access: Access) -> Result<PathBuf> {
        let names = |path: &Path| path.iter().map(OsString::from).collect::<VecDeque<_>>();
        let (mut real, mut ahead, mut links) = (self.path.clone(), names(path), 0);
        while let Some(name) = ahead.pop_front() {
            match name.as_bytes() {
                b"." => {}
                b".." => _ = real.pop(),
                _ => match fs::read_link(real.join(&name)) {
                    Ok(target) => {
                        links += 1;
                        ensure!(
                            links <= LINK_LIMIT,
                            Refusal::InvalidPath.because("The path's links lead in a circle.")
                        );
                        ahead = names(&target).into_iter().chain(ahead).collect();
                    }
                    Err(_) => real.push(name),
                },
            }
        }
        let outside =
            |_| Refusal::InvalidPath.because("The path leads out of the working folder, through a link.");
        let real = real.strip_prefix(&self.path).map_err(outside)?;
        if self.guarded {
            paths::check_guards(real.as_os_str().as_bytes(), access)?;
        }
        Ok(real.into())
    }

    /// Opens a resolved path, if it is a regular file. A device is never opened at all.
    fn file(&self, real: &Path) -> Result<File> {
        let handle = self.root.open_below(real, OFlags::PATH)?;
        let kind = handle.metadata()?.file_type();
        ensure!(!kind.is_dir(), Refusal::InvalidPath.because("The path names a folder, not a file."));
        ensure!(kind.is_file(), Refusal::InvalidPath.because("The path names no regular file."));
        Ok(File::open(folder::path_of(&handle))?)
    }
}

fn errno(error: &anyhow::Error) -> Option<Errno> {
    error.chain().find_map(|cause| Errno::from_io_error(cause.downcast_ref()?))
}

/// Turns the errors that a client can cause into refusals.
fn explain(error: anyhow::Error) -> anyhow::Error {
    let refused = match errno(&error) {
        Some(Errno::NOSPC | Errno::DQUOT) => {
            Refusal::StorageFull.because("The sandbox's storage is full. Delete files to make room.")
        }
        Some(Errno::NOENT | Errno::NOTDIR) => Refusal::NotFound.because("No such file."),
        Some(Errno::LOOP) => {
            Refusal::InvalidPath.because("A part of the path became a link during the request.")
        }
        Some(Errno::NAMETOOLONG) => Refusal::InvalidPath.because("The path is too long."),
        _ => return error,
    };
    refused.into()
}
