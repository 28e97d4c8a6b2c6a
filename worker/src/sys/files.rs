//! Private folders, file locks and atomic writes.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

/// berm's folder under `system` for root. For other users, it is under the XDG folder that `variable` names,
/// or else under `in_home` in the home folder.
pub fn default_folder(system: &str, variable: &str, in_home: &str) -> PathBuf {
    let in_home = || Some(std::env::home_dir()?.join(in_home));
    let user_folder = std::env::var_os(variable).map(PathBuf::from).or_else(in_home);
    match user_folder {
        Some(folder) if !super::mounts::is_root() => folder.join("berm"),
        _ => Path::new(system).join("berm"),
    }
}

pub fn create_private_folder(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create the folder {}", folder.display()))
}

/// Creates `folder`, and locks it against other processes until the returned file is dropped.
pub fn lock_folder(folder: &Path, claimant: &str) -> Result<File> {
    create_private_folder(folder)?;
    let lock =
        File::create(folder.join("lock")).with_context(|| format!("cannot write in {}", folder.display()))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!("another `berm {claimant}` is already using {}", folder.display())
        }
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Waits for an exclusive lock, across processes, on creating `path`.
pub async fn lock(path: &Path) -> Result<File> {
    let lock = File::create(path.with_added_extension("lock"))?;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
}

/// Syncs a temporary file, then renames it to `path`.
pub fn publish(file: NamedTempFile, path: &Path) -> Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// A path that opens `file` anew, even if it has been deleted.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Marks a cached file or folder as used, for [`newest_first`].
pub fn touch(file: &File) {
    file.set_modified(SystemTime::now()).ok();
}

/// A folder's entries, most recently modified first.
pub fn newest_first(folder: &Path) -> Result<Vec<PathBuf>> {
    let dated = |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()));
    let mut entries: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(dated).collect();
    entries.sort();
    Ok(entries.into_iter().rev().map(|(_, path)| path).collect())
}

/// Replaces a file with one that only its owner can read.
pub fn write_private(path: &Path, content: &str) -> Result<()> {
    let mut file = NamedTempFile::new_in(path.with_file_name("."))?;
    std::io::Write::write_all(&mut file, content.as_bytes())?;
    publish(file, path)
}
