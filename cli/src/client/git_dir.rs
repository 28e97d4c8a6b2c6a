//! Collects the files of a self-contained `.git` folder from a local repository. Worktrees, submodules and
//! clones with alternates keep parts of their repository elsewhere, and those parts are included. See
//! gitrepository-layout(5) for the layout.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ignore::WalkBuilder;

use super::printing::note;

const ALTERNATES: &str = "objects/info/alternates";
/// How deeply Git follows nested alternates.
const ALTERNATES_DEPTH: usize = 5;
/// The paths that all worktrees of a repository share. All other paths belong to the main worktree.
const SHARED: [&str; 13] = [
    "branches",
    "config",
    "description",
    "hooks",
    "info",
    "lfs",
    "logs",
    "objects",
    "packed-refs",
    "refs",
    "reftable",
    "rr-cache",
    "shallow",
];
/// Paths inside [`SHARED`] folders that belong to the main worktree all the same.
const NOT_SHARED: [&str; 5] =
    ["info/sparse-checkout", "logs/HEAD", "refs/bisect", "refs/rewritten", "refs/worktree"];
/// Paths that link to other worktrees and to submodules. They are left out, since each gets its own `.git`.
const LINKS_TO_OTHERS: [&str; 5] = ["commondir", "gitdir", "locked", "modules", "worktrees"];
/// Makes the parent of `.git` the worktree. Appending this is enough, since the last value of a key wins.
const WORKTREE_CONFIG: &[u8] = b"\n[core]\n\tbare = false\n\tworktree = ..\n";

pub enum Content {
    Local(PathBuf),
    Text(Vec<u8>),
}

/// The files to pack, keyed by the local path where each would be in a self-contained checkout.
pub type Entries = BTreeMap<PathBuf, Content>;

/// The folder that has the `HEAD` and the index of the repository in `folder`.
pub fn git_folder(folder: &Path) -> Option<PathBuf> {
    let git = folder.join(".git");
    if git.is_dir() { git.canonicalize().ok() } else { read_pointer(&git, "gitdir:") }
}

/// Resolves the path that `file` holds after `prefix`. A relative path starts at the file's own folder.
fn read_pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = fs::read(file).ok()?;
    let target = OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii());
    file.parent()?.join(target).canonicalize().ok()
}

/// Collects the `.git` of `folder`, if there is one. `source` is the root of everything being copied.
pub fn collect(folder: &Path, source: &Path) -> Result<Entries> {
    let dot_git = folder.join(".git");
    let mut entries = Entries::new();
    if dot_git.symlink_metadata().is_err() {
        return Ok(entries);
    }
    let Some(git) = git_folder(folder) else {
        note(&format!("berm: {} names a repository that is gone, and is not copied", dot_git.display()));
        return Ok(entries);
    };
    if git == dot_git {
        add_folder(&mut entries, &git, &dot_git, |_| true)?;
    } else if pointer_survives_copy(&git, &dot_git, source) {
        return Ok([(dot_git.clone(), Content::Local(dot_git))].into());
    } else {
        add_external_repository(&mut entries, &git, &dot_git)?;
    }
    if let Some(Content::Local(list)) = entries.remove(&dot_git.join(ALTERNATES)) {
        add_alternates(&mut entries, &list, &dot_git.join("objects"), ALTERNATES_DEPTH)?;
    }
    Ok(entries)
}

/// Whether the `.git` file `pointer` will still resolve to `git` in the copy, as it does for most submodules.
fn pointer_survives_copy(git: &Path, pointer: &Path, source: &Path) -> bool {
    let is_relative = fs::read(pointer).is_ok_and(|text| !text.starts_with(b"gitdir: /"));
    let in_a_git_folder =
        git.strip_prefix(source).is_ok_and(|relative| relative.iter().any(|name| name == ".git"));
    is_relative && in_a_git_folder && !git.join("commondir").exists()
}

/// Adds the repository in `git`, which is outside the checkout, as if it were at `dot_git`.
fn add_external_repository(entries: &mut Entries, git: &Path, dot_git: &Path) -> Result<()> {
    let is_among = |names: &[&str], path: &Path| names.iter().any(|name| path.starts_with(name));
    if let Some(common) = read_pointer(&git.join("commondir"), "") {
        add_folder(entries, &common, dot_git, |path| {
            is_among(&SHARED, path) && !is_among(&NOT_SHARED, path)
        })?;
    }
    add_folder(entries, git, dot_git, |path| !is_among(&LINKS_TO_OTHERS, path))?;
    for config in ["config", "config.worktree"].map(|name| dot_git.join(name)) {
        if let Some(Content::Local(local)) = entries.get(&config) {
            let text = fs::read(local).with_context(|| format!("cannot read {}", local.display()))?;
            entries.insert(config, Content::Text([&text, WORKTREE_CONFIG].concat()));
        }
    }
    Ok(())
}

/// Adds the objects of each alternate. `list` is an `alternates` file, with one object folder on each line.
fn add_alternates(entries: &mut Entries, list: &Path, objects: &Path, depth: usize) -> Result<()> {
    let lines = fs::read_to_string(list).unwrap_or_default();
    for line in lines.lines().filter(|line| depth > 0 && !line.is_empty() && !line.starts_with('#')) {
        let alternate = list.with_file_name("..").join(line);
        add_folder(entries, &alternate, objects, |path| {
            !path.starts_with("info") && !path.ends_with("multi-pack-index")
        })?;
        add_alternates(entries, &alternate.join("info/alternates"), objects, depth - 1)?;
    }
    Ok(())
}

/// Adds the files below `folder` as if they were below `destination`. `is_wanted` gets paths relative to `folder`.
fn add_folder(
    entries: &mut Entries,
    folder: &Path,
    destination: &Path,
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<()> {
    for entry in WalkBuilder::new(folder).standard_filters(false).build() {
        let local = entry?.into_path();
        let relative = local.strip_prefix(folder)?;
        if is_wanted(relative) {
            entries.insert(destination.join(relative), Content::Local(local));
        }
    }
    Ok(())
}
