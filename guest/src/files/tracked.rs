//! The files that Git tracks, and so does not ignore whatever the rules say. Each repository that a
//! walk comes to counts: the working folder's, submodules and worktrees.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock};
use std::time::UNIX_EPOCH;

use berm_protocol::paths;
use gix_hash::Kind;
use gix_index::State;
use gix_index::decode::Options;

/// Room for more files than a diff takes.
const INDEX_LIMIT: usize = 64 << 20;
const POINTER_LIMIT: usize = 8 << 10;

/// Paths are from the working folder.
pub struct Tracked {
    workdir: PathBuf,
    repositories: RwLock<HashMap<PathBuf, Index>>,
}

struct Index {
    state: State,
    /// For each entry, whether the walk has come to it.
    seen: Vec<AtomicBool>,
}

impl Tracked {
    /// For a walk that begins at the folder `start`.
    pub fn new(workdir: &Path, start: &Path) -> Self {
        let tracked = Self { workdir: workdir.into(), repositories: RwLock::default() };
        start.ancestors().skip(1).for_each(|folder| tracked.enter(folder));
        tracked
    }

    /// Call for all that the walk comes to, and for a folder before what is in it.
    pub fn see(&self, path: &Path, is_folder: bool) {
        if is_folder {
            self.enter(path);
        }
        let repositories = self.repositories.read().unwrap_or_else(PoisonError::into_inner);
        for folder in path.ancestors().skip(1) {
            if let Some(Index { state, seen }) = repositories.get(folder)
                && let Ok(inner) = path.strip_prefix(folder)
                && let Ok(position) = state.entry_index_by_path(inner.as_os_str().as_bytes().into())
            {
                seen[position].store(true, Ordering::Relaxed);
            }
        }
    }

    /// The tracked files that the walk has not come to.
    pub fn unseen(self) -> Vec<PathBuf> {
        let mut unseen = Vec::new();
        for (folder, Index { state, seen }) in
            self.repositories.into_inner().unwrap_or_else(PoisonError::into_inner)
        {
            let entries = state.entries().iter().zip(seen).filter(|(_, seen)| !seen.load(Ordering::Relaxed));
            let names =
                entries.map(|(entry, _)| entry.path(&state)).filter(|name| paths::check_form(name).is_ok());
            unseen.extend(names.map(|name| folder.join(OsStr::from_bytes(name))));
        }
        unseen
    }

    fn enter(&self, folder: &Path) {
        if let Some(state) =
            git_folder(&self.workdir.join(folder)).and_then(|git| read_index(&git.join("index")))
        {
            let seen = state.entries().iter().map(|_| AtomicBool::new(false)).collect();
            let mut repositories = self.repositories.write().unwrap_or_else(PoisonError::into_inner);
            repositories.insert(folder.into(), Index { state, seen });
        }
    }
}

/// In a worktree or a submodule, `.git` is a file that names the real folder.
fn git_folder(folder: &Path) -> Option<PathBuf> {
    let git = folder.join(".git");
    if git.metadata().ok()?.is_dir() {
        return Some(git);
    }
    let pointer = read(&git, POINTER_LIMIT)?;
    Some(folder.join(OsStr::from_bytes(pointer.strip_prefix(b"gitdir:")?.trim_ascii())))
}

fn read_index(path: &Path) -> Option<State> {
    let options =
        Options { thread_limit: Some(1), alloc_limit_bytes: Some(2 * INDEX_LIMIT), ..Options::default() };
    let (state, _) =
        State::from_bytes(&read(path, INDEX_LIMIT)?, UNIX_EPOCH.into(), Kind::Sha1, options).ok()?;
    if state.link().is_none() {
        return Some(state);
    }
    // A split index has most of its entries in a second file, which only this call reads.
    let skip_checksum = true;
    gix_index::File::at(path, Kind::Sha1, skip_checksum, options).ok().map(State::from)
}

/// Never waits, even if the file is a FIFO.
fn read(path: &Path, limit: usize) -> Option<Vec<u8>> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(limit as u64).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}
