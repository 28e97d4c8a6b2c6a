//! The files that Git tracks, which ignore rules do not apply to. Every repository that a walk visits counts:
//! the working folder's own, submodules and worktrees.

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

/// The most bytes read of a Git index. This is enough for more files than a diff can handle.
const INDEX_LIMIT: usize = 64 << 20;
/// The most bytes read of a `.git` file.
const GITFILE_LIMIT: usize = 8 << 10;

/// Finds the tracked files that a walk misses. Paths are relative to the working folder.
pub struct TrackedFiles {
    workdir: PathBuf,
    repositories: RwLock<HashMap<PathBuf, GitIndex>>,
}

struct GitIndex {
    state: State,
    /// For each index entry, whether the walk has visited its path.
    visited: Vec<AtomicBool>,
}

impl TrackedFiles {
    /// For a walk that begins at the folder `start`.
    pub fn new(workdir: &Path, start: &Path) -> Self {
        let tracked = Self { workdir: workdir.into(), repositories: RwLock::default() };
        for folder in start.ancestors().skip(1) {
            tracked.load_repository(folder);
        }
        tracked
    }

    /// Call for every path that the walk visits, and for a folder before its contents.
    pub fn visit(&self, path: &Path, is_folder: bool) {
        if is_folder {
            self.load_repository(path);
        }
        let repositories = self.repositories.read().unwrap_or_else(PoisonError::into_inner);
        for folder in path.ancestors().skip(1) {
            if let Some(GitIndex { state, visited }) = repositories.get(folder)
                && let Ok(inner) = path.strip_prefix(folder)
                && let Ok(position) = state.entry_index_by_path(inner.as_os_str().as_bytes().into())
            {
                visited[position].store(true, Ordering::Relaxed);
            }
        }
    }

    /// The tracked files that the walk has not visited.
    pub fn unvisited(self) -> Vec<PathBuf> {
        let mut unvisited = Vec::new();
        for (folder, GitIndex { state, visited }) in
            self.repositories.into_inner().unwrap_or_else(PoisonError::into_inner)
        {
            let entries =
                state.entries().iter().zip(visited).filter(|(_, visited)| !visited.load(Ordering::Relaxed));
            let names =
                entries.map(|(entry, _)| entry.path(&state)).filter(|name| paths::validate(name).is_ok());
            unvisited.extend(names.map(|name| folder.join(OsStr::from_bytes(name))));
        }
        unvisited
    }

    /// Reads the Git index of `folder`, if the folder is the root of a repository.
    fn load_repository(&self, folder: &Path) {
        if let Some(state) =
            git_folder(&self.workdir.join(folder)).and_then(|git| read_index(&git.join("index")))
        {
            let visited = state.entries().iter().map(|_| AtomicBool::new(false)).collect();
            let mut repositories = self.repositories.write().unwrap_or_else(PoisonError::into_inner);
            repositories.insert(folder.into(), GitIndex { state, visited });
        }
    }
}

/// In a worktree or a submodule, `.git` is a file that names the real folder.
fn git_folder(folder: &Path) -> Option<PathBuf> {
    let git = folder.join(".git");
    if git.metadata().ok()?.is_dir() {
        return Some(git);
    }
    let gitfile = read_nonblocking(&git, GITFILE_LIMIT)?;
    Some(folder.join(OsStr::from_bytes(gitfile.strip_prefix(b"gitdir:")?.trim_ascii())))
}

fn read_index(path: &Path) -> Option<State> {
    let options =
        Options { thread_limit: Some(1), alloc_limit_bytes: Some(2 * INDEX_LIMIT), ..Options::default() };
    let (state, _) =
        State::from_bytes(&read_nonblocking(path, INDEX_LIMIT)?, UNIX_EPOCH.into(), Kind::Sha1, options)
            .ok()?;
    if state.link().is_none() {
        return Some(state);
    }
    // A split index has most of its entries in a second file, which only this call reads.
    let skip_checksum = true;
    gix_index::File::at(path, Kind::Sha1, skip_checksum, options).ok().map(State::from)
}

/// Reads up to `limit` bytes. Never blocks, even if the file is a FIFO.
fn read_nonblocking(path: &Path, limit: usize) -> Option<Vec<u8>> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(limit as u64).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}
