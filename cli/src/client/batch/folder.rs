//! A batch's output folder, which is also the only state that a resumed batch reads.
//!
//! `batch.json` holds the [`Plan`]. Task N has the subfolder `N`. There, `environment.json` is written
//! before the task's Run is requested, and `status.json` is written last, after `output` and `patch`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berm_worker::sys::files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
const PLAN_FILE: &str = "batch.json";
/// Holds the id of a task's fork, or null if the fork was deleted unused.
pub const FORK_FILE: &str = "environment.json";
/// Exists once a task is done.
pub const STATUS_FILE: &str = "status.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub version: u32,
    /// The value of the label `batch` on the batch's forks.
    pub id: String,
    /// The base Environment's name or id, as the user typed it.
    pub base: String,
    pub environment_id: String,
    /// The checkpoint of the base that every task starts from.
    pub snapshot_id: String,
    #[serde(rename = "recipe")]
    pub settings: RunSettings,
    /// Every task that the batch has ever had. A task's number is its index plus 1.
    pub tasks: Vec<String>,
}

/// The flags that must not change when a batch is resumed, because old and new results would not compare.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct RunSettings {
    pub command: Option<String>,
    pub prompt: bool,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

/// The folder of a batch, or of one of its tasks.
pub struct Folder {
    path: PathBuf,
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
        let version = untyped.as_ref().and_then(|plan| plan.get("version"));
        ensure!(
            version.is_none_or(|version| *version == VERSION),
            "{} is from a later version of berm",
            self.path.display()
        );
        self.read_json(PLAN_FILE)
    }

    pub fn write_plan(&self, plan: &Plan) -> Result<()> {
        self.write_json(PLAN_FILE, plan)
    }

    pub fn task_folder(&self, number: usize) -> Self {
        Self { path: self.path.join(number.to_string()) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).exists()
    }

    /// Returns `None` if the file is missing or holds null.
    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        let context = || format!("cannot read {}", path.display());
        match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).with_context(context),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(context),
        }
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string_pretty(value)? + "\n";
        self.write_file(name, &mut text.as_bytes())
    }

    /// Writes a file atomically and durably.
    pub fn write_file(&self, name: &str, content: &mut impl std::io::Read) -> Result<()> {
        let path = self.path.join(name);
        let mut write = || {
            fs::create_dir_all(&self.path)?;
            let mut file = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(&self.path)?;
            std::io::copy(content, &mut file)?;
            files::publish(file, &path)?;
            File::open(&self.path)?.sync_all()?;
            // The folder itself may be new.
            File::open(self.path.join(".."))?.sync_all()?;
            anyhow::Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
