//! The folder of a batch's results, which is also all that it remembers.
//!
//! `batch.json` is a [`Plan`]. Task N has the folder N: `environment.json` names its fork from before its
//! Run is asked for, and `status.json` is written last, after `output` and `patch`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berm_worker::sys::files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
const PLAN: &str = "batch.json";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub version: u32,
    /// The value of the label `batch` on its forks.
    pub id: String,
    /// As it was typed.
    pub base: String,
    pub environment_id: String,
    /// What every task starts from.
    pub snapshot_id: String,
    pub recipe: Recipe,
    /// Each that it has ever had. Numbers count from 1.
    pub tasks: Vec<String>,
}

/// What is done with a task. Under another, the results would mean something else.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub command: Option<String>,
    pub prompt: bool,
    pub env: serde_json::Value,
    pub cwd: Option<String>,
}

pub struct Folder(PathBuf);

impl Folder {
    /// Keeps other batches out for as long as the file is open.
    pub fn claim(path: &Path) -> Result<(Self, File)> {
        let is_foreign = |entry: fs::DirEntry| {
            entry.file_name() != "lock" && !entry.file_name().to_string_lossy().starts_with(".tmp")
        };
        let is_own =
            path.join(PLAN).exists() || !fs::read_dir(path).into_iter().flatten().flatten().any(is_foreign);
        ensure!(is_own, "{} has other files, and is no batch's folder", path.display());
        Ok((Self(path.into()), files::claim_folder(path, "batch")?))
    }

    pub fn plan(&self) -> Result<Option<Plan>> {
        let version = self.read::<serde_json::Value>(PLAN)?.and_then(|plan| plan.get("version").cloned());
        ensure!(
            version.is_none_or(|version| version == VERSION),
            "{} is from a later version of berm",
            self.0.display()
        );
        self.read(PLAN)
    }

    pub fn save(&self, plan: &Plan) -> Result<()> {
        self.write(PLAN, plan)
    }

    pub fn of_task(&self, number: usize) -> Self {
        Self(self.0.join(number.to_string()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => (|| anyhow::Ok(serde_json::from_slice(&bytes?)?))()
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    pub fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.keep(name, &mut (serde_json::to_string_pretty(value)? + "\n").as_bytes())
    }

    /// The file appears whole, and is still there after a crash.
    pub fn keep(&self, name: &str, content: &mut impl std::io::Read) -> Result<()> {
        let mut keeping = || {
            fs::create_dir_all(&self.0)?;
            let mut file = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(&self.0)?;
            std::io::copy(content, &mut file)?;
            files::publish(file, &self.0.join(name))?;
            anyhow::Ok(
                [&self.0, &self.0.join("..")].iter().try_for_each(|folder| File::open(folder)?.sync_all())?,
            )
        };
        keeping().with_context(|| format!("cannot write {}", self.0.join(name).display()))
    }
}
