//! The agent's requests about the files of the working folder.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader};

use serde::{Deserialize, Serialize};

/// The most text that is read as JSON, and the most that is written to an App.
pub const FILE_LIMIT: u64 = 1 << 20;
pub const MATCHES_PER_FILE: usize = 20;
pub const MATCH_CHARS: usize = 300;

/// Changes nothing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Query {
    /// Answered by a `Found` for each file.
    List(Listing),
    /// Answered by `File`, then any content as `Output`.
    Read { path: String, part: Part, unless: Vec<String> },
    /// Answered by a tar.zst as `Output`.
    /// An empty path is the whole working folder.
    Export { path: String },
}

/// If the agent answers `Ready`, the content follows as `Data` up to an `End`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Edit {
    Write {
        path: String,
        conditions: Conditions,
        sha256: String,
        repeated: bool,
    },
    Delete {
        path: String,
        conditions: Conditions,
        repeated: bool,
    },
    Import {
        replace: bool,
        /// Whether new files get the present time, as changed ones always do.
        touch: bool,
    },
    /// Imports a template, reserved names and all, unless the volume has had one.
    Seed,
}

/// Each is a list of SHA-256 hashes in hex, in which `*` stands for any. Jobs store this as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Conditions {
    pub if_match: Option<Vec<String>>,
    pub if_none_match: Option<Vec<String>>,
}

pub fn lists(tags: &[String], sha256: Option<&str>) -> bool {
    sha256.is_some_and(|sha256| tags.iter().any(|tag| tag == "*" || tag == sha256))
}

impl Conditions {
    pub fn hold_for(&self, sha256: Option<&str>) -> bool {
        self.if_match.as_ref().is_none_or(|tags| lists(tags, sha256))
            && self.if_none_match.as_ref().is_none_or(|tags| !lists(tags, sha256))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Bytes,
    Text,
    /// Counted from 1. The last is included.
    Lines(u64, u64),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FileInfo {
    pub size: u64,
    pub sha256: [u8; 32],
    /// `None` if it is not UTF-8.
    pub line_count: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listing {
    /// Empty for the whole working folder.
    pub folder: String,
    pub glob: Option<String>,
    pub search: Option<Search>,
    pub by_size: bool,
    pub reversed: bool,
    /// The size and path of the last file of the page before.
    pub after: Option<(u64, String)>,
    pub limit: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Search {
    Content(String),
    Pattern(String),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub path: String,
    pub size: u64,
    pub match_count: u64,
    /// Each with its line's number.
    pub matches: Vec<(u64, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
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
}

/// What a client is told.
#[derive(Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub refusal: Refusal,
    pub message: String,
}

impl Refusal {
    pub fn because(self, message: impl Into<String>) -> Refused {
        Refused { refusal: self, message: message.into() }
    }
}

/// Reads both from where they stand.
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
