//! Merges an archive into the working folder. It is unpacked aside first, so that one that is
//! refused or does not fit changes nothing.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::STATE_DIR;
use berm_protocol::files::Refusal;
use berm_protocol::paths::{self, Access};
use berm_protocol::tarballs::{self, Entry};
use ignore::WalkBuilder;
use rustix::io::Errno;
use tar::EntryType;

use super::folder::{Folder, Owner, Staging, give};
use super::inheritance::Inheritance;
use super::{Workdir, errno};
use crate::wire::Wire;

pub const DEPTH_LIMIT: usize = 256;
const ENTRY_LIMIT: usize = 1_000_000;

#[derive(Clone, Copy)]
pub struct Rules {
    /// Whether what the archive lacks is deleted.
    pub replace: bool,
    /// Whether new files get the present time.
    pub touch: bool,
    /// Whether reserved names are left alone.
    pub guarded: bool,
}

struct Import<'a> {
    staged: &'a Folder,
    /// That of the working folder, which most entries keep.
    owner: Owner,
    rules: Rules,
    /// The folders that the archive names, each with its mode and time.
    folders: Vec<(PathBuf, u32, u64)>,
    entries: usize,
    files: u64,
}

impl Workdir {
    /// Returns how many files and links were taken.
    pub(super) fn import(&self, rules: Rules, wire: &mut Wire) -> Result<u64> {
        let (staging, owner) = (Staging::create()?, self.root.owner()?);
        // New folders take the owner of the one above, so the archive is unpacked below one of this owner.
        let staged = staging.0.provide("files".as_ref())?;
        give(&staged.0, owner, 0o700)?;
        let mut import = Import { staged: &staged, owner, rules, folders: Vec::new(), entries: 0, files: 0 };
        wire.ask_for_content()?;
        let unpacked = tarballs::decompress(wire)
            .and_then(|tar| tarballs::each_entry(tar, |path, entry| import.unpack(path, entry)));
        let unpacked =
            unpacked.and_then(|is_whole| is_whole.then_some(()).context("the archive ends too soon"));
        unpacked.map_err(|error| match errno(&error) {
            Some(Errno::NOSPC | Errno::DQUOT) => error,
            _ => Refusal::InvalidArchive.because(format!("Nothing was imported: {error:#}.")).into(),
        })?;
        import.check_losses(import.staged, &self.root, Path::new(""))?;
        let inheritance = Inheritance { now: SystemTime::now(), touches_new_files: rules.touch };
        import.merge(Some(import.staged), &self.root, Path::new(""), &inheritance)?;
        for (path, mode, modified) in &import.folders {
            if let Ok(folder) = self.root.below(path) {
                set_attributes(&folder.0, folder.owner()?, *mode, *modified)?;
            }
        }
        Ok(import.files)
    }

    pub(super) fn seed(&self, wire: &mut Wire) -> Result<u64> {
        let mark = Path::new(STATE_DIR).join("seeded");
        if mark.exists() {
            return Ok(0);
        }
        let files = self.import(Rules { replace: true, touch: false, guarded: false }, wire)?;
        File::create(mark)?;
        Ok(files)
    }
}

fn set_attributes(file: &File, owner: Owner, mode: u32, modified: u64) -> io::Result<()> {
    give(file, owner, mode)?;
    file.set_modified(UNIX_EPOCH + Duration::from_secs(modified.min(u32::MAX.into())))
}

fn is_folder(folder: &Folder, name: &OsStr) -> bool {
    folder.at(name).symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

fn plain(path: &[u8]) -> Result<PathBuf> {
    ensure!(
        !path.starts_with(b"/") && !paths::segments(path).any(|name| name == b".."),
        "it would leave the working folder"
    );
    ensure!(paths::segments(path).count() <= DEPTH_LIMIT, "it is over {DEPTH_LIMIT} folders deep");
    Ok(paths::segments(path).map(OsStr::from_bytes).collect())
}

impl Import<'_> {
    fn is_guarded(&self, path: &Path) -> bool {
        self.rules.guarded && paths::check_guards(path.as_os_str().as_bytes(), Access::Write).is_err()
    }

    fn unpack(&mut self, path: &[u8], entry: &mut Entry<impl Read>) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= ENTRY_LIMIT, "the archive has over {ENTRY_LIMIT} entries");
        let (is_folder, path) = (entry.header().entry_type().is_dir() || path.ends_with(b"/"), plain(path)?);
        let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|_| !self.is_guarded(&path))
        else {
            return Ok(());
        };
        let (mode, modified) = (entry.header().mode()?, entry.header().mtime().unwrap_or(0));
        let folder = self.staged.provide(if is_folder { &path } else { parent });
        let folder = folder.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::LOOP | Errno::NOTDIR) => anyhow::anyhow!("it lies below a link or a file"),
            _ => error.into(),
        })?;
        if is_folder {
            self.folders.push((path, mode, modified));
            return Ok(());
        }
        // Of two entries with one name, the later counts.
        let (staged, target) = (folder.at(name), entry.link_name_bytes().unwrap_or_default().into_owned());
        // tar stores a file that it was given twice as a hard link to itself.
        if entry.header().entry_type().is_hard_link() && plain(&target)? == path {
            return Ok(());
        }
        fs::remove_file(&staged).ok();
        match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = File::create_new(staged)?;
                ensure!(io::copy(entry, &mut file)? == entry.size(), "the archive ends too soon");
                set_attributes(&file, self.owner, mode, modified)?;
            }
            EntryType::Symlink => {
                symlink(OsStr::from_bytes(&target), &staged)?;
                lchown(staged, Some(self.owner.user), Some(self.owner.group))?;
            }
            EntryType::Link => {
                let target = plain(&target)?;
                let source =
                    target.parent().zip(target.file_name()).context("it is a hard link to nothing")?;
                let linked =
                    self.staged.below(source.0).and_then(|folder| fs::hard_link(folder.at(source.1), staged));
                linked.with_context(|| {
                    format!("it is a hard link to {}, which is not imported", target.display())
                })?;
            }
            other => bail!("it is a {other:?} entry, and only files, folders and links are taken"),
        }
        self.files += 1;
        Ok(())
    }

    /// Only a replacing import puts a file in the place of a folder, or the reverse, and no import
    /// takes a reserved name away.
    fn check_losses(&self, staged: &Folder, target: &Folder, prefix: &Path) -> Result<()> {
        for name in staged.names()? {
            let (path, Ok(present)) = (prefix.join(&name), target.at(&name).symlink_metadata()) else {
                continue;
            };
            let lost = match (is_folder(staged, &name), present.is_dir()) {
                (true, true) => {
                    self.check_losses(&staged.below(name.as_ref())?, &target.below(name.as_ref())?, &path)?;
                    None
                }
                (true, false) if present.is_file() && !self.rules.replace => {
                    Some("a file with a folder".into())
                }
                (false, true) => {
                    let within = WalkBuilder::new(target.at(&name)).standard_filters(false).build().flatten();
                    let mut guarded =
                        within.take_while(|_| self.rules.guarded).map(|found| found.file_name().to_owned());
                    match guarded.find(|name| paths::is_reserved(name.as_bytes())) {
                        Some(held) => Some(format!("a folder that holds `{}`", held.display())),
                        None => (!self.rules.replace).then(|| "a folder with a file".into()),
                    }
                }
                _ => None,
            };
            if let Some(lost) = lost {
                let cause = format!("Nothing was imported: `{}` would replace {lost}.", path.display());
                bail!(Refusal::InvalidArchive.because(cause));
            }
        }
        Ok(())
    }

    /// Without `staged`, this only removes what a replacing import does not keep.
    fn merge(
        &self,
        staged: Option<&Folder>,
        target: &Folder,
        prefix: &Path,
        inheritance: &Inheritance,
    ) -> Result<()> {
        let incoming = staged.map(Folder::names).transpose()?.unwrap_or_default();
        let present = if self.rules.replace { target.names()? } else { Vec::new() };
        for name in present
            .iter()
            .filter(|name| incoming.binary_search(name).is_err() && !self.is_guarded(&prefix.join(name)))
        {
            if is_folder(target, name) {
                self.merge(None, &target.below(name.as_ref())?, &prefix.join(name), inheritance)?;
                // It stays if it holds a reserved name.
                fs::remove_dir(target.at(name)).ok();
            } else {
                fs::remove_file(target.at(name))?;
            }
        }
        for (staged, name) in staged.into_iter().cycle().zip(&incoming) {
            let path = prefix.join(name);
            match (is_folder(staged, name), is_folder(target, name)) {
                (true, true) => self.merge(
                    Some(&staged.below(name.as_ref())?),
                    &target.below(name.as_ref())?,
                    &path,
                    inheritance,
                )?,
                (false, true) if self.rules.guarded && Path::new(paths::READ_ONLY).starts_with(&path) => {}
                (brings_folder, replaces_folder) => {
                    inheritance.apply(staged, target, name)?;
                    // A rename replaces only a file by a file.
                    if replaces_folder {
                        fs::remove_dir_all(target.at(name))?;
                    } else if brings_folder {
                        fs::remove_file(target.at(name)).ok();
                    }
                    fs::rename(staged.at(name), target.at(name))?;
                }
            }
        }
        Ok(())
    }
}
