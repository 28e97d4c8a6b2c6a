//! What the agent does for the steps of a build, apart from running commands.

pub mod packing;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Holds a here-document that begins with `#!`. The file is no part of the image.
pub const SCRIPT_FILE: &str = "/run/berm/script";

#[derive(Debug, Serialize, Deserialize)]
pub enum BuildRequest {
    /// Like `mkdir -p`. The new folders belong to `owner`. Answered by `Done`.
    MakeFolder { path: String, owner: String },
    /// Takes an archive of a [`packing::Packer`]. Answered by `Ready`, and after the archive by a `Count`.
    Unpack(Destination),
    /// Answered by `Output` with the archive of these `COPY` sources, up to a `Done`.
    Pack { sources: Vec<String>, max_bytes: u64 },
    /// Replaces the image's variables, if any are given. Answered by `ImageFacts`.
    FinishStep { variables: Option<BTreeMap<String, String>> },
}

/// A process that a step runs. It gets no variables but `env`, `PATH` and `HOME`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: String,
    pub user: Option<String>,
    /// The content of [`SCRIPT_FILE`] while the process runs.
    pub script: Option<String>,
    /// A limit that is shorter than that of the whole build.
    pub timeout_seconds: Option<u64>,
}

/// Where and how the files of a `COPY` or an `ADD` are written.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    /// Names a folder if it ends with a slash. A relative path starts at the home folder of `user`.
    pub path: String,
    pub user: String,
    /// Replaces the owners in the archive. Written as for `chown`.
    pub owner: Option<String>,
    /// Replaces the modes in the archive.
    pub mode: Option<u32>,
    /// Whether a folder that already exists keeps its owner and mode.
    pub keeps_existing_folders: bool,
}

/// What the builder must know about an image's files, which only a guest reads.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ImageFacts {
    pub variables: BTreeMap<String, String>,
    pub has_shell: bool,
}
