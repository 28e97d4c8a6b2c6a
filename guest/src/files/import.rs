//! Merges an archive into the working folder. The archive is unpacked into the staging folder first, so that
//! an archive that is refused or does not fit changes nothing.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::STATE_DIR;
use berm_protocol::files::RefusalKind;
use berm_protocol::paths::{self, Access};
use berm_protocol::tarballs::{self, Entry};
use ignore::WalkBuilder;
use rustix::io::Errno;
use tar::EntryType;

use super::folder::{Folder, Owner, Staging, set_owner_and_mode};
use super::import_attributes::ImportAttributes;
use super::{Workdir, errno};
use crate::blocking_channel::BlockingChannel;

pub const DEPTH_LIMIT: usize = 256;
const ENTRY_LIMIT: usize = 1_000_000;

#[derive(Clone, Copy)]
pub struct ImportOptions {
    /// Whether existing paths that the archive lacks are deleted.
    pub replace: bool,
    /// Whether new files get the current time.
    pub touch: bool,
    /// Whether reserved names are left alone.
    pub has_reserved_paths: bool,
}

/// A folder that the archive names. Its mode and time are applied after the merge.
struct ArchivedFolder {
    path: PathBuf,
    mode: u32,
    /// Seconds since the Unix epoch.
    modified: u64,
}

struct Import<'a> {
    staged: &'a Folder,
    /// The owner of the working folder, which most entries keep.
    owner: Owner,
    options: ImportOptions,
    /// Whether the archive's paths are from the root of the filesystem.
    is_into_root: bool,
    folders: Vec<ArchivedFolder>,
    entries: usize,
    files: u64,
}

impl Workdir {
    /// Returns how many files and links were imported.
    pub(super) fn import(&self, options: ImportOptions, channel: &mut BlockingChannel) -> Result<u64> {
        let staging = Staging::create()?;
        let owner = self.root.owner()?;
        // A new folder takes its parent's owner, so unpack into a folder that `owner` owns.
        let staged = staging.0.create_subfolder("files".as_ref())?;
        set_owner_and_mode(&staged.0, owner, 0o700)?;
        let mut import = Import {
            staged: &staged,
            owner,
            options,
            is_into_root: self.is_root(),
            folders: Vec::new(),
            entries: 0,
            files: 0,
        };
        channel.request_content()?;
        let unpacked = tarballs::decompress(channel)
            .and_then(|tar| tarballs::each_entry(tar, |path, entry| import.unpack(path, entry)));
        let unpacked =
            unpacked.and_then(|is_complete| is_complete.then_some(()).context("the archive ends too soon"));
        unpacked.map_err(|error| match errno(&error) {
            Some(Errno::NOSPC | Errno::DQUOT) => error,
            _ => RefusalKind::InvalidArchive.because(format!("Nothing was imported: {error:#}.")).into(),
        })?;
        import.check_conflicts(import.staged, &self.root, Path::new(""))?;
        if self.is_root() {
            // A folder that exists, such as /tmp, keeps its mode.
            import.folders.retain(|folder| self.root.subfolder(&folder.path).is_err());
        }
        let attributes = ImportAttributes { now: SystemTime::now(), touches_new_files: options.touch };
        import.merge(Some(import.staged), &self.root, Path::new(""), &attributes)?;
        for ArchivedFolder { path, mode, modified } in &import.folders {
            if let Ok(folder) = self.root.subfolder(path) {
                set_attributes(&folder.0, folder.owner()?, *mode, *modified)?;
            }
        }
        Ok(import.files)
    }

    /// Imports a template, including reserved names, unless the volume has been seeded before.
    pub(super) fn seed(&self, channel: &mut BlockingChannel) -> Result<u64> {
        let marker = Path::new(STATE_DIR).join("seeded");
        if marker.exists() {
            return Ok(0);
        }
        let files =
            self.import(ImportOptions { replace: true, touch: false, has_reserved_paths: false }, channel)?;
        File::create(marker)?;
        Ok(files)
    }
}

fn set_attributes(file: &File, owner: Owner, mode: u32, modified: u64) -> io::Result<()> {
    set_owner_and_mode(file, owner, mode)?;
    file.set_modified(UNIX_EPOCH + Duration::from_secs(modified.min(u32::MAX.into())))
}

fn is_folder(folder: &Folder, name: &OsStr) -> bool {
    folder.entry_path(name).symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// Normalizes a path from the archive. Refuses a path that is absolute, contains `..` or is too deep.
fn relative_path(path: &[u8]) -> Result<PathBuf> {
    ensure!(
        !path.starts_with(b"/") && !paths::segments(path).any(|name| name == b".."),
        "it would leave the working folder"
    );
    ensure!(paths::segments(path).count() <= DEPTH_LIMIT, "it is over {DEPTH_LIMIT} folders deep");
    Ok(paths::segments(path).map(OsStr::from_bytes).collect())
}

impl Import<'_> {
    fn is_guarded(&self, path: &Path) -> bool {
        self.options.has_reserved_paths
            && paths::check_reserved(path.as_os_str().as_bytes(), Access::Write).is_err()
    }

    fn unpack(&mut self, path: &[u8], entry: &mut Entry<impl Read>) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= ENTRY_LIMIT, "the archive has over {ENTRY_LIMIT} entries");
        let is_folder = entry.header().entry_type().is_dir() || path.ends_with(b"/");
        let path = relative_path(path)?;
        let is_unserved = self.is_into_root && super::is_unserved(&Path::new("/").join(&path));
        ensure!(!is_unserved, "only a command reaches /dev, /proc, /run and /sys");
        let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|_| !self.is_guarded(&path))
        else {
            return Ok(());
        };
        let mode = entry.header().mode()?;
        let modified = entry.header().mtime().unwrap_or(0);
        let folder = self.staged.create_subfolder(if is_folder { &path } else { parent });
        let folder = folder.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::LOOP | Errno::NOTDIR) => anyhow::anyhow!("it lies below a link or a file"),
            _ => error.into(),
        })?;
        if is_folder {
            self.folders.push(ArchivedFolder { path, mode, modified });
            return Ok(());
        }
        let staged = folder.entry_path(name);
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        // tar stores a file that it was given twice as a hard link to itself.
        if entry.header().entry_type().is_hard_link() && relative_path(&target)? == path {
            return Ok(());
        }
        // If two entries have the same name, the later entry wins.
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
                let target = relative_path(&target)?;
                let (source_parent, source_name) =
                    target.parent().zip(target.file_name()).context("it is a hard link to nothing")?;
                let linked = self
                    .staged
                    .subfolder(source_parent)
                    .and_then(|folder| fs::hard_link(folder.entry_path(source_name), staged));
                linked.with_context(|| {
                    format!("it is a hard link to {}, which is not imported", target.display())
                })?;
            }
            other => bail!("it is a {other:?} entry, and only files, folders and links are taken"),
        }
        self.files += 1;
        Ok(())
    }

    /// Refuses an import that would remove a reserved name. Unless `replace` is set, also refuses to put a
    /// file in the place of a folder, or the reverse.
    fn check_conflicts(&self, staged: &Folder, target: &Folder, prefix: &Path) -> Result<()> {
        for name in staged.names()? {
            let path = prefix.join(&name);
            let Ok(present) = target.entry_path(&name).symlink_metadata() else { continue };
            let lost = match (is_folder(staged, &name), present.is_dir()) {
                (true, true) => {
                    self.check_conflicts(
                        &staged.subfolder(name.as_ref())?,
                        &target.subfolder(name.as_ref())?,
                        &path,
                    )?;
                    None
                }
                (true, false) if present.is_file() && !self.options.replace => {
                    Some("a file with a folder".into())
                }
                // A system's links, such as /bin and /lib, must stay.
                (true, false) if present.is_symlink() && self.is_into_root => {
                    Some("a link with a folder. Name the folder that the link leads to".into())
                }
                (false, true) => {
                    let within =
                        WalkBuilder::new(target.entry_path(&name)).standard_filters(false).build().flatten();
                    let mut names_below = within
                        .take_while(|_| self.options.has_reserved_paths)
                        .map(|found| found.file_name().to_owned());
                    match names_below.find(|name| paths::is_reserved(name.as_bytes())) {
                        Some(held) => Some(format!("a folder that holds `{}`", held.display())),
                        None => (!self.options.replace).then(|| "a folder with a file".into()),
                    }
                }
                _ => None,
            };
            if let Some(lost) = lost {
                let cause = format!("Nothing was imported: `{}` would replace {lost}.", path.display());
                bail!(RefusalKind::InvalidArchive.because(cause));
            }
        }
        Ok(())
    }

    /// Moves the entries of `staged` into `target`. A replacing import first removes the entries that
    /// `staged` lacks. Without `staged`, only that removal happens.
    fn merge(
        &self,
        staged: Option<&Folder>,
        target: &Folder,
        prefix: &Path,
        attributes: &ImportAttributes,
    ) -> Result<()> {
        let incoming = staged.map(Folder::names).transpose()?.unwrap_or_default();
        let present = if self.options.replace { target.names()? } else { Vec::new() };
        for name in present
            .iter()
            .filter(|name| incoming.binary_search(name).is_err() && !self.is_guarded(&prefix.join(name)))
        {
            if is_folder(target, name) {
                self.merge(None, &target.subfolder(name.as_ref())?, &prefix.join(name), attributes)?;
                // The folder stays if it holds a reserved name.
                fs::remove_dir(target.entry_path(name)).ok();
            } else {
                fs::remove_file(target.entry_path(name))?;
            }
        }
        let Some(staged) = staged else { return Ok(()) };
        for name in &incoming {
            let path = prefix.join(name);
            match (is_folder(staged, name), is_folder(target, name)) {
                (true, true) => self.merge(
                    Some(&staged.subfolder(name.as_ref())?),
                    &target.subfolder(name.as_ref())?,
                    &path,
                    attributes,
                )?,
                (false, true)
                    if self.options.has_reserved_paths
                        && Path::new(paths::READ_ONLY_DIR).starts_with(&path) => {}
                (staged_is_folder, target_is_folder) => {
                    attributes.apply(staged, target, name)?;
                    // A rename can replace only a file with a file, so other cases need a removal first.
                    if target_is_folder {
                        fs::remove_dir_all(target.entry_path(name))?;
                    } else if staged_is_folder {
                        fs::remove_file(target.entry_path(name)).ok();
                    }
                    fs::rename(staged.entry_path(name), target.entry_path(name))?;
                }
            }
        }
        Ok(())
    }
}
