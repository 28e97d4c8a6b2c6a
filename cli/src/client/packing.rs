//! Packs local files into an archive for a sandbox.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berm_protocol::paths::is_reserved;
use clap::Args;
use ignore::WalkBuilder;

use super::git_dir::{self, Content, Entries};
use super::printing::{note, progress_bar};
use super::sandboxes::Kind;

/// How many skipped paths a warning lists.
const MAX_PATHS_IN_WARNING: usize = 10;

#[derive(Args)]
pub struct FileFilter {
    /// Also copy the files that Git ignores
    #[arg(long)]
    all: bool,
}

fn walk(walker: &WalkBuilder) -> Result<BTreeSet<PathBuf>> {
    walker.build().map(|entry| Ok(entry?.into_path())).collect()
}

/// Lists `source` and the paths below it, except every `.git` and, without `--all`, what Git ignores.
fn select_paths(source: &Path, FileFilter { all }: &FileFilter) -> Result<BTreeSet<PathBuf>> {
    let repository = source.ancestors().find(|folder| folder.join(".git").exists());
    let mut walker = WalkBuilder::new(source);
    walker.standard_filters(!all).hidden(false).ignore(false).require_git(repository.is_some());
    // The ignore rules of parent folders apply only inside a repository.
    walker.parents(!all && repository.is_some());
    walker.filter_entry(|entry| entry.file_name() != ".git");
    let mut paths = walk(&walker)?;
    if *all {
        return Ok(paths);
    }
    // Add the files that Git tracks although an ignore rule matches them. Each submodule has its own index.
    let nested = paths.iter().filter(|path| *path != source && has_repository(path)).cloned();
    let roots: Vec<_> = repository.map(PathBuf::from).into_iter().chain(nested).collect();
    for root in roots {
        let tracked = berm_repositories::tracked_files(&root);
        let tracked = tracked.with_context(|| {
            format!("the Git index of {} cannot be read; --all does without", root.display())
        })?;
        paths.extend(
            tracked
                .into_iter()
                .filter(|path| path.starts_with(source) && exists_without_symlinked_parent(path)),
        );
    }
    Ok(paths)
}

fn has_repository(folder: &Path) -> bool {
    !folder.is_symlink() && git_dir::git_folder(folder).is_some_and(|git| git.join("HEAD").exists())
}

fn exists_without_symlinked_parent(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
        && path.parent().is_some_and(|folder| folder.canonicalize().is_ok_and(|real| real == folder))
}

/// Writes a compressed tar archive in which `source` is called `name`. The same files always give the same
/// bytes, so that the API sees a repeated upload as the same request.
fn write_archive(kind: &Kind, source: &Path, name: &Path, entries: Entries) -> Result<File> {
    let mut builder = tar::Builder::new(zstd::Encoder::new(tempfile::tempfile()?, 1)?);
    builder.follow_symlinks(false);
    builder.sparse(false);
    let mut reserved = BTreeSet::new();
    let bar =
        progress_bar("{spinner} {msg} {wide_bar} {human_pos}/{human_len}", "Packing", entries.len() as u64);
    for (location, content) in bar.wrap_iter(entries.iter()) {
        let path = name.join(location.strip_prefix(source)?);
        let local = match content {
            Content::Local(local) => local,
            Content::Text(text) => {
                let mut header = tar::Header::new_gnu();
                header.set_mode(0o644);
                header.set_size(text.len() as u64);
                builder.append_data(&mut header, path, text.as_slice())?;
                continue;
            }
        };
        let unreadable = || format!("cannot read {}", local.display());
        // Joining an empty path leaves a trailing slash, which this removes.
        let path = PathBuf::from_iter(&path);
        let metadata = local.symlink_metadata().with_context(unreadable)?;
        let is_supported = metadata.is_file() || metadata.is_dir() || metadata.is_symlink();
        if let Some(prefix) = reserved_prefix(kind, &path) {
            reserved.insert(prefix.display().to_string());
        } else if is_supported && !path.as_os_str().is_empty() {
            builder.append_path_with_name(local, path).with_context(unreadable)?;
        }
    }
    if !reserved.is_empty() {
        let more = if reserved.len() > MAX_PATHS_IN_WARNING { ", and more" } else { "" };
        let listed = Vec::from_iter(reserved.into_iter().take(MAX_PATHS_IN_WARNING)).join(", ");
        note(&format!("berm: left out, because an App reserves their names: {listed}{more}"));
    }
    Ok(builder.into_inner()?.finish()?)
}

/// The start of `path`, up to and including the first name that this kind of sandbox reserves.
fn reserved_prefix(kind: &Kind, path: &Path) -> Option<PathBuf> {
    let position = path.iter().position(|name| kind.reserves_names && is_reserved(name.as_bytes()))?;
    Some(path.iter().take(position + 1).collect())
}

#[derive(PartialEq)]
enum GitHistory {
    Include,
    Exclude,
}

fn pack(kind: &Kind, local: &Path, name: &Path, filter: &FileFilter, history: GitHistory) -> Result<File> {
    let try_pack = || {
        let source = local.canonicalize()?;
        let paths = select_paths(&source, filter)?;
        let mut entries = Entries::new();
        if history == GitHistory::Include {
            for folder in paths.iter().filter(|path| !path.is_symlink()) {
                entries.extend(git_dir::collect(folder, &source)?);
            }
        }
        entries.extend(paths.into_iter().map(|path| (path.clone(), Content::Local(path))));
        write_archive(kind, &source, name, entries)
    };
    try_pack().with_context(|| format!("cannot pack {}", local.display()))
}

/// Packs a file or folder to be merged into a sandbox at `name`. `.git` is left out, because it would
/// overwrite the commits made in the sandbox.
pub fn pack_files(kind: &Kind, local: &Path, name: &Path, filter: &FileFilter) -> Result<File> {
    pack(kind, local, name, filter, GitHistory::Exclude)
}

/// Packs a folder as the working folder of a new sandbox. An App gets no `.git`, because it has its own.
pub fn pack_project(kind: &Kind, local: &Path, filter: &FileFilter) -> Result<File> {
    ensure!(local.is_dir(), "{} is not a folder", local.display());
    let history = if kind.reserves_names { GitHistory::Exclude } else { GitHistory::Include };
    pack(kind, local, "".as_ref(), filter, history)
}
