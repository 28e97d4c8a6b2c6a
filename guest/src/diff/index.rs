//! What the base knows of each path. It is stored in a page for each folder, so that a change
//! reads and writes only the pages above it.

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

/// By path from the working folder.
pub type Entries = BTreeMap<Vec<u8>, Entry>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// As in a Git tree: a folder, a file, an executable or a link.
    pub mode: u32,
    pub size: u64,
    pub modified: (i64, i64),
    /// The inode's change time, or `None` if the file was too young to trust it.
    pub changed: Option<(i64, i64)>,
    /// `None` if the file was too large or too slow to read. It is then compared by size and time.
    pub blob: Option<BlobId>,
}

impl Entry {
    pub const FOLDER: Self = Self { mode: 0o040_000, size: 0, modified: (0, 0), changed: None, blob: None };

    /// Of a file or a link.
    pub fn mode_of(metadata: &Metadata) -> Option<u32> {
        if metadata.is_symlink() {
            Some(LINK_MODE)
        } else {
            metadata.is_file().then(|| if metadata.mode() & 0o100 == 0 { 0o100_644 } else { 0o100_755 })
        }
    }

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
    /// Those that were read or changed.
    pages: HashMap<Vec<u8>, Entries>,
    unstored: BTreeSet<Vec<u8>>,
}

impl Index {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, pages: HashMap::new(), unstored: BTreeSet::new() }
    }

    pub fn within(&mut self, scope: &Scope) -> Entries {
        let (mut entries, mut folders) = (Entries::new(), vec![Vec::new()]);
        while let Some(folder) = folders.pop() {
            let is_wanted = |path: &[u8]| parent(path) == Some(&folder) && scope.reaches(path);
            for (path, entry) in self.page(&folder).iter().filter(|(path, _)| is_wanted(path)) {
                folders.extend((!entry.is_file()).then(|| path.clone()));
                entries.insert(path.clone(), entry.clone());
            }
        }
        entries
    }

    /// Returns whether all of the index is stored now. On a full volume it carries on in memory.
    pub fn replace(&mut self, before: &Entries, after: &Entries) -> bool {
        for path in before.keys().filter(|path| !after.contains_key(*path)) {
            self.page_above(path).remove(path);
        }
        for (path, entry) in after.iter().filter(|(path, entry)| before.get(*path) != Some(entry)) {
            self.page_above(path).insert(path.clone(), entry.clone());
            if !entry.is_file() {
                // A crash may have left a page from an earlier folder of this name.
                self.pages.insert(path.clone(), Entries::new());
                self.unstored.insert(path.clone());
            }
        }
        for folder in std::mem::take(&mut self.unstored) {
            let (file, page) = (self.file(&folder), self.page(&folder));
            if page.is_empty() {
                fs::remove_file(file).ok();
                self.pages.remove(&folder);
            } else if postcard::to_stdvec(page).ok().is_none_or(|bytes| overwrite(&file, &bytes).is_err()) {
                self.unstored.insert(folder);
            }
        }
        self.unstored.is_empty()
    }

    fn page_above(&mut self, path: &[u8]) -> &mut Entries {
        let folder = parent(path).unwrap_or_default();
        self.unstored.insert(folder.into());
        self.page(folder)
    }

    fn page(&mut self, folder: &[u8]) -> &mut Entries {
        let file = (!self.pages.contains_key(folder)).then(|| self.file(folder));
        let read = || postcard::from_bytes(&fs::read(file?).ok()?).ok();
        self.pages.entry(folder.into()).or_insert_with(|| read().unwrap_or_default())
    }

    fn file(&self, folder: &[u8]) -> PathBuf {
        self.folder.join(hex::encode(&Sha256::digest(folder)[..16]))
    }
}
