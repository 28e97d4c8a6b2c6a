//! Listing and searching. One pass keeps only the files of the page, so memory is bounded.

use std::collections::BTreeMap;
use std::fs::FileType;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Result, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::files::{Found, Listing, Refusal};
use berm_protocol::paths::{self, Access};
use fancy_regex::Regex;
use ignore::WalkState;
use rustix::fs::OFlags;

use super::search::Finder;
use super::{Tracked, Workdir, glob, walk};
use crate::wire::Wire;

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

impl Workdir {
    pub(super) fn list(&self, listing: &Listing, wire: &mut Wire) -> Result<()> {
        let glob = listing.glob.as_deref().map(glob::compile).transpose()?;
        let mut finder = listing.search.as_ref().map(Finder::new).transpose()?;
        let start = self.path.join(self.resolve(listing.folder.as_ref(), Access::Read)?);
        ensure!(start.exists(), Refusal::NotFound.because("No such folder."));
        ensure!(start.is_dir(), Refusal::InvalidPath.because("`path` names a file, not a folder."));

        let after = listing.after.clone().map(|(size, path)| (if listing.by_size { size } else { 0 }, path));
        let (page, failure) = (Page { listing, after, files: Mutex::default() }, OnceLock::new());

        let skips: fn(&[u8]) -> bool = if self.guarded { paths::is_reserved } else { |name| name == b".git" };
        let tracked = Tracked::new(&self.path, start.strip_prefix(&self.path)?);
        walk(&start, move |path| skips(path.file_name().unwrap_or_default().as_bytes()))?.run(|| {
            let (page, failure, tracked, glob, mut finder) =
                (&page, &failure, &tracked, glob.as_ref(), finder.clone());
            Box::new(move |entry| {
                // What is removed during the walk is simply absent.
                let Ok(entry) = entry else { return WalkState::Continue };
                let Some((path, kind)) = entry.path().strip_prefix(&self.path).ok().zip(entry.file_type())
                else {
                    return WalkState::Continue;
                };
                tracked.see(path, kind.is_dir());
                match self.consider((path, kind), glob, finder.as_mut(), page) {
                    Err(error) => failure.set(error).map_or(WalkState::Quit, |()| WalkState::Quit),
                    Ok(()) => WalkState::Continue,
                }
            })
        });
        failure.into_inner().map_or(Ok(()), Err)?;
        for path in tracked.unseen().iter().filter(|path| !path.iter().any(|name| skips(name.as_bytes()))) {
            let whole = self.path.join(path);
            if whole.starts_with(&start)
                && let Ok(metadata) = whole.symlink_metadata()
            {
                self.consider((path, metadata.file_type()), glob.as_ref(), finder.as_mut(), &page)?;
            }
        }
        let mut files: Vec<_> =
            page.files.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().collect();
        if listing.reversed {
            files.reverse();
        }
        files.into_iter().try_for_each(|found| wire.send(&Reply::Found(found)))
    }

    fn consider(
        &self,
        (path, kind): (&Path, FileType),
        glob: Option<&Regex>,
        finder: Option<&mut Finder>,
        page: &Page,
    ) -> Result<()> {
        let mut key = (0, paths::text_of(path.as_os_str().as_bytes()));
        if !(kind.is_file() || kind.is_symlink())
            || glob.is_some_and(|glob| !glob.is_match(&key.1).unwrap_or(false))
            || !(page.listing.by_size || page.has_room_for(&key))
        {
            return Ok(());
        }
        let file = match kind.is_symlink() {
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
