//! Unpacks an untrusted archive from a sandbox into local files.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::files::have_same_content;
use berm_protocol::tarballs;
use tar::EntryType;

#[derive(Clone, Copy, PartialEq)]
pub enum EntryKind {
    Folder,
    /// A regular file or a symbolic link.
    File,
}

/// Copies the archive's entry `name` to the path that `destination` returns for that kind of entry.
/// Everything is unpacked into a staging folder first, so a bad archive changes nothing. Returns the
/// number of files and links.
///
/// A `.git` below `name` is left out: it would overwrite local commits, and could install hooks.
pub fn unpack(archive: impl Read, name: &Path, destination: impl Fn(EntryKind) -> PathBuf) -> Result<u64> {
    let resolve = |path: PathBuf| fs::canonicalize(&path).or_else(|_| std::path::absolute(path));
    // Stage close to the destination, because a rename cannot cross filesystems.
    let folder = resolve(destination(EntryKind::Folder))?;
    let nearest = folder.ancestors().find(|folder| folder.is_dir()).context("it has no folder")?;
    let staging = tempfile::Builder::new()
        .prefix(".berm-")
        .tempdir_in(nearest)
        .with_context(|| format!("cannot write in {}", nearest.display()))?;
    let root = staging.path().join("files");
    let file_count = unpack_into(archive, name, &root)?;

    // A link from the archive among the parents of `name` could lead out of the staging folder.
    let has_linked_parent = name.ancestors().skip(1).any(|parent| root.join(parent).is_symlink());
    ensure!(!has_linked_parent, "the archive has a link above {}", name.display());
    let staged = root.join(name);
    let metadata = staged.symlink_metadata().context("the archive lacks what was asked for")?;
    let kind = if metadata.is_dir() { EntryKind::Folder } else { EntryKind::File };
    let target = resolve(destination(kind))?;

    // A dry run finds conflicts before anything is moved.
    merge(&staged, &target, &|_, _| Ok(()))?;
    if let Some(parent) = target.parent() {
        fs::create_dir_all(parent)?;
    }
    let now = SystemTime::now();
    merge(&staged, &target, &|from, to| {
        set_times(from, to, now)?;
        fs::rename(from, to)
    })?;
    Ok(file_count)
}

/// Sets the modification time of each file in `staged`: to the time of the file that it replaces in
/// `existing` if their content is the same, and otherwise to `now`.
fn set_times(staged: &Path, existing: &Path, now: SystemTime) -> io::Result<()> {
    let file_type = staged.symlink_metadata()?.file_type();
    if file_type.is_dir() {
        for entry in fs::read_dir(staged)? {
            let name = entry?.file_name();
            set_times(&staged.join(&name), &existing.join(&name), now)?;
        }
        return Ok(());
    }
    if !file_type.is_file() {
        return Ok(());
    }
    // A file that its mode makes unreadable keeps the time from the archive.
    let Ok(file) = File::open(staged) else { return Ok(()) };
    if existing.symlink_metadata().is_ok_and(|old| old.is_file())
        && let Ok(old) = File::open(existing)
        && have_same_content(&old, &file)?
    {
        return file.set_modified(old.metadata()?.modified()?);
    }
    file.set_modified(now)
}

/// Creates links last, and only in real folders, so that nothing is written through a link.
fn unpack_into(archive: impl Read, name: &Path, root: &Path) -> Result<u64> {
    let mut files = 0;
    let mut links = Vec::new();
    fs::create_dir(root)?;
    let is_complete = tarballs::each_entry(tarballs::decompress(archive)?, |path, entry| {
        let path = Path::new(OsStr::from_bytes(path));
        ensure!(
            path.components().all(|part| matches!(part, Component::Normal(_))),
            "it would leave the folder"
        );
        if path.strip_prefix(name).unwrap_or(path).iter().any(|part| part.eq_ignore_ascii_case(".git")) {
            return Ok(());
        }
        let path = root.join(path);
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        match entry.header().entry_type() {
            EntryType::Directory => {
                let mode = (entry.header().mode()? & 0o777) | 0o700;
                DirBuilder::new().recursive(true).mode(mode).create(path)?;
                return Ok(());
            }
            EntryType::Regular => {
                entry.unpack(path)?;
            }
            EntryType::Symlink => {
                let link_target = entry.link_name()?.context("it leads nowhere")?.into_owned();
                links.push((link_target, path));
            }
            _ => bail!("it is no file, folder or link"),
        }
        files += 1;
        Ok(())
    })?;
    ensure!(is_complete, "the archive ends too soon");
    for (link_target, path) in links {
        symlink(link_target, path).context("the archive has two things at one path")?;
    }
    Ok(files)
}

/// Descends into the folders that exist on both sides, and calls `move_entry` for everything else. Follows
/// no link on either side, and never replaces a folder with a file or a file with a folder.
fn merge(from: &Path, to: &Path, move_entry: &impl Fn(&Path, &Path) -> io::Result<()>) -> Result<()> {
    let is_folder = from.symlink_metadata()?.is_dir();
    if let Ok(existing) = to.symlink_metadata() {
        ensure!(existing.is_dir() == is_folder, "{} is a folder on one side only", to.display());
        if is_folder {
            // List the folder first, because moving entries changes it.
            let entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
            for entry in entries {
                merge(&entry.path(), &to.join(entry.file_name()), move_entry)?;
            }
            return Ok(());
        }
    }
    move_entry(from, to).with_context(|| format!("cannot write {}", to.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(entries: &[(&str, EntryType, &Path)]) -> io::Cursor<Vec<u8>> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, kind, link) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(link.as_os_str().as_bytes()).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o755);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        io::Cursor::new(builder.into_inner().unwrap())
    }

    #[test]
    fn a_guests_archive_writes_nothing_outside_its_target_and_nothing_at_all_if_it_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let [target, outside] = ["target", "outside"].map(|name| folder.path().join(name));
        [&target, &outside].iter().for_each(|folder| fs::create_dir(folder).unwrap());
        symlink(&outside, target.join("old-link")).unwrap();
        let file = |name| (name, EntryType::Regular, Path::new(""));
        for entries in [
            [file("first"), file("../outside/x")],
            [("link", EntryType::Symlink, &outside), file("link/x")],
            [file("first"), file("old-link/x")],
            [file("first"), ("hard", EntryType::Link, Path::new("first"))],
        ] {
            assert!(unpack(archive(&entries), Path::new(""), |_| target.clone()).is_err(), "{entries:?}");
            assert_eq!([&target, &outside].map(|folder| fs::read_dir(folder).unwrap().count()), [1, 0]);
        }
    }
}
