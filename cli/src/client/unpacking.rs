//! A guest's archive as local files.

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

/// Copies what is at `name` in an archive from a guest to the place that `target` gives for a folder
/// (true) or a file. All is unpacked aside first, so a bad archive changes nothing. Returns how many
/// files and links there are.
///
/// A `.git` below `name` is left out: it would overwrite local commits, and could bring hooks.
pub fn unpack(archive: impl Read, name: &Path, target: impl Fn(bool) -> PathBuf) -> Result<u64> {
    let real = |path: PathBuf| fs::canonicalize(&path).or_else(|_| std::path::absolute(path));
    let folder = real(target(true))?;
    let near = folder.ancestors().find(|folder| folder.is_dir()).context("it has no folder")?;
    let aside = tempfile::Builder::new().prefix(".berm-").tempdir_in(near);
    let aside = aside.with_context(|| format!("cannot write in {}", near.display()))?;
    let root = aside.path().join("files");
    let (files, unpacked) = (unpack_into(archive, name, &root)?, root.join(name));
    // No link of the guest's may be on the way to it.
    ensure!(
        !name.ancestors().skip(1).any(|above| root.join(above).is_symlink()),
        "the archive has a link above {}",
        name.display()
    );
    let target =
        real(target(unpacked.symlink_metadata().context("the archive lacks what was asked for")?.is_dir()))?;
    merge(&unpacked, &target, &|_, _| Ok(()))?;
    target.parent().map(fs::create_dir_all).transpose()?;
    let now = SystemTime::now();
    merge(&unpacked, &target, &|from, to| set_times(from, to, now).and_then(|()| fs::rename(from, to)))
        .map(|()| files)
}

/// Gives a file that is about to replace `present` the time of that if nothing changes, and else `now`.
fn set_times(unpacked: &Path, present: &Path, now: SystemTime) -> io::Result<()> {
    let kind = unpacked.symlink_metadata()?.file_type();
    if kind.is_dir() {
        return fs::read_dir(unpacked)?.try_for_each(|entry| {
            let name = entry?.file_name();
            set_times(&unpacked.join(&name), &present.join(&name), now)
        });
    }
    // A file whose mode lets nobody read it keeps the archive's time.
    let Some(file) = kind.is_file().then(|| File::open(unpacked).ok()).flatten() else { return Ok(()) };
    let old =
        present.symlink_metadata().is_ok_and(|old| old.is_file()).then(|| File::open(present).ok()).flatten();
    match old {
        Some(old) if have_same_content(&old, &file)? => file.set_modified(old.metadata()?.modified()?),
        _ => file.set_modified(now),
    }
}

/// Links are made last, and only in real folders, so that nothing is written through one.
fn unpack_into(archive: impl Read, name: &Path, root: &Path) -> Result<u64> {
    let (mut files, mut links) = (0, Vec::new());
    fs::create_dir(root)?;
    let is_whole = tarballs::each_entry(tarballs::decompress(archive)?, |path, entry| {
        let path = Path::new(OsStr::from_bytes(path));
        ensure!(
            path.components().all(|part| matches!(part, Component::Normal(_))),
            "it would leave the folder"
        );
        if path.strip_prefix(name).unwrap_or(path).iter().any(|part| part.eq_ignore_ascii_case(".git")) {
            return Ok(());
        }
        let path = root.join(path);
        path.parent().map(fs::create_dir_all).transpose()?;
        match entry.header().entry_type() {
            EntryType::Directory => {
                return Ok(DirBuilder::new()
                    .recursive(true)
                    .mode(entry.header().mode()? & 0o777 | 0o700)
                    .create(path)?);
            }
            EntryType::Regular => drop(entry.unpack(path)?),
            EntryType::Symlink => {
                links.push((entry.link_name()?.context("it leads nowhere")?.into_owned(), path))
            }
            _ => bail!("it is no file, folder or link"),
        }
        files += 1;
        Ok(())
    })?;
    ensure!(is_whole, "the archive ends too soon");
    links
        .iter()
        .try_for_each(|(to, path)| symlink(to, path))
        .context("the archive has two things at one path")?;
    Ok(files)
}

/// Follows no link on either side, and never puts a file in the place of a folder, or the reverse.
fn merge(from: &Path, to: &Path, place: &impl Fn(&Path, &Path) -> io::Result<()>) -> Result<()> {
    match (from.symlink_metadata()?.is_dir(), to.symlink_metadata().ok().map(|found| found.is_dir())) {
        (true, Some(true)) => fs::read_dir(from)?
            .collect::<io::Result<Vec<_>>>()?
            .iter()
            .try_for_each(|entry| merge(&entry.path(), &to.join(entry.file_name()), place)),
        (is_folder, found) => {
            ensure!(
                found.is_none_or(|found| found == is_folder),
                "{} is a folder on one side only",
                to.display()
            );
            place(from, to).with_context(|| format!("cannot write {}", to.display()))
        }
    }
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
