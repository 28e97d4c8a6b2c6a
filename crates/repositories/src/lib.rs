//! Makes Git repositories for new sandboxes, as archives for their agents to unpack. A guest's
//! repository is never opened, because its configuration could name filter programs to run.

mod clone;
mod fetch;
mod files;
mod https;
mod submodules;
pub mod template;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gix::{Repository, ThreadSafeRepository, create, open};

pub use self::clone::{Cloned, Limits, clone};

/// The largest object that is read into memory.
const OBJECT_LIMIT: &str = "gitoxide.objects.allocLimit=256m";

/// Creates an empty repository on the branch `main`. The host's Git configuration is ignored.
fn init(folder: &Path) -> Result<Repository> {
    let options = open::Options::isolated().config_overrides([OBJECT_LIMIT, "core.logAllRefUpdates=false"]);
    let repository =
        ThreadSafeRepository::init_opts(folder, create::Kind::WithWorktree, Default::default(), options)?;
    fs::remove_dir_all(folder.join(".git/hooks"))?;
    fs::create_dir(folder.join(".git/hooks"))?;
    Ok(repository.to_thread_local())
}

/// The paths in the index of a user's own working folder.
pub fn tracked_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let index = gix::open_opts(folder, open::Options::isolated())?.index_or_empty()?;
    Ok(index.entries().iter().map(|entry| folder.join(OsStr::from_bytes(entry.path(&index)))).collect())
}

/// Sets HEAD and the index to `commit`, without writing any working file. With no `branch`, HEAD is detached.
fn set_head_and_index(
    repository: &Repository,
    commit: gix::ObjectId,
    branch: Option<&str>,
) -> Result<gix::index::File> {
    let head = match branch {
        Some(branch) => {
            let name = format!("refs/heads/{branch}");
            repository.reference(&*name, commit, gix::refs::transaction::PreviousValue::Any, "")?;
            format!("ref: {name}\n")
        }
        None => format!("{commit}\n"),
    };
    fs::write(repository.git_dir().join("HEAD"), head)?;
    let mut index = repository.index_from_tree(&repository.find_commit(commit)?.tree_id()?)?;
    index.write(Default::default(), Default::default())?;
    Ok(index)
}
