//! The agent's requests about any path of an Environment, as E2B's SDKs make them.
//!
//! Unlike the requests in [`crate::files`], these behave like system calls by root: they follow symlinks
//! anywhere, see folders, and write in place. Each names a user, who owns what is created, and whose home
//! folder a relative path or `~` starts from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most entries in one listing.
pub const LISTING_LIMIT: usize = 100_000;

/// The most events that wait for a watcher's client.
pub const PENDING_EVENTS_LIMIT: usize = 20_000;

/// A file's own names and values, which are kept in its extended attributes.
pub type FileMetadata = BTreeMap<String, String>;

/// A request that changes no file. Its replies end with `Done`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Inspection {
    /// Answered by `Entries` with one entry.
    Stat {
        path: String,
    },
    /// Answered by `Entries`, depth first and in the order of their names.
    List {
        path: String,
        depth: u32,
    },
    /// Answered by `Ready`, and then by up to `length` bytes as `Output`.
    Read {
        path: String,
        offset: u64,
        length: u64,
    },
    /// Answered by `Ready`, and then by `Events` until the channel is closed.
    Watch(Watch),
    /// Answered by a `Count` with the id of a watcher, which collects events until it is removed.
    CreateWatcher(Watch),
    /// Answered by the `Events` since the last such request.
    TakeEvents {
        watcher: u64,
    },
    RemoveWatcher {
        watcher: u64,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Watch {
    pub path: String,
    pub is_recursive: bool,
    /// Whether each event describes its file.
    pub includes_entries: bool,
}

/// A request that changes files. It is answered by `Entries` for what it has made, up to a `Done`. Jobs store
/// this enum as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathChange {
    /// After `Ready`, the contents of all the files follow, one after the other.
    Write {
        files: Vec<UploadedFile>,
        metadata: FileMetadata,
    },
    MakeFolder {
        path: String,
    },
    Move {
        source: String,
        destination: String,
    },
    /// Removes a folder with all that it holds. A missing path is no error.
    Remove {
        path: String,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UploadedFile {
    pub path: String,
    pub size: u64,
}

/// A file, a folder or a symlink. Job outcomes store this struct as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// Absolute.
    pub path: String,
    /// For a symlink, the kind of its target.
    pub kind: EntryKind,
    /// Where a symlink leads in the end, or else the text of the link. `None` for any other entry.
    pub symlink_target: Option<String>,
    pub size: u64,
    /// The permission bits. For a symlink, those of its target.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified_unix_nanos: i64,
    pub metadata: FileMetadata,
}

impl Entry {
    /// The last component of the path.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').find(|name| !name.is_empty()).unwrap_or("/")
    }

    /// Roughly how much memory the entry takes.
    pub fn size_in_memory(&self) -> usize {
        let texts = [&self.path, &self.owner, &self.group].into_iter().chain(&self.symlink_target);
        let metadata = self.metadata.iter().flat_map(|(name, value)| [name, value]);
        size_of::<Self>() + texts.chain(metadata).map(|text| size_of::<String>() + text.len()).sum::<usize>()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    /// Also a pipe, a socket or a device.
    File,
    Folder,
    /// A symlink that leads nowhere.
    BrokenSymlink,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FileEvent {
    /// The path, relative to the watched folder.
    pub name: String,
    pub kind: FileEventKind,
    pub entry: Option<Entry>,
}

impl FileEvent {
    /// Roughly how much memory the event takes.
    pub fn size_in_memory(&self) -> usize {
        size_of::<Self>() + self.name.len() + self.entry.as_ref().map_or(0, Entry::size_in_memory)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum FileEventKind {
    /// Also the new name of a file that was renamed.
    Create,
    Write,
    Remove,
    /// The old name of a file that was renamed.
    Rename,
    /// A change of mode, owner, times or metadata.
    Chmod,
}
