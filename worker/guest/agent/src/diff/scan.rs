//! Reading the working folder, and keeping the content of its files.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use ignore::WalkState;
use sha2::{Digest, Sha256};

use super::index::{Entries, Entry};
use super::overwrite;
use super::scope::{Scope, ancestors};
use crate::files::{Tracked, walk};

/// Larger files are compared by size and times alone.
const CONTENT_LIMIT: u64 = 1 << 20;
/// Bounds the agent's memory.
const PATH_LIMIT: usize = 500_000;
/// Timestamps advance by clock ticks, so a file this young could change again unnoticed.
const TICK: Duration = Duration::from_millis(20);

pub type BlobId = [u8; 20];

/// A folder with the content of each file, compressed with zstd. No two paths share one, so that it
/// can be removed without a look at the others.
pub struct Contents(pub PathBuf);

impl Contents {
    fn file(&self, name: &[u8], id: BlobId) -> PathBuf {
        self.0.join(hex::encode(&Sha256::digest([name, &id].concat())[..16]))
    }

    fn keep(&self, name: &[u8], content: &[u8], known: Option<BlobId>) -> Option<BlobId> {
        let id = blob_id(content)?;
        if known != Some(id)
            && zstd::bulk::compress(content, 1)
                .and_then(|bytes| fs::write(self.file(name, id), bytes))
                .is_err()
        {
            self.retire(name, id, None);
        }
        Some(id)
    }

    /// Drops the content `old`. Its successor, which has no blocks yet, moves into those of `old`.
    pub fn retire(&self, name: &[u8], old: BlobId, successor: Option<BlobId>) {
        let old = self.file(name, old);
        let hand_over = |new: PathBuf| overwrite(&old, &fs::read(&new)?).and_then(|()| fs::rename(&old, new));
        if successor.is_none_or(|new| hand_over(self.file(name, new)).is_err()) {
            fs::remove_file(old).ok();
        }
    }

    /// What a full volume had no room for may still be at `path`.
    pub fn read(&self, name: &[u8], id: BlobId, path: &Path) -> Option<Vec<u8>> {
        let stored = fs::read(self.file(name, id)).ok();
        let stored = stored.and_then(|bytes| zstd::bulk::decompress(&bytes, CONTENT_LIMIT as usize).ok());
        stored
            .or_else(|| content(path, &path.symlink_metadata().ok()?))
            .filter(|found| blob_id(found) == Some(id))
    }

    /// What `scope` reaches in `dir` now. Only files that differ from `before` are read.
    pub fn scan(&self, dir: &Path, scope: Arc<Scope>, before: &Entries) -> Result<Entries> {
        let settled = SystemTime::now().duration_since(UNIX_EPOCH)?.saturating_sub(TICK);
        let settled = (settled.as_secs() as i64, i64::from(settled.subsec_nanos()));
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
                _ => Entry {
                    mode: Entry::mode_of(&metadata)?,
                    size: metadata.len(),
                    modified: (metadata.mtime(), metadata.mtime_nsec()),
                    changed: (changed < settled).then_some(changed),
                    blob: content(&path, &metadata)
                        .and_then(|content| self.keep(name, &content, known.and_then(|known| known.blob))),
                },
            };
            Some((name.to_vec(), entry))
        };

        let (entries, tracked) = (Mutex::new(Entries::new()), Tracked::of(dir));
        let (start, walked) = (dir.as_os_str().len() + 1, scope.clone());
        let skips = move |path: &Path| {
            path.ends_with(".git") || !walked.reaches(&path.as_os_str().as_bytes()[start..])
        };
        walk(dir, skips)?.run(|| {
            Box::new(|found| {
                let found = found.ok().filter(|found| found.depth() > 0);
                let name = found.as_ref().and_then(|found| found.path().strip_prefix(dir).ok());
                let entry = name.inspect(|name| tracked.see(name)).and_then(examine);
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
        entries.extend(tracked.unseen().filter(is_wanted).filter_map(examine));
        // An ignored folder has an entry for as long as a tracked file may be in it, in or out of scope.
        let holds_tracked =
            |name: &[u8]| scope.reaches(name) && !name.is_empty() && !entries.contains_key(name);
        let above = tracked.unseen().flat_map(|name| ancestors(name.as_os_str().as_bytes()).skip(1));
        let above: BTreeSet<_> = above.filter(|name| holds_tracked(name)).collect();
        entries.extend(above.into_iter().map(|name| (name.into(), Entry::FOLDER)));
        Ok(entries)
    }
}

pub fn is_reached_directly(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
}

fn content(path: &Path, metadata: &Metadata) -> Option<Vec<u8>> {
    let mut content = Vec::with_capacity(metadata.len().min(CONTENT_LIMIT) as usize);
    if metadata.is_symlink() {
        content = fs::read_link(path).ok()?.into_os_string().into_vec();
    } else if metadata.len() <= CONTENT_LIMIT {
        // The file may have become a FIFO or a link since it was listed.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path);
        file.ok()?.take(CONTENT_LIMIT).read_to_end(&mut content).ok()?;
    } else {
        return None;
    }
    Some(content)
}

pub fn blob_id(content: &[u8]) -> Option<BlobId> {
    let id = gix_object::compute_hash(gix_hash::Kind::Sha1, gix_object::Kind::Blob, content).ok()?;
    id.as_bytes().try_into().ok()
}
