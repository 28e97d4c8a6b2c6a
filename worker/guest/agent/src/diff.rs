//! Which files changed in a folder, less those that Git would ignore.
//!
//! The base is an index of each file's Git blob id, kept on the volume so that a restart or a
//! fork need not read every file again. It is only a cache: a Run always starts by bringing it up
//! to date, so a missing, damaged or newer index costs time and nothing else.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use berm_guest::protocol::Change;
use serde::{Deserialize, Serialize};

const INDEX_FILE: &str = "diff-base.v1";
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
    index: Mutex<Option<Index>>,
}

impl Base {
    pub fn new(state: &Path) -> Self {
        Self { file: state.join(INDEX_FILE), index: Mutex::new(None) }
    }

    /// Makes `dir` as it is now the base, and returns how it differs from the last, by path.
    pub fn advance(&self, dir: &Path) -> Result<Vec<(String, Change)>> {
        let mut index = self.index.lock().unwrap_or_else(PoisonError::into_inner);
        let before = index.get_or_insert_with(|| {
            fs::read(&self.file).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default()
        });
        let after = scan(dir, before)?;
        let changes = compare(dir, before, &after);
        if *before != after {
            // A full volume must not fail the diff.
            fs::write(&self.file, postcard::to_stdvec(&after)?).ok();
            *before = after;
        }
        Ok(changes)
    }
}

fn scan(dir: &Path, before: &Index) -> Result<Index> {
    let settled = SystemTime::now().duration_since(UNIX_EPOCH)?.saturating_sub(TICK);
    let settled = (settled.as_secs() as i64, i64::from(settled.subsec_nanos()));
    let mut walk = ignore::WalkBuilder::new(dir);
    walk.standard_filters(false).git_ignore(true).git_exclude(true).require_git(false);
    walk.filter_entry(|entry| entry.file_name() != ".git");

    let mut index = Index::new();
    // Background processes may remove files during the walk; those are simply absent.
    for found in walk.build().flatten().filter(|found| found.depth() > 0) {
        let Ok(metadata) = found.metadata() else { continue };
        let Some(mode) = git_mode(&metadata) else { continue };
        let name = found.path().strip_prefix(dir)?.as_os_str().as_bytes();
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        let entry = match before.get(name) {
            Some(known) if known.changed == Some(changed) && known.size == metadata.len() => known.clone(),
            _ => Entry {
                mode,
                size: metadata.len(),
                modified: (metadata.mtime(), metadata.mtime_nsec()),
                changed: (changed < settled).then_some(changed),
                blob: blob_id(found.path(), &metadata),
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

fn git_mode(metadata: &Metadata) -> Option<u32> {
    if metadata.is_symlink() {
        Some(0o120_000)
    } else {
        metadata.is_file().then(|| if metadata.mode() & 0o100 == 0 { 0o100_644 } else { 0o100_755 })
    }
}

fn blob_id(path: &Path, metadata: &Metadata) -> Option<[u8; 20]> {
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
    let id = gix_object::compute_hash(gix_hash::Kind::Sha1, gix_object::Kind::Blob, &content).ok()?;
    id.as_bytes().try_into().ok()
}

fn compare(dir: &Path, before: &Index, after: &Index) -> Vec<(String, Change)> {
    let present = after.iter().filter_map(|(name, entry)| match before.get(name) {
        None => Some((name, Change::Added)),
        Some(known) => (!known.same_content(entry)).then_some((name, Change::Modified)),
    });
    // A file that a new ignore rule hides has not been deleted.
    let hidden = |name: &[u8]| {
        let path = dir.join(OsStr::from_bytes(name));
        let reached_directly =
            path.parent().is_some_and(|parent| parent.canonicalize().is_ok_and(|real| real == parent));
        reached_directly && path.symlink_metadata().is_ok_and(|metadata| git_mode(&metadata).is_some())
    };
    let deleted = before.keys().filter(|name| !after.contains_key(*name) && !hidden(name));
    let mut changes: Vec<_> = present.chain(deleted.map(|name| (name, Change::Deleted))).collect();
    changes.sort_by_key(|(name, _)| *name);
    changes.into_iter().map(|(name, change)| (String::from_utf8_lossy(name).into_owned(), change)).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use Change::{Added, Deleted, Modified};

    use super::*;

    fn diff(setup: impl Fn(&Path), change: impl Fn(&Path)) -> Vec<(String, Change)> {
        let (dir, state) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        setup(dir.path());
        Base::new(state.path()).advance(dir.path()).unwrap();
        change(dir.path());
        // A second `Base` has only the stored index to go by.
        Base::new(state.path()).advance(dir.path()).unwrap()
    }

    fn write(dir: &Path, files: &[(&str, &str)]) {
        for (name, content) in files {
            fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
            fs::write(dir.join(name), content).unwrap();
        }
    }

    fn named(changes: &[(&str, Change)]) -> Vec<(String, Change)> {
        changes.iter().map(|(name, change)| (name.to_string(), *change)).collect()
    }

    #[test]
    fn content_mode_and_link_targets_count_and_times_do_not() {
        let setup = |dir: &Path| {
            write(dir, &[("edited", "a"), ("rewritten", "a"), ("gone/file", "a"), ("script", "a")]);
            symlink("one", dir.join("link")).unwrap();
        };
        let change = |dir: &Path| {
            write(dir, &[("edited", "b"), ("rewritten", "a"), ("new é", "")]);
            fs::remove_dir_all(dir.join("gone")).unwrap();
            fs::set_permissions(dir.join("script"), fs::Permissions::from_mode(0o755)).unwrap();
            fs::remove_file(dir.join("link")).unwrap();
            symlink("two", dir.join("link")).unwrap();
        };
        let expected = [
            ("edited", Modified),
            ("gone/file", Deleted),
            ("link", Modified),
            ("new é", Added),
            ("script", Modified),
        ];
        assert_eq!(diff(setup, change), named(&expected));
    }

    #[test]
    fn ignored_files_are_left_out_and_newly_ignored_ones_are_not_deleted() {
        let change =
            |dir: &Path| write(dir, &[(".gitignore", "*.log\r\nout/\r\n"), ("out/a", ""), (".git/HEAD", "")]);
        assert_eq!(diff(|dir| write(dir, &[("old.log", "")]), change), named(&[(".gitignore", Added)]));
    }

    #[test]
    fn a_folder_replaced_by_a_link_to_its_new_place_has_lost_its_files() {
        let change = |dir: &Path| {
            fs::rename(dir.join("a"), dir.join("b")).unwrap();
            symlink("b", dir.join("a")).unwrap();
        };
        let expected = [("a", Added), ("a/file", Deleted), ("b/file", Added)];
        assert_eq!(diff(|dir| write(dir, &[("a/file", "")]), change), named(&expected));
    }

    #[test]
    fn a_large_file_is_listed_when_it_changes() {
        let large = |byte: &'static str| move |dir: &Path| write(dir, &[("large", &byte.repeat(2 << 20))]);
        assert_eq!(diff(large("a"), |_| ()), []);
        assert_eq!(diff(large("a"), large("ab")), named(&[("large", Modified)]));
    }
}
