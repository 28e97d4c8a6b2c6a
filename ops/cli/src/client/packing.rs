//! Local files as an archive for a guest.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berm_guest::paths::is_reserved;
use clap::Args;
use ignore::WalkBuilder;

use super::printing::{note, progress};
use super::sandboxes::Kind;

const NAMED_IN_A_NOTE: usize = 10;

#[derive(Args)]
pub struct Choice {
    /// Also take what Git ignores
    #[arg(long)]
    all: bool,
}

fn walk(walker: &WalkBuilder) -> Result<BTreeSet<PathBuf>> {
    walker.build().map(|entry| Ok(entry?.into_path())).collect()
}

/// `source` and what is below it, less every `.git`.
fn chosen(source: &Path, Choice { all }: &Choice) -> Result<BTreeSet<PathBuf>> {
    let repository = source.ancestors().find(|folder| folder.join(".git").exists());
    let mut walker = WalkBuilder::new(source);
    walker.standard_filters(!all).hidden(false).ignore(false).require_git(repository.is_some());
    // Only inside a repository do the rules of folders above apply.
    let mut paths =
        walk(walker.parents(!all && repository.is_some()).filter_entry(|entry| entry.file_name() != ".git"))?;
    if let Some(root) = repository.filter(|_| !all) {
        let tracked = berm_repositories::tracked_files(root)
            .context("its Git index cannot be read; --all does without")?;
        let is_in_place = |path: &Path| {
            path.parent().is_some_and(|folder| folder.canonicalize().is_ok_and(|real| real == folder))
        };
        paths.extend(
            tracked.into_iter().filter(|path| {
                path.starts_with(source) && path.symlink_metadata().is_ok() && is_in_place(path)
            }),
        );
    }
    Ok(paths)
}

/// The whole `.git` of each of these folders, unless it only points to one that stays behind.
fn histories(source: &Path, paths: &BTreeSet<PathBuf>) -> Result<BTreeSet<PathBuf>> {
    let mut found = BTreeSet::new();
    for git in paths
        .iter()
        .filter(|path| !path.is_symlink())
        .map(|path| path.join(".git"))
        .filter(|git| git.exists())
    {
        let pointer = fs::read_to_string(&git).unwrap_or_default();
        let target = Path::new(pointer.trim_start_matches("gitdir:").trim());
        let real = git.with_file_name(target).canonicalize();
        if git.is_dir() || target.is_relative() && real.is_ok_and(|real| real.starts_with(source)) {
            found.extend(walk(WalkBuilder::new(git).standard_filters(false))?);
        } else {
            note(&format!(
                "berm: the history of {} is kept elsewhere, and is not copied",
                git.with_file_name("").display()
            ));
        }
    }
    Ok(found)
}

/// The same files give the same bytes, so that a retry is the same request.
fn write(kind: &Kind, source: &Path, name: &Path, paths: BTreeSet<PathBuf>) -> Result<File> {
    let (mut builder, mut reserved) =
        (tar::Builder::new(zstd::Encoder::new(tempfile::tempfile()?, 1)?), BTreeSet::new());
    builder.follow_symlinks(false);
    builder.sparse(false);
    let bar = progress("{spinner} {msg} {wide_bar} {human_pos}/{human_len}", "Packing", paths.len() as u64);
    for local in bar.wrap_iter(paths.iter()) {
        let (path, unreadable) =
            (name.join(local.strip_prefix(source)?), || format!("cannot read {}", local.display()));
        let (path, found) = (PathBuf::from_iter(&path), local.symlink_metadata().with_context(unreadable)?);
        match path.iter().position(|name| kind.reserves_names && is_reserved(name.as_bytes())) {
            Some(at) => {
                reserved.insert(PathBuf::from_iter(path.iter().take(at + 1)).display().to_string());
            }
            None if path.as_os_str().is_empty()
                || !(found.is_file() || found.is_dir() || found.is_symlink()) => {}
            None => builder.append_path_with_name(local, path).with_context(unreadable)?,
        }
    }
    if !reserved.is_empty() {
        let more = if reserved.len() > NAMED_IN_A_NOTE { ", and more" } else { "" };
        let named = Vec::from_iter(reserved.into_iter().take(NAMED_IN_A_NOTE)).join(", ");
        note(&format!("berm: left out, because an App reserves their names: {named}{more}"));
    }
    Ok(builder.into_inner()?.finish()?)
}

fn pack(kind: &Kind, local: &Path, name: &Path, choice: &Choice, with_history: bool) -> Result<File> {
    let packing = || {
        let source = local.canonicalize()?;
        let mut paths = chosen(&source, choice)?;
        if with_history {
            paths.extend(histories(&source, &paths)?);
        }
        write(kind, &source, name, paths)
    };
    packing().with_context(|| format!("cannot pack {}", local.display()))
}

/// To be merged in as `name`. It has no `.git`, which would overwrite the commits made there.
pub fn files(kind: &Kind, local: &Path, name: &Path, choice: &Choice) -> Result<File> {
    pack(kind, local, name, choice, false)
}

/// As the working folder of a new sandbox. An App has a history of its own.
pub fn project(kind: &Kind, local: &Path, choice: &Choice) -> Result<File> {
    ensure!(local.is_dir(), "{} is not a folder", local.display());
    pack(kind, local, "".as_ref(), choice, !kind.reserves_names)
}
