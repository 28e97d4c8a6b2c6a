//! Local files as an archive for a guest.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berm_protocol::paths::is_reserved;
use clap::Args;
use ignore::WalkBuilder;

use super::history::{self, Content, Entries};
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
    if *all {
        return Ok(paths);
    }
    // A submodule has an index of its own.
    let nested = paths.iter().filter(|path| *path != source && has_repository(path)).cloned();
    for root in Vec::from_iter(repository.map(PathBuf::from).into_iter().chain(nested)) {
        let tracked = berm_repositories::tracked_files(&root);
        let tracked = tracked.with_context(|| {
            format!("the Git index of {} cannot be read; --all does without", root.display())
        })?;
        paths.extend(tracked.into_iter().filter(|path| path.starts_with(source) && is_in_place(path)));
    }
    Ok(paths)
}

fn has_repository(folder: &Path) -> bool {
    !folder.is_symlink() && history::git_folder(folder).is_some_and(|git| git.join("HEAD").exists())
}

/// Whether the file exists, and no link leads to its folder.
fn is_in_place(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
        && path.parent().is_some_and(|folder| folder.canonicalize().is_ok_and(|real| real == folder))
}

/// The same files give the same bytes, so that a retry is the same request.
fn write(kind: &Kind, source: &Path, name: &Path, entries: Entries) -> Result<File> {
    let (mut builder, mut reserved) =
        (tar::Builder::new(zstd::Encoder::new(tempfile::tempfile()?, 1)?), BTreeSet::new());
    builder.follow_symlinks(false);
    builder.sparse(false);
    let bar = progress("{spinner} {msg} {wide_bar} {human_pos}/{human_len}", "Packing", entries.len() as u64);
    for (place, content) in bar.wrap_iter(entries.iter()) {
        let path = name.join(place.strip_prefix(source)?);
        let local = match content {
            Content::Local(local) => local,
            Content::Text(text) => {
                let mut header = tar::Header::new_gnu();
                header.set_mode(0o644);
                header.set_size(text.len() as u64);
                builder.append_data(&mut header, path, &**text)?;
                continue;
            }
        };
        let unreadable = || format!("cannot read {}", local.display());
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
        let (paths, mut entries) = (chosen(&source, choice)?, Entries::new());
        for folder in paths.iter().filter(|path| with_history && !path.is_symlink()) {
            entries.extend(history::of(folder, &source)?);
        }
        entries.extend(paths.into_iter().map(|path| (path.clone(), Content::Local(path))));
        write(kind, &source, name, entries)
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
