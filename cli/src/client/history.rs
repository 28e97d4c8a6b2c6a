//! A local Git repository as the files of a `.git` that works anywhere. A worktree, a submodule or a
//! clone that borrows objects keeps parts of its repository elsewhere, and those are brought in. The
//! layout is that of gitrepository-layout(5).

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ignore::WalkBuilder;

use super::printing::note;

const ALTERNATES: &str = "objects/info/alternates";
/// As in Git.
const ALTERNATES_DEPTH: usize = 5;
/// What all worktrees of a repository share. The rest of its folder belongs to its main worktree.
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
/// Inside the shared folders, these still belong to the main worktree.
const NOT_SHARED: [&str; 5] =
    ["info/sparse-checkout", "logs/HEAD", "refs/bisect", "refs/rewritten", "refs/worktree"];
/// What ties a repository's folder to other worktrees and to submodules, which each get their own.
const TIES: [&str; 5] = ["commondir", "gitdir", "locked", "modules", "worktrees"];
/// Appended to the configuration, where the last value of a key counts.
const AT_HOME: &[u8] = b"\n[core]\n\tbare = false\n\tworktree = ..\n";

pub enum Content {
    Local(PathBuf),
    Text(Vec<u8>),
}

/// By the local path at which each belongs.
pub type Entries = BTreeMap<PathBuf, Content>;

/// The folder that has the `HEAD` and the index of the repository in `folder`.
pub fn git_folder(folder: &Path) -> Option<PathBuf> {
    let git = folder.join(".git");
    if git.is_dir() { git.canonicalize().ok() } else { follow(&git, "gitdir:") }
}

/// The folder that a file names after `prefix`, from the file's own folder.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = fs::read(file).ok()?;
    let target = OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii());
    file.parent()?.join(target).canonicalize().ok()
}

/// The `.git` of `folder`, if it has one. `source` is all that is being copied.
pub fn of(folder: &Path, source: &Path) -> Result<Entries> {
    let (home, mut entries) = (folder.join(".git"), Entries::new());
    if home.symlink_metadata().is_err() {
        return Ok(entries);
    }
    let Some(git) = git_folder(folder) else {
        note(&format!("berm: {} names a repository that is gone, and is not copied", home.display()));
        return Ok(entries);
    };
    if git == home {
        add_folder(&mut entries, &git, &home, |_| true)?;
    } else if is_copied_with(&git, &home, source) {
        return Ok([(home.clone(), Content::Local(home))].into());
    } else {
        bring_home(&mut entries, &git, &home)?;
    }
    if let Some(Content::Local(list)) = entries.remove(&home.join(ALTERNATES)) {
        add_borrowed_objects(&mut entries, &list, &home.join("objects"), ALTERNATES_DEPTH)?;
    }
    Ok(entries)
}

/// Whether the file `pointer` will still lead to `git` in the copy, as that of a usual submodule does.
fn is_copied_with(git: &Path, pointer: &Path, source: &Path) -> bool {
    let is_relative = fs::read(pointer).is_ok_and(|text| !text.starts_with(b"gitdir: /"));
    let in_a_git_folder = git.strip_prefix(source).is_ok_and(|inner| inner.iter().any(|name| name == ".git"));
    is_relative && in_a_git_folder && !git.join("commondir").exists()
}

fn bring_home(entries: &mut Entries, git: &Path, home: &Path) -> Result<()> {
    let is_among = |names: &[&str], path: &Path| names.iter().any(|name| path.starts_with(name));
    if let Some(common) = follow(&git.join("commondir"), "") {
        add_folder(entries, &common, home, |path| is_among(&SHARED, path) && !is_among(&NOT_SHARED, path))?;
    }
    add_folder(entries, git, home, |path| !is_among(&TIES, path))?;
    for config in ["config", "config.worktree"].map(|name| home.join(name)) {
        if let Some(Content::Local(local)) = entries.get(&config) {
            let text = fs::read(local).with_context(|| format!("cannot read {}", local.display()))?;
            entries.insert(config, Content::Text([&text, AT_HOME].concat()));
        }
    }
    Ok(())
}

/// `list` is a file that names other folders of objects, one on each line.
fn add_borrowed_objects(entries: &mut Entries, list: &Path, objects: &Path, depth: usize) -> Result<()> {
    let lines = fs::read_to_string(list).unwrap_or_default();
    for line in lines.lines().filter(|line| depth > 0 && !line.is_empty() && !line.starts_with('#')) {
        let lender = list.with_file_name("..").join(line);
        add_folder(entries, &lender, objects, |path| {
            !path.starts_with("info") && !path.ends_with("multi-pack-index")
        })?;
        add_borrowed_objects(entries, &lender.join("info/alternates"), objects, depth - 1)?;
    }
    Ok(())
}

/// Adds, as if it were in `place`, what `is_wanted` picks below `folder` by its path from there.
fn add_folder(
    entries: &mut Entries,
    folder: &Path,
    place: &Path,
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<()> {
    for entry in WalkBuilder::new(folder).standard_filters(false).build() {
        let local = entry?.into_path();
        let inner = local.strip_prefix(folder)?;
        if is_wanted(inner) {
            entries.insert(place.join(inner), Content::Local(local));
        }
    }
    Ok(())
}
