//! Which files changed in a folder, less those that Git would ignore.
//!
//! The base is an index of each file's Git blob id, and a folder of those blobs. It is kept on the
//! volume, so that a restart or a fork need not read every file again. It is only a cache: a Run
//! always starts by bringing it up to date, so a missing or newer index costs nothing but time.

mod patch;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use berm_guest::masking::Masker;
use berm_guest::paths;
use berm_guest::protocol::Change;
use serde::{Deserialize, Serialize};

use self::patch::Side;
use crate::files::{Tracked, walk};

const INDEX_FILE: &str = "diff-base.v1";
/// Each blob is compressed with zstd, and named by its id.
const OBJECTS: &str = "diff-objects.v1";
/// Larger files are compared by size and times alone.
const CONTENT_LIMIT: u64 = 1 << 20;
/// Bounds the agent's memory.
const FILE_LIMIT: usize = 500_000;
/// Timestamps advance by clock ticks, so a file this young could change again unnoticed.
const TICK: Duration = Duration::from_millis(20);

type Index = BTreeMap<Vec<u8>, Entry>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    /// As in a Git tree: a file, an executable or a link.
    mode: u32,
    size: u64,
    modified: (i64, i64),
    /// The inode's change time, or `None` if the file was too young to trust it.
    changed: Option<(i64, i64)>,
    blob: Option<[u8; 20]>,
}

impl Entry {
    fn same_content(&self, other: &Self) -> bool {
        (self.mode, self.size, self.blob) == (other.mode, other.size, other.blob)
            && (self.blob.is_some() || self.modified == other.modified)
    }
}

pub struct Base {
    file: PathBuf,
    objects: PathBuf,
    index: Mutex<Option<Index>>,
}

impl Base {
    pub fn new(state: &Path) -> Self {
        Self { file: state.join(INDEX_FILE), objects: state.join(OBJECTS), index: Mutex::new(None) }
    }

    /// Makes `dir` as it is now the base, and returns how it differs from the last, by path. The
    /// patch leaves out large files, and those whose old content a full volume had no room for.
    pub fn advance(
        &self,
        dir: &Path,
        patch: Option<&mut dyn Write>,
        masker: &mut Masker,
    ) -> Result<Vec<(String, Change)>> {
        let mut index = self.index.lock().unwrap_or_else(PoisonError::into_inner);
        let before = index.get_or_insert_with(|| {
            fs::read(&self.file).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default()
        });
        fs::create_dir(&self.objects).ok();
        let after = self.scan(dir, before)?;
        let changes = compare(dir, before, &after);
        if let Some(mut patch) = patch {
            for (name, _) in &changes {
                let shown = (&*masker.mask(name, false), &mut *masker);
                self.describe(
                    &mut patch,
                    &dir.join(OsStr::from_bytes(name)),
                    shown,
                    [before.get(name), after.get(name)],
                )?;
            }
        }
        if *before != after {
            // A full volume must not fail the diff.
            fs::write(&self.file, postcard::to_stdvec(&after)?).ok();
            let kept: HashSet<_> = after.values().filter_map(|entry| entry.blob).collect();
            for id in before.values().filter_map(|entry| entry.blob).filter(|id| !kept.contains(id)) {
                fs::remove_file(self.object(id)).ok();
            }
            *before = after;
        }
        Ok(changes
            .into_iter()
            .map(|(name, change)| (paths::text_of(&masker.mask(&name, false)), change))
            .collect())
    }

    fn object(&self, id: [u8; 20]) -> PathBuf {
        self.objects.join(hex::encode(id))
    }

    fn describe(
        &self,
        patch: &mut impl Write,
        path: &Path,
        (name, masker): (&[u8], &mut Masker),
        entries: [Option<&Entry>; 2],
    ) -> Result<()> {
        let mut load = |entry: &Entry| {
            let id = entry.blob?;
            let stored = fs::read(self.object(id))
                .ok()
                .and_then(|bytes| zstd::bulk::decompress(&bytes, CONTENT_LIMIT as usize).ok());
            let content = stored.or_else(|| content(path, &path.symlink_metadata().ok()?))?;
            let masked = (blob_id(&content)? == id).then(|| masker.mask(&content, false))?;
            Some((entry.mode, if masked == content { id } else { blob_id(&masked)? }, masked))
        };
        let sides = entries.map(|entry| entry.map(&mut load));
        if !sides.iter().any(|side| matches!(side, Some(None))) && sides[0] != sides[1] {
            let [old, new] = sides.each_ref().map(|side| side.iter().flatten().next());
            let [old, new] =
                [old, new].map(|side| side.map(|(mode, id, content)| Side { mode: *mode, id: *id, content }));
            patch::write(patch, name, old, new)?;
        }
        Ok(())
    }

    fn keep(&self, content: &[u8]) -> Option<[u8; 20]> {
        let id = blob_id(content)?;
        if let Ok(mut object) = File::create_new(self.object(id))
            && zstd::bulk::compress(content, 1).and_then(|bytes| object.write_all(&bytes)).is_err()
        {
            fs::remove_file(self.object(id)).ok();
        }
        Some(id)
    }

    fn scan(&self, dir: &Path, before: &Index) -> Result<Index> {
        let settled = SystemTime::now().duration_since(UNIX_EPOCH)?.saturating_sub(TICK);
        let settled = (settled.as_secs() as i64, i64::from(settled.subsec_nanos()));
        let mut index = Index::new();
        let tracked = Tracked::of(dir);
        let walked = walk(dir, |name| name == b".git")?.build().flatten().map(|found| found.into_path());
        let walked = walked.inspect(|path| path.strip_prefix(dir).iter().for_each(|path| tracked.see(path)));
        let ignored = tracked.unseen().map(|path| dir.join(path)).filter(|path| is_reached_directly(path));
        for path in walked.chain(ignored) {
            // Background processes may remove files during the walk; those are simply absent.
            let Ok(metadata) = path.symlink_metadata() else { continue };
            let Some(mode) = git_mode(&metadata) else { continue };
            let name = path.strip_prefix(dir)?.as_os_str().as_bytes();
            let changed = (metadata.ctime(), metadata.ctime_nsec());
            let entry = match before.get(name) {
                Some(known) if known.changed == Some(changed) && known.size == metadata.len() => {
                    known.clone()
                }
                _ => Entry {
                    mode,
                    size: metadata.len(),
                    modified: (metadata.mtime(), metadata.mtime_nsec()),
                    changed: (changed < settled).then_some(changed),
                    blob: content(&path, &metadata).and_then(|content| self.keep(&content)),
                },
            };
            index.insert(name.to_vec(), entry);
            ensure!(
                index.len() <= FILE_LIMIT,
                "more than {FILE_LIMIT} files are not ignored in {}",
                dir.display()
            );
        }
        Ok(index)
    }
}

fn is_reached_directly(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent))
}

fn git_mode(metadata: &Metadata) -> Option<u32> {
    if metadata.is_symlink() {
        Some(0o120_000)
    } else {
        metadata.is_file().then(|| if metadata.mode() & 0o100 == 0 { 0o100_644 } else { 0o100_755 })
    }
}

fn content(path: &Path, metadata: &Metadata) -> Option<Vec<u8>> {
    let mut content = Vec::new();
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

fn blob_id(content: &[u8]) -> Option<[u8; 20]> {
    let id = gix_object::compute_hash(gix_hash::Kind::Sha1, gix_object::Kind::Blob, content).ok()?;
    id.as_bytes().try_into().ok()
}

fn compare(dir: &Path, before: &Index, after: &Index) -> Vec<(Vec<u8>, Change)> {
    let present = after.iter().filter_map(|(name, entry)| match before.get(name) {
        None => Some((name, Change::Added)),
        Some(known) => (!known.same_content(entry)).then_some((name, Change::Modified)),
    });
    // A file that a new ignore rule hides has not been deleted.
    let hidden = |name: &[u8]| {
        let path = dir.join(OsStr::from_bytes(name));
        is_reached_directly(&path)
            && path.symlink_metadata().is_ok_and(|metadata| git_mode(&metadata).is_some())
    };
    let deleted = before.keys().filter(|name| !after.contains_key(*name) && !hidden(name));
    let mut changes: Vec<_> = present.chain(deleted.map(|name| (name, Change::Deleted))).collect();
    changes.sort_by_key(|(name, _)| *name);
    changes.into_iter().map(|(name, change)| (name.clone(), change)).collect()
}
