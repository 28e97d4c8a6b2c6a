//! Listing and searching. One pass keeps only the files of the page, so memory is bounded.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Result, ensure};
use berm_guest::files::{Found, Listing, Refusal};
use berm_guest::paths::{self, Access};
use berm_guest::protocol::Reply;
use globset::{GlobBuilder, GlobMatcher};
use ignore::{DirEntry, WalkBuilder, WalkState};
use rustix::fs::OFlags;

use super::Workdir;
use super::search::Finder;
use crate::wire::Wire;

const THREADS: usize = 4;

/// Walks what Git would not ignore, less the names that `skips` picks.
pub fn walk(folder: &Path, skips: fn(&[u8]) -> bool) -> Result<WalkBuilder> {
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
        !(skips(entry.file_name().as_bytes()) || is_folder && has_odd_rules(entry.path()))
    });
    Ok(walk)
}

/// The size, or 0 if that does not count, and the path.
type Key = (u64, String);

/// The best files so far.
struct Page<'a> {
    listing: &'a Listing,
    after: Option<Key>,
    files: Mutex<BTreeMap<Key, Found>>,
}

impl Page<'_> {
    fn precedes(&self, one: &Key, other: &Key) -> bool {
        if self.listing.reversed { one > other } else { one < other }
    }

    fn has_room_for(&self, key: &Key) -> bool {
        let files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        let worst = if self.listing.reversed { files.keys().next() } else { files.keys().next_back() };
        self.after.as_ref().is_none_or(|after| self.precedes(after, key))
            && (files.len() < self.listing.limit || worst.is_some_and(|worst| self.precedes(key, worst)))
    }

    fn add(&self, key: Key, found: Found) {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.insert(key, found);
        if files.len() > self.listing.limit {
            if self.listing.reversed {
                files.pop_first()
            } else {
                files.pop_last()
            };
        }
    }
}

fn compile(glob: &str) -> Result<GlobMatcher> {
    let glob = GlobBuilder::new(glob.trim_start_matches("./"))
        .literal_separator(true)
        .empty_alternates(true)
        .build();
    Ok(glob
        .map_err(|error| Refusal::InvalidPattern.because(format!("`glob` is not valid: {}.", error.kind())))?
        .compile_matcher())
}

impl Workdir {
    pub(super) fn list(&self, listing: &Listing, wire: &mut Wire) -> Result<()> {
        let glob = listing.glob.as_deref().map(compile).transpose()?;
        let finder = listing.search.as_ref().map(Finder::new).transpose()?;
        let start = self.path.join(self.resolve(listing.folder.as_ref(), Access::Read)?);
        ensure!(start.exists(), Refusal::NotFound.because("No such folder."));
        ensure!(start.is_dir(), Refusal::InvalidPath.because("`path` names a file, not a folder."));

        let after = listing.after.clone().map(|(size, path)| (if listing.by_size { size } else { 0 }, path));
        let (page, failure) = (Page { listing, after, files: Mutex::default() }, OnceLock::new());
        let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(THREADS));
        walk(&start, if self.guarded { paths::is_reserved } else { |_| false })?
            .threads(threads)
            .build_parallel()
            .run(|| {
                let (page, failure, glob, mut finder) = (&page, &failure, glob.as_ref(), finder.clone());
                // What is removed during the walk is simply absent.
                Box::new(move |entry| {
                    match entry.map(|entry| self.consider(&entry, glob, finder.as_mut(), page)) {
                        Ok(Err(error)) => failure.set(error).map_or(WalkState::Quit, |()| WalkState::Quit),
                        _ => WalkState::Continue,
                    }
                })
            });
        failure.into_inner().map_or(Ok(()), Err)?;

        let mut files: Vec<_> =
            page.files.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().collect();
        if listing.reversed {
            files.reverse();
        }
        files.into_iter().try_for_each(|found| wire.send(&Reply::Found(found)))
    }

    fn consider(
        &self,
        entry: &DirEntry,
        glob: Option<&GlobMatcher>,
        finder: Option<&mut Finder>,
        page: &Page,
    ) -> Result<()> {
        let path = entry.path().strip_prefix(&self.path)?;
        let mut key = (0, path.to_string_lossy().into_owned());
        let kind = entry.file_type().filter(|kind| kind.is_file() || kind.is_symlink());
        if kind.is_none()
            || glob.is_some_and(|glob| !glob.is_match(path))
            || !(page.listing.by_size || page.has_room_for(&key))
        {
            return Ok(());
        }
        let file = match entry.path_is_symlink() {
            true => self.resolve(path, Access::Read).and_then(|real| self.file(&real)).ok(),
            false => self.root.open_below(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).ok(),
        };
        let Some(file) = file else { return Ok(()) };
        if page.listing.by_size {
            key.0 = file.metadata()?.len();
            if !page.has_room_for(&key) {
                return Ok(());
            }
        }
        let (match_count, matches) = match finder.map(|finder| finder.search(&file)).transpose()? {
            Some((0, _)) => return Ok(()),
            found => found.unwrap_or_default(),
        };
        let size = if page.listing.by_size { key.0 } else { file.metadata()?.len() };
        page.add(key.clone(), Found { path: key.1, size, match_count, matches });
        Ok(())
    }
}
