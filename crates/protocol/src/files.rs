//! The agent's requests about files. A path is relative to the working folder, unless it begins with `/`.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader};

use serde::{Deserialize, Serialize};

/// The largest file, in bytes, that is returned as text in JSON, or written to an App.
pub const FILE_LIMIT: u64 = 1 << 20;
/// How many matching lines a search returns for each file.
pub const MATCHES_PER_FILE: usize = 20;
/// How many characters of a matching line a search returns.
pub const MATCH_CHARS: usize = 300;

/// A read-only request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Query {
    /// Answered by a `ListedFile` for each file.
    List(Listing),
    /// Answered by `File`, then any content as `Output`. `if_none_match` has the tags of `If-None-Match`.
    Read { path: String, part: Part, if_none_match: Vec<String> },
    /// Answered by a tar.zst as `Output`.
    /// An empty path is the whole working folder.
    Export { path: String },
}

/// A request that changes files. If the agent answers `Ready`, the content follows as `Data` up to an `End`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Edit {
    Write {
        path: String,
        conditions: Conditions,
        sha256: String,
        is_retry: bool,
    },
    Delete {
        path: String,
        conditions: Conditions,
        is_retry: bool,
    },
    Import {
        replace: bool,
        /// Whether new files get the current time as their modification time. Changed files always do.
        touch: bool,
        /// Whether the archive's paths are from the root, and not from the working folder.
        absolute: bool,
    },
    /// Imports a template, reserved names included, unless a template was already applied to the volume.
    Seed,
}

impl Query {
    pub fn is_absolute(&self) -> bool {
        match self {
            Self::List(Listing { folder: path, .. }) | Self::Read { path, .. } | Self::Export { path } => {
                path.starts_with('/')
            }
        }
    }
}

impl Edit {
    pub fn is_absolute(&self) -> bool {
        match self {
            Self::Write { path, .. } | Self::Delete { path, .. } => path.starts_with('/'),
            Self::Import { absolute, .. } => *absolute,
            Self::Seed => false,
        }
    }
}

/// The preconditions of an edit. Each is a list of SHA-256 hashes in hex, in which `*` matches any hash.
/// Jobs store this struct as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Conditions {
    pub if_match: Option<Vec<String>>,
    pub if_none_match: Option<Vec<String>>,
}

/// Whether any of `tags` matches a file's hash. `sha256` is `None` for a missing file, which matches no tag.
pub fn matches_any_tag(tags: &[String], sha256: Option<&str>) -> bool {
    sha256.is_some_and(|sha256| tags.iter().any(|tag| tag == "*" || tag == sha256))
}

impl Conditions {
    pub fn are_met_by(&self, sha256: Option<&str>) -> bool {
        self.if_match.as_ref().is_none_or(|tags| matches_any_tag(tags, sha256))
            && self.if_none_match.as_ref().is_none_or(|tags| !matches_any_tag(tags, sha256))
    }
}

/// Which part of a file to read, and in what form.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Bytes,
    Text,
    /// The first and last line, both included and counted from 1.
    Lines(u64, u64),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub size: u64,
    pub sha256: [u8; 32],
    /// `None` if the file is not UTF-8.
    pub line_count: Option<u64>,
}

/// A request for one page of a list of files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listing {
    /// Empty for the whole working folder.
    pub folder: String,
    pub glob: Option<String>,
    pub search: Option<Search>,
    /// Whether each subfolder is listed in place of its files, with a path that ends in `/`.
    pub shallow: bool,
    pub by_size: bool,
    pub reversed: bool,
    /// The size and path of the last file of the previous page.
    pub after: Option<(u64, String)>,
    pub limit: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Search {
    Content(String),
    Pattern(String),
}

/// A file in a listing.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedFile {
    pub path: String,
    pub size: u64,
    pub match_count: u64,
    /// The number and text of each matching line.
    pub matches: Vec<(u64, String)>,
}

/// Why a request was refused.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RefusalKind {
    InvalidPath,
    ReservedPath,
    NotFound,
    InvalidPattern,
    LineOutOfRange,
    FileLimit,
    PreconditionFailed,
    StorageFull,
    InvalidArchive,
    GitFailed,
    TooManyConnections,
    ProcessEnded,
    InputRefused,
    AlreadyExists,
    UnknownUser,
    LimitReached,
}

/// A refusal, with the message for the client.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub refusal: RefusalKind,
    pub message: String,
}

impl RefusalKind {
    pub fn because(self, message: impl Into<String>) -> Refused {
        Refused { refusal: self, message: message.into() }
    }
}

/// Compares two files, reading each from its current position.
pub fn have_same_content(one: &File, other: &File) -> io::Result<bool> {
    let size = |file: &File| file.metadata().as_ref().map(Metadata::len).ok();
    if size(one) != size(other) {
        return Ok(false);
    }
    let (mut one, mut other) = (BufReader::new(one), BufReader::new(other));
    loop {
        let (ours, theirs) = (one.fill_buf()?, other.fill_buf()?);
        let length = ours.len().min(theirs.len());
        if length == 0 || ours[..length] != theirs[..length] {
            return Ok(ours.is_empty() && theirs.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}
