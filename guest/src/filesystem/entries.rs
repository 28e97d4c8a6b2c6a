//! Describes files, and the errors that operations on them meet.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::files::{RefusalKind, Refused};
use berm_protocol::filesystem::{Entry, EntryKind, FileMetadata};
use berm_protocol::paths::to_display_string;

use crate::blocking_channel::BlockingChannel;

/// The extended attributes under this prefix hold a file's metadata.
pub const METADATA_PREFIX: &str = "user.e2b.";

/// A file's attributes fit in one block of the volume. Any beyond this size are left out.
const ATTRIBUTE_BYTES: usize = 4096;

/// This many entries fit in one message, even with the longest paths.
const ENTRIES_PER_MESSAGE: usize = 12;

pub struct Describer {
    user_names: HashMap<u32, String>,
    group_names: HashMap<u32, String>,
}

impl Describer {
    pub fn new() -> Self {
        Self { user_names: names_by_id("/etc/passwd"), group_names: names_by_id("/etc/group") }
    }

    pub fn describe(&self, path: &Path) -> io::Result<Entry> {
        let own = path.symlink_metadata()?;
        let followed = if own.is_symlink() { path.metadata().ok() } else { Some(own.clone()) };
        let kind = match &followed {
            Some(target) if target.is_dir() => EntryKind::Folder,
            Some(_) => EntryKind::File,
            None => EntryKind::BrokenSymlink,
        };
        let symlink_target = match own.is_symlink() {
            true => path.canonicalize().or_else(|_| path.read_link()).ok(),
            false => None,
        };
        let name_of = |names: &HashMap<u32, String>, id| names.get(&id).cloned().unwrap_or(format!("{id}"));
        Ok(Entry {
            path: display(path),
            kind,
            symlink_target: symlink_target.as_deref().map(display),
            size: own.len(),
            mode: followed.as_ref().unwrap_or(&own).mode() & 0o777,
            owner: name_of(&self.user_names, own.uid()),
            group: name_of(&self.group_names, own.gid()),
            modified_unix_nanos: own.mtime().saturating_mul(1_000_000_000).saturating_add(own.mtime_nsec()),
            metadata: read_metadata(path),
        })
    }
}

/// Reads `/etc/passwd` or `/etc/group`. If several names have one id, the first counts.
fn names_by_id(file: &str) -> HashMap<u32, String> {
    let content = fs::read(file).unwrap_or_default();
    let parse = |line: &str| {
        let mut fields = line.split(':');
        let name = fields.next()?.into();
        Some((fields.nth(1)?.parse().ok()?, name))
    };
    String::from_utf8_lossy(&content).lines().rev().filter_map(parse).collect()
}

pub fn read_metadata(path: &Path) -> FileMetadata {
    let mut names = [0; ATTRIBUTE_BYTES];
    let names_length = rustix::fs::listxattr(path, &mut names).unwrap_or(0);
    let read_one = |name: &[u8]| {
        let key = name.strip_prefix(METADATA_PREFIX.as_bytes())?;
        let mut value = [0; ATTRIBUTE_BYTES];
        let length = rustix::fs::getxattr(path, name, &mut value).ok()?;
        Some((String::from_utf8_lossy(key).into(), String::from_utf8_lossy(&value[..length]).into()))
    };
    names[..names_length].split(|byte| *byte == 0).filter_map(read_one).collect()
}

pub fn display(path: &Path) -> String {
    to_display_string(path.as_os_str().as_bytes())
}

pub fn send_in_batches<T>(
    items: Vec<T>,
    wrap: fn(Vec<T>) -> Reply,
    channel: &mut BlockingChannel,
) -> Result<()> {
    let mut items = items.into_iter().peekable();
    while items.peek().is_some() {
        channel.send(&wrap(items.by_ref().take(ENTRIES_PER_MESSAGE).collect()))?;
    }
    Ok(())
}

/// Turns an error of the system into a refusal. The message has the system's own words, such as "Not a
/// directory", because clients search for those.
pub trait OrRefuse<T> {
    fn or_refuse(self, path: &Path) -> Result<T, Refused>;
}

impl<T, E: Into<io::Error>> OrRefuse<T> for Result<T, E> {
    fn or_refuse(self, path: &Path) -> Result<T, Refused> {
        self.map_err(|error| {
            let error = error.into();
            let kind = match error.kind() {
                io::ErrorKind::NotFound => RefusalKind::NotFound,
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => RefusalKind::StorageFull,
                _ => RefusalKind::InvalidPath,
            };
            kind.because(format!("'{}': {error}.", display(path)))
        })
    }
}

pub fn require_folder(path: &Path) -> Result<()> {
    let is_folder = path.metadata().or_refuse(path)?.is_dir();
    ensure!(is_folder, RefusalKind::InvalidPath.because(format!("'{}' is not a directory.", display(path))));
    Ok(())
}

/// Opening a pipe or a device could wait for ever, or have effects of its own.
pub fn require_regular_file(path: &Path, metadata: &Metadata) -> Result<()> {
    let fault = match metadata {
        _ if metadata.is_file() => return Ok(()),
        _ if metadata.is_dir() => "is a directory",
        _ => "is a pipe, a socket or a device",
    };
    bail!(RefusalKind::InvalidPath.because(format!("'{}' {fault}.", display(path))))
}
