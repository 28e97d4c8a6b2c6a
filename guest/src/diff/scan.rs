//! Reading the working folder.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use ignore::WalkState;

use super::contents::{Contents, Kept};
use super::index::{Entries, Entry};
use super::scope::{Scope, ancestors};
use crate::files::{Tracked, walk};

/// Bounds the agent's memory.
const PATH_LIMIT: usize = 500_000;
/// Timestamps advance by clock ticks, so a file this young could change again unnoticed.
const TICK: Duration = Duration::from_millis(20);
/// Large files that are not read within this time get no blob id. The worker waits for five minutes.
const LARGE_FILES_LIMIT: Duration = Duration::from_secs(120);

impl Contents {
    /// What `scope` reaches in `dir` now. Only files that differ from `before` are read.
    pub fn scan(&self, dir: &Path, scope: Arc<Scope>, before: &Entries) -> Result<Entries> {
        let settled = SystemTime::now().duration_since(UNIX_EPOCH)?.saturating_sub(TICK);
        let settled = (settled.as_secs() as i64, i64::from(settled.subsec_nanos()));
        let deadline = Instant::now() + LARGE_FILES_LIMIT;
        let examine = |name: &Path| {
            let (path, name) = (dir.join(name), name.as_os_str().as_bytes());
            // Background processes may remove files during the walk; those are simply absent.
            let (metadata, known) = (path.symlink_metadata().ok()?, before.get(name));
            let changed = (metadata.ctime(), metadata.ctime_nsec());
            let entry = match known {
                _ if metadata.is_dir() => Entry::FOLDER,
                Some(known) if known.changed == Some(changed) && known.size == metadata.len() => {
                    known.clone()
                }
                _ => {
                    let mode = Entry::mode_of(&metadata)?;
                    let blob = match Kept::read(&path, &metadata, deadline) {
                        Ok((id, _)) if known.is_some_and(|known| known.blob == Some(id)) => Some(id),
                        Ok((id, kept)) => {
                            self.keep(name, id, &kept);
                            Some(id)
                        }
                        Err(error) if error.kind() == ErrorKind::NotFound => return None,
                        Err(_) => None,
                    };
                    Entry {
                        mode,
                        size: metadata.len(),
                        modified: (metadata.mtime(), metadata.mtime_nsec()),
                        changed: (changed < settled).then_some(changed),
                        blob,
                    }
                }
            };
            Some((name.to_vec(), entry))
        };

        let (entries, tracked) = (Mutex::new(Entries::new()), Tracked::new(dir, Path::new("")));
        let (start, walked) = (dir.as_os_str().len() + 1, scope.clone());
        let skips = move |path: &Path| {
            path.ends_with(".git") || !walked.reaches(&path.as_os_str().as_bytes()[start..])
        };
        walk(dir, skips)?.run(|| {
            Box::new(|found| {
                let Ok(found) = found else { return WalkState::Continue };
                let Ok(name) = found.path().strip_prefix(dir) else { return WalkState::Continue };
                tracked.see(name, found.file_type().is_some_and(|kind| kind.is_dir()));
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

        let is_wanted =
            |name: &&Path| scope.reaches(name.as_os_str().as_bytes()) && is_reached_directly(&dir.join(name));
        let unseen = tracked.unseen();
        entries.extend(unseen.iter().map(PathBuf::as_path).filter(is_wanted).filter_map(examine));
        // An ignored folder has an entry for as long as a tracked file may be in it, in or out of scope.
        let holds_tracked =
            |name: &[u8]| scope.reaches(name) && !name.is_empty() && !entries.contains_key(name);
        let above = unseen.iter().flat_map(|name| ancestors(name.as_os_str().as_bytes()).skip(1));
        let above: BTreeSet<_> = above.filter(|name| holds_tracked(name)).collect();
        entries.extend(above.into_iter().map(|name| (name.into(), Entry::FOLDER)));
        Ok(entries)
    }
}

pub fn is_reached_directly(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
}
