//! Which files Git would not ignore: those that no rule picks, and those that it tracks.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use berm_guest::files::Refusal;
use berm_guest::paths;
use gix_index::State;
use gix_index::decode::Options;
use ignore::{WalkBuilder, WalkParallel};

const THREADS: usize = 4;
/// Room for some 150,000 files. With a larger index, only the rules count.
const INDEX_LIMIT: usize = 16 << 20;

/// Walks what no rule picks, less the paths that `skips` picks.
pub fn walk(folder: &Path, skips: impl Fn(&Path) -> bool + Send + Sync + 'static) -> Result<WalkParallel> {
    // Opening a FIFO of that name would never return.
    let has_odd_rules = |folder: &Path| {
        folder.join(".gitignore").metadata().is_ok_and(|rules| !rules.is_file() && !rules.is_dir())
    };
    ensure!(
        !folder.ancestors().any(has_odd_rules),
        Refusal::InvalidPath.because("A .gitignore is not a regular file.")
    );
    let mut walk = WalkBuilder::new(folder);
    walk.standard_filters(false).parents(true).git_ignore(true).git_exclude(true).require_git(false);
    walk.filter_entry(move |entry| {
        let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
        !(skips(entry.path()) || is_folder && has_odd_rules(entry.path()))
    });
    let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(THREADS));
    Ok(walk.threads(threads).build_parallel())
}

/// The files in the index of the working folder's repository, less those that a walk has come to.
pub struct Tracked(Option<(State, Vec<AtomicBool>)>);

impl Tracked {
    pub fn of(workdir: &Path) -> Self {
        let read = || {
            let file =
                File::options().read(true).custom_flags(libc::O_NONBLOCK).open(workdir.join(".git/index"));
            let mut bytes = Vec::new();
            file.ok()?.take(INDEX_LIMIT as u64).read_to_end(&mut bytes).ok()?;
            let options = Options {
                thread_limit: Some(1),
                alloc_limit_bytes: Some(2 * INDEX_LIMIT),
                ..Options::default()
            };
            let (index, _) =
                State::from_bytes(&bytes, UNIX_EPOCH.into(), gix_hash::Kind::Sha1, options).ok()?;
            let seen = index.entries().iter().map(|_| AtomicBool::new(false)).collect();
            Some((index, seen))
        };
        Self(read())
    }

    pub fn see(&self, path: &Path) {
        if let Some((index, seen)) = &self.0
            && let Ok(position) = index.entry_index_by_path(path.as_os_str().as_bytes().into())
        {
            seen[position].store(true, Ordering::Relaxed);
        }
    }

    pub fn unseen(&self) -> impl Iterator<Item = &Path> {
        let paths = self.0.iter().flat_map(|(index, seen)| {
            let unseen = index.entries().iter().zip(seen).filter(|(_, seen)| !seen.load(Ordering::Relaxed));
            unseen.map(|(entry, _)| &**entry.path(index))
        });
        paths.filter(|path| paths::check_form(path).is_ok()).map(|path| Path::new(OsStr::from_bytes(path)))
    }
}
