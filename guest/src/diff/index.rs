//! The diff base's record of each path. The index is stored as one page per folder, so that a change reads
//! and writes only the pages of its ancestors.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::chunks::BlobId;
use super::overwrite;
use super::scope::{Scope, parent};

const LINK_MODE: u32 = 0o120_000;

/// Keyed by path, relative to the working folder.
pub type Entries = BTreeMap<Vec<u8>, Entry>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// As in a Git tree: a folder, a file, an executable or a link.
    pub mode: u32,
    pub size: u64,
    /// The modification time, as seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The inode's change time, or `None` if that time was too recent to reveal a further change.
    pub changed: Option<(i64, i64)>,
    /// `None` if the file was too large or too slow to read. Such a file is compared by size and time.
    pub blob: Option<BlobId>,
}

impl Entry {
    pub const FOLDER: Self = Self { mode: 0o040_000, size: 0, modified: (0, 0), changed: None, blob: None };

    /// The Git mode of a file or a symlink. `None` for anything else.
    pub fn mode_of(metadata: &Metadata) -> Option<u32> {
        if metadata.is_symlink() {
            Some(LINK_MODE)
        } else {
            metadata.is_file().then(|| if metadata.mode() & 0o100 == 0 { 0o100_644 } else { 0o100_755 })
        }
    }

    /// True for symlinks too.
    pub fn is_file(&self) -> bool {
        *self != Self::FOLDER
    }

    pub fn is_link(&self) -> bool {
        self.mode == LINK_MODE
    }

    pub fn same_content(&self, other: &Self) -> bool {
        (self.size, self.blob) == (other.size, other.blob)
            && (self.blob.is_some() || self.modified == other.modified)
    }
}

pub struct Index {
    folder: PathBuf,
    /// The pages that have been read or changed, by folder.
    pages: HashMap<Vec<u8>, Entries>,
    /// The folders whose pages have changes that are not on the volume yet.
    dirty: BTreeSet<Vec<u8>>,
}

impl Index {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, pages: HashMap::new(), dirty: BTreeSet::new() }
    }

    pub fn entries_in(&mut self, scope: &Scope) -> Entries {
        let mut entries = Entries::new();
        let mut folders = vec![Vec::new()];
        while let Some(folder) = folders.pop() {
            let is_wanted = |path: &[u8]| parent(path) == Some(&folder) && scope.includes(path);
            for (path, entry) in self.page(&folder).iter().filter(|(path, _)| is_wanted(path)) {
                if !entry.is_file() {
                    folders.push(path.clone());
                }
                entries.insert(path.clone(), entry.clone());
            }
        }
        entries
    }

    /// Replaces the entries `before` with `after`, and returns whether the whole index is stored. On a full
    /// volume, the changes stay in memory.
    pub fn replace(&mut self, before: &Entries, after: &Entries) -> bool {
        for path in before.keys().filter(|path| !after.contains_key(*path)) {
            self.parent_page_mut(path).remove(path);
        }
        for (path, entry) in after.iter().filter(|(path, entry)| before.get(*path) != Some(entry)) {
            self.parent_page_mut(path).insert(path.clone(), entry.clone());
            if !entry.is_file() {
                // A crash may have left a page from an earlier folder of this name.
                self.pages.insert(path.clone(), Entries::new());
                self.dirty.insert(path.clone());
            }
        }
        for folder in std::mem::take(&mut self.dirty) {
            let file = self.file(&folder);
            let page = self.page(&folder);
            if page.is_empty() {
                fs::remove_file(file).ok();
                self.pages.remove(&folder);
            } else if postcard::to_stdvec(page).ok().is_none_or(|bytes| overwrite(&file, &bytes).is_err()) {
                self.dirty.insert(folder);
            }
        }
        self.dirty.is_empty()
    }

    /// The page that lists `path`, marked as dirty.
    fn parent_page_mut(&mut self, path: &[u8]) -> &mut Entries {
        let folder = parent(path).unwrap_or_default();
        self.dirty.insert(folder.into());
        self.page(folder)
    }

    /// Loads the page on first use. A missing or damaged page is empty.
    fn page(&mut self, folder: &[u8]) -> &mut Entries {
        let file = (!self.pages.contains_key(folder)).then(|| self.file(folder));
        let read = || postcard::from_bytes(&fs::read(file?).ok()?).ok();
        self.pages.entry(folder.into()).or_insert_with(|| read().unwrap_or_default())
    }

    fn file(&self, folder: &[u8]) -> PathBuf {
        self.folder.join(hex::encode(&Sha256::digest(folder)[..16]))
    }
}
