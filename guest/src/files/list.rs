//! Listing and searching. One pass keeps only the files of the page, so memory is bounded.

use std::collections::BTreeMap;
use std::fs::FileType;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Result, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::files::{ListedFile, Listing, RefusalKind};
use berm_protocol::paths::{self, Access};
use fancy_regex::Regex;
use ignore::WalkState;
use rustix::fs::OFlags;

use super::search::{LineSearcher, Matches};
use super::{TrackedFiles, Workdir, glob, walk};
use crate::blocking_channel::BlockingChannel;

/// Files are ordered by size, then by path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    /// Always 0 unless the listing is sorted by size.
    size: u64,
    path: String,
}

/// Of the files seen so far, the first `listing.limit` that come after the cursor.
struct Page<'a> {
    listing: &'a Listing,
    /// The cursor: the key of the previous page's last file.
    after: Option<SortKey>,
    /// How many parts the listed folder's path has.
    depth: usize,
    files: Mutex<BTreeMap<SortKey, ListedFile>>,
}

impl Page<'_> {
    fn precedes(&self, one: &SortKey, other: &SortKey) -> bool {
        if self.listing.reversed { one > other } else { one < other }
    }

    fn would_include(&self, key: &SortKey) -> bool {
        let files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        let last = if self.listing.reversed { files.keys().next() } else { files.keys().next_back() };
        self.after.as_ref().is_none_or(|after| self.precedes(after, key))
            && (files.len() < self.listing.limit || last.is_some_and(|last| self.precedes(key, last)))
    }

    /// In a shallow listing, the subfolder that is listed in place of a file below it.
    fn subfolder_of(&self, path: &str) -> Option<String> {
        if !self.listing.shallow {
            return None;
        }
        let (last_slash, _) = path.match_indices('/').nth(self.depth)?;
        Some(path[..=last_slash].into())
    }

    fn add(&self, key: SortKey, found: ListedFile) {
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

impl Workdir {
    pub(super) fn list(&self, listing: &Listing, channel: &mut BlockingChannel) -> Result<()> {
        let glob = listing.glob.as_deref().map(glob::compile).transpose()?;
        let mut searcher = listing.search.as_ref().map(LineSearcher::new).transpose()?;
        let start = self.path.join(self.resolve(listing.folder.as_ref(), Access::Read)?);
        ensure!(start.exists(), RefusalKind::NotFound.because("No such folder."));
        ensure!(start.is_dir(), RefusalKind::InvalidPath.because("`path` names a file, not a folder."));

        let after = listing
            .after
            .clone()
            .map(|(size, path)| SortKey { size: if listing.by_size { size } else { 0 }, path });
        let folder = start.strip_prefix(&self.path)?;
        let page = Page { listing, after, depth: folder.iter().count(), files: Mutex::default() };
        let first_error = OnceLock::new();

        let is_skipped: fn(&[u8]) -> bool =
            if self.has_reserved_paths { paths::is_reserved } else { |name| name == b".git" };
        let tracked = TrackedFiles::new(&self.path, folder);
        let is_root = self.is_root();
        let is_left_out = move |path: &Path| {
            is_skipped(path.file_name().unwrap_or_default().as_bytes())
                || (is_root && super::is_unserved(path))
        };
        walk(&start, is_left_out)?.run(|| {
            // Each thread of the walk has its own searcher, and borrows the rest.
            let mut searcher = searcher.clone();
            let page = &page;
            let first_error = &first_error;
            let tracked = &tracked;
            let glob = glob.as_ref();
            Box::new(move |entry| {
                // An entry that is removed during the walk is simply absent.
                let Ok(entry) = entry else { return WalkState::Continue };
                let Some((path, kind)) = entry.path().strip_prefix(&self.path).ok().zip(entry.file_type())
                else {
                    return WalkState::Continue;
                };
                tracked.visit(path, kind.is_dir());
                match self.add_if_matching(path, kind, glob, searcher.as_mut(), page) {
                    Err(error) => {
                        first_error.set(error).ok();
                        WalkState::Quit
                    }
                    Ok(()) => WalkState::Continue,
                }
            })
        });
        if let Some(error) = first_error.into_inner() {
            return Err(error);
        }
        // The walk skips ignored files, but those that Git tracks are listed too.
        for path in
            tracked.unvisited().iter().filter(|path| !path.iter().any(|name| is_skipped(name.as_bytes())))
        {
            let absolute = self.path.join(path);
            if absolute.starts_with(&start)
                && let Ok(metadata) = absolute.symlink_metadata()
            {
                self.add_if_matching(path, metadata.file_type(), glob.as_ref(), searcher.as_mut(), &page)?;
            }
        }
        let mut files: Vec<_> =
            page.files.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().collect();
        if listing.reversed {
            files.reverse();
        }
        files.into_iter().try_for_each(|found| channel.send(&Reply::ListedFile(found)))
    }

    fn add_if_matching(
        &self,
        path: &Path,
        kind: FileType,
        glob: Option<&Regex>,
        searcher: Option<&mut LineSearcher>,
        page: &Page,
    ) -> Result<()> {
        let mut key = SortKey { size: 0, path: paths::to_display_string(path.as_os_str().as_bytes()) };
        if !(kind.is_file() || kind.is_symlink())
            || glob.is_some_and(|glob| !glob.is_match(&key.path).unwrap_or(false))
        {
            return Ok(());
        }
        if let Some(path) = page.subfolder_of(&key.path) {
            key.path.clone_from(&path);
            if page.would_include(&key) {
                page.add(key, ListedFile { path, size: 0, match_count: 0, matches: Vec::new() });
            }
            return Ok(());
        }
        if !(page.listing.by_size || page.would_include(&key)) {
            return Ok(());
        }
        let file = match kind.is_symlink() {
            true => self.resolve(path, Access::Read).and_then(|resolved| self.open_file(&resolved)).ok(),
            false => self.root.open_below(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).ok(),
        };
        let Some(file) = file else { return Ok(()) };
        if page.listing.by_size {
            key.size = file.metadata()?.len();
            if !page.would_include(&key) {
                return Ok(());
            }
        }
        let matches = match searcher.map(|searcher| searcher.search(&file)).transpose()? {
            Some(Matches { count: 0, .. }) => return Ok(()),
            found => found.unwrap_or_default(),
        };
        let size = if page.listing.by_size { key.size } else { file.metadata()?.len() };
        page.add(
            key.clone(),
            ListedFile { path: key.path, size, match_count: matches.count, matches: matches.lines },
        );
        Ok(())
    }
}
