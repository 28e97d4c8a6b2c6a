//! Writes the files of a `COPY` or an `ADD` to their destination, by Docker's rules.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use berm_protocol::builds::Destination;
use berm_protocol::builds::packing::{self, CONTENT_PREFIX, FILE_PREFIX};
use berm_protocol::tarballs::{self, Entry};
use rustix::fs::{XattrFlags, fsetxattr};
use tar::EntryType;

use super::make_folder;
use super::root_files::belongs_to_guest;
use crate::users::{Identity, Owner};

pub const CAPABILITIES_ATTRIBUTE: &str = "security.capability";

struct Unpacker<'a> {
    destination: &'a Destination,
    /// The destination's absolute path.
    base: PathBuf,
    owner: Option<Owner>,
    entries: u64,
}

/// Returns how many entries the archive had.
pub fn unpack(destination: &Destination, archive: impl Read) -> Result<u64> {
    let path = match Path::new(&destination.path) {
        absolute if absolute.is_absolute() => absolute.into(),
        _ => Identity::require(&destination.user)?.absolute_path(&destination.path),
    };
    let base = packing::clean_path(&path);
    ensure!(!belongs_to_guest(&base), "{} is no part of an image", base.display());
    let mut unpacker = Unpacker {
        destination,
        base: base.canonicalize().unwrap_or(base),
        owner: destination.owner.as_deref().map(Owner::named).transpose()?,
        entries: 0,
    };
    let unpacked = tarballs::each_entry(archive, |name, entry| {
        unpacker.write(OsStr::from_bytes(name).as_ref(), entry).map_err(|error| anyhow!("{error:#}"))
    });
    // The outer error has only the entry's name in the archive, which users never see.
    let is_complete = unpacked.map_err(|error| anyhow!("{}", error.root_cause()))?;
    ensure!(is_complete, "the files ended too soon");
    Ok(unpacker.entries)
}

impl Unpacker<'_> {
    /// The path that an entry of the archive is written to.
    fn target_of(&self, name: &Path) -> Result<PathBuf> {
        let is_folder = self.destination.path.ends_with('/') || self.base.is_dir();
        let below_base = match name.strip_prefix(FILE_PREFIX) {
            Ok(_) if !is_folder => {
                ensure!(self.entries == 0, "with several sources, the destination must end with `/`");
                return Ok(self.base.clone());
            }
            Ok(file_name) => file_name,
            Err(_) => name.strip_prefix(CONTENT_PREFIX)?,
        };
        Ok(self.base.iter().chain(below_base).collect())
    }

    fn write(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        let target = self.target_of(name)?;
        self.entries += 1;
        if belongs_to_guest(&target) {
            return Ok(());
        }
        let header = entry.header();
        let archived_owner = Owner { uid: header.uid()?.try_into()?, gid: header.gid()?.try_into()? };
        let attributes = Attributes {
            owner: self.owner.unwrap_or(archived_owner),
            mode: self.destination.mode.unwrap_or(header.mode()? & 0o7777),
        };
        let kind = header.entry_type();
        let new_folder_owner = self.owner.unwrap_or(Owner::ROOT);
        // Only a folder's content is copied, so the destination does not take that folder's mode.
        if kind.is_dir() && target == self.base {
            return make_folder(&target, new_folder_owner);
        }
        make_folder(target.parent().unwrap_or(&target), new_folder_owner)?;

        let written = if kind.is_dir() {
            self.write_folder(&target, attributes)
        } else {
            self.write_file_or_link(&target, entry, attributes)
        };
        written.with_context(|| format!("write {}", target.display()))
    }

    fn write_folder(&self, target: &Path, attributes: Attributes) -> Result<()> {
        if !target.is_dir() {
            fs::remove_file(target).ok();
            fs::create_dir(target)?;
        } else if self.destination.keeps_existing_folders || target.is_symlink() {
            return Ok(());
        }
        Ok(attributes.apply(target)?)
    }

    fn write_file_or_link(
        &self,
        target: &Path,
        entry: &mut Entry<impl Read>,
        attributes: Attributes,
    ) -> Result<()> {
        ensure!(target.is_symlink() || !target.is_dir(), "a folder is in its place");
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        // tar stores a file that it was given twice as a hard link to itself.
        if entry.header().entry_type().is_hard_link() && self.target_of(&link)? == target {
            return Ok(());
        }
        fs::remove_file(target).ok();
        match entry.header().entry_type() {
            EntryType::Symlink => {
                symlink(link, target)?;
                lchown(target, Some(attributes.owner.uid), Some(attributes.owner.gid))?;
            }
            EntryType::Link => fs::hard_link(self.target_of(&link)?, target)?,
            _ => {
                let capabilities = packing::capabilities_of(entry)?;
                let mut file = File::create_new(target)?;
                io::copy(entry, &mut file)?;
                attributes.apply(target)?;
                if let Some(capabilities) = capabilities {
                    fsetxattr(&file, CAPABILITIES_ATTRIBUTE, &capabilities, XattrFlags::empty())?;
                }
                let modified = entry.header().mtime()?.min(u32::MAX.into());
                file.set_modified(UNIX_EPOCH + Duration::from_secs(modified))?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Attributes {
    owner: Owner,
    mode: u32,
}

impl Attributes {
    /// Sets the owner first, because a change of owner clears the set-id bits.
    fn apply(self, path: &Path) -> io::Result<()> {
        lchown(path, Some(self.owner.uid), Some(self.owner.gid))?;
        fs::set_permissions(path, Permissions::from_mode(self.mode))
    }
}
