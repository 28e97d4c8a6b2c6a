//! A batch's output folder.
//!
//! `batch.json` holds the [`Plan`]. Task N has the subfolder `N`, in which `status.json` is written last.
//! `collected.log` lists the attempts whose results were written. So a task that is listed there and has no
//! `status.json` is one whose folder the user has removed.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berm_types::id::BatchId;
use berm_worker::sys::files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 2;
const PLAN_FILE: &str = "batch.json";
/// Each line is a task's number, a space, and an attempt.
const COLLECTED_FILE: &str = "collected.log";
/// Holds the id of a task's fork.
pub const FORK_FILE: &str = "environment.json";
/// Exists once a task is done.
pub const STATUS_FILE: &str = "status.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub version: u32,
    /// Makes the idempotency key that creates the batch. In version 1, the label `batch` of the forks.
    pub id: String,
    /// `None` until the batch is created on the server.
    pub batch_id: Option<BatchId>,
    /// The base Environment's name or id, as the user typed it.
    pub base: String,
    pub environment_id: String,
    /// The checkpoint of the base that its tasks start from. `None` until the server has taken it.
    pub snapshot_id: Option<String>,
    #[serde(rename = "recipe")]
    pub settings: RunSettings,
    /// Every task that the batch has ever had. A task's number is its index plus 1.
    pub tasks: Vec<String>,
    /// While a start with `--retry-failed` is unfinished: the attempt that it has asked for, by task. So resuming
    /// that start retries no task a second time.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub retries: BTreeMap<i32, i32>,
}

/// The flags that must not change when a batch is resumed, because old and new results would not compare.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunSettings {
    pub command: Option<String>,
    pub prompt: bool,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub jsonl: bool,
    pub check: Option<String>,
    pub collect: Vec<String>,
    pub exclude: Vec<String>,
}

/// One attempt at a task.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub task: i32,
    pub number: i32,
}

/// The folder of a batch, or of one of its tasks.
#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
}

impl Folder {
    /// Opens a batch's folder. Other batches are locked out until the returned file is closed.
    pub fn lock(path: &Path) -> Result<(Self, File)> {
        let is_unrelated = |entry: fs::DirEntry| {
            entry.file_name() != "lock" && !entry.file_name().to_string_lossy().starts_with(".tmp")
        };
        let has_unrelated_files =
            || fs::read_dir(path).is_ok_and(|entries| entries.flatten().any(is_unrelated));
        ensure!(
            path.join(PLAN_FILE).exists() || !has_unrelated_files(),
            "{} has other files, and is no batch's folder",
            path.display()
        );
        let lock = files::lock_folder(path, "batch")?;
        Ok((Self { path: path.into() }, lock))
    }

    pub fn read_plan(&self) -> Result<Option<Plan>> {
        // Check the version first, because a later version's plan may not parse.
        let untyped = self.read_json::<serde_json::Value>(PLAN_FILE)?;
        let version = untyped.as_ref().and_then(|plan| plan["version"].as_u64());
        ensure!(
            version.is_none_or(|version| version <= VERSION.into()),
            "{} is from a later version of berm",
            self.path.display()
        );
        self.read_json(PLAN_FILE)
    }

    pub fn write_plan(&self, plan: &Plan) -> Result<()> {
        self.write_last(PLAN_FILE, plan)
    }

    pub fn read_collected(&self) -> Result<HashSet<Attempt>> {
        let log = self.read(COLLECTED_FILE)?.unwrap_or_default();
        let parse = |line: &str| {
            let (task, number) = line.split_once(' ')?;
            Some(Attempt { task: task.parse().ok()?, number: number.parse().ok()? })
        };
        Ok(String::from_utf8_lossy(&log).lines().filter_map(parse).collect())
    }

    /// This is not synced. If it is lost, the next start adds it again.
    pub fn note_collected(&self, Attempt { task, number }: Attempt) -> Result<()> {
        let mut log = File::options().create(true).append(true).open(self.path.join(COLLECTED_FILE))?;
        Ok(log.write_all(format!("{task} {number}\n").as_bytes())?)
    }

    pub fn task_folder(&self, number: i32) -> Self {
        Self { path: self.path.join(number.to_string()) }
    }

    /// Succeeds if the folder does not exist.
    pub fn remove(&self) -> Result<()> {
        // Without its status, what a failed removal leaves does not count as done.
        fs::remove_file(self.path.join(STATUS_FILE)).ok();
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", self.path.display())),
        }
    }

    /// Returns `None` if the file is missing or holds null.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(bytes) = self.read(name)? else { return Ok(None) };
        serde_json::from_slice(&bytes)
            .with_context(|| format!("cannot read {}", self.path.join(name).display()))
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.path.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string_pretty(value)? + "\n";
        self.write_file(name, &mut text.as_bytes())
    }

    /// Writes a file that says that the folder's other files are complete. After a power cut, it exists only if
    /// they do.
    pub fn write_last(&self, name: &str, value: &impl Serialize) -> Result<()> {
        fs::create_dir_all(&self.path)?;
        File::open(&self.path)?.sync_all()?;
        self.write_json(name, value)?;
        File::open(&self.path)?.sync_all()?;
        // The folder itself may be new.
        Ok(File::open(self.path.join(".."))?.sync_all()?)
    }

    /// Writes a file atomically.
    pub fn write_file(&self, name: &str, content: &mut impl Read) -> Result<()> {
        let path = self.path.join(name);
        let mut write = || {
            fs::create_dir_all(&self.path)?;
            let mut file = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(&self.path)?;
            std::io::copy(content, &mut file)?;
            files::publish(file, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
