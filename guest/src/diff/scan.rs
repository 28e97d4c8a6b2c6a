//! Scans the working folder into index entries.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use ignore::WalkState;

use super::contents::{ContentStore, StoredContent};
use super::index::{Entries, Entry};
use super::scope::{Scope, ancestors};
use crate::files::{TrackedFiles, walk};

/// Bounds the agent's memory.
const PATH_LIMIT: usize = 500_000;
/// Timestamps advance by clock ticks, so a file changed this recently could change again with the same time.
const CLOCK_TICK: Duration = Duration::from_millis(20);
/// Large files that are not read within this time get no blob id. The worker waits for five minutes.
const LARGE_FILES_LIMIT: Duration = Duration::from_secs(120);

impl ContentStore {
    /// Returns the current entries of `dir` within `scope`. Only files that differ from `before` are read,
    /// and their contents are added to the store.
    pub fn scan(&self, dir: &Path, scope: Arc<Scope>, before: &Entries) -> Result<Entries> {
        let trusted_before = SystemTime::now().duration_since(UNIX_EPOCH)?.saturating_sub(CLOCK_TICK);
        let trusted_before = (trusted_before.as_secs() as i64, i64::from(trusted_before.subsec_nanos()));
        let deadline = Instant::now() + LARGE_FILES_LIMIT;
        let examine = |name: &Path| {
            let path = dir.join(name);
            let name = name.as_os_str().as_bytes();
            // Background processes may remove files during the walk. Removed files are simply absent.
            let metadata = path.symlink_metadata().ok()?;
            let known = before.get(name);
            let changed = (metadata.ctime(), metadata.ctime_nsec());
            let entry = match known {
                _ if metadata.is_dir() => Entry::FOLDER,
                Some(known) if known.changed == Some(changed) && known.size == metadata.len() => {
                    known.clone()
                }
                _ => {
                    let mode = Entry::mode_of(&metadata)?;
                    let blob = match StoredContent::read(&path, &metadata, deadline) {
                        Ok((id, _)) if known.is_some_and(|known| known.blob == Some(id)) => Some(id),
                        Ok((id, stored)) => {
                            self.insert(name, id, &stored);
                            Some(id)
                        }
                        Err(error) if error.kind() == ErrorKind::NotFound => return None,
                        Err(_) => None,
                    };
                    Entry {
                        mode,
                        size: metadata.len(),
                        modified: (metadata.mtime(), metadata.mtime_nsec()),
                        changed: (changed < trusted_before).then_some(changed),
                        blob,
                    }
                }
            };
            Some((name.to_vec(), entry))
        };

        let entries = Mutex::new(Entries::new());
        let tracked = TrackedFiles::new(dir, Path::new(""));
        let prefix_length = dir.as_os_str().len() + 1;
        let walk_scope = scope.clone();
        let is_skipped = move |path: &Path| {
            path.ends_with(".git") || !walk_scope.includes(&path.as_os_str().as_bytes()[prefix_length..])
        };
        walk(dir, is_skipped)?.run(|| {
            Box::new(|found| {
                let Ok(found) = found else { return WalkState::Continue };
                let Ok(name) = found.path().strip_prefix(dir) else { return WalkState::Continue };
                tracked.visit(name, found.file_type().is_some_and(|kind| kind.is_dir()));
                let entry = if found.depth() > 0 { examine(name) } else { None };
                let mut entries = entries.lock().unwrap_or_else(PoisonError::into_inner);
                entries.extend(entry);
                if entries.len() > PATH_LIMIT { WalkState::Quit } else { WalkState::Continue }
            })
        });
        let mut entries = entries.into_inner().unwrap_or_else(PoisonError::into_inner);
        ensure!(
            entries.len() <= PATH_LIMIT,
            "more than {PATH_LIMIT} paths are not ignored in {}",
            dir.display()
        );

        // The walk skips ignored files, but those that Git tracks count too.
        let is_wanted = |name: &&Path| {
            scope.includes(name.as_os_str().as_bytes()) && has_no_symlink_above(&dir.join(name))
        };
        let unvisited = tracked.unvisited();
        entries.extend(unvisited.iter().map(PathBuf::as_path).filter(is_wanted).filter_map(examine));
        // An ignored folder has an entry for as long as a tracked file may be in it, in or out of scope.
        let needs_entry =
            |name: &[u8]| scope.includes(name) && !name.is_empty() && !entries.contains_key(name);
        let parents = unvisited.iter().flat_map(|name| ancestors(name.as_os_str().as_bytes()).skip(1));
        let parents: BTreeSet<_> = parents.filter(|name| needs_entry(name)).collect();
        entries.extend(parents.into_iter().map(|name| (name.into(), Entry::FOLDER)));
        Ok(entries)
    }
}

pub fn has_no_symlink_above(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
}
