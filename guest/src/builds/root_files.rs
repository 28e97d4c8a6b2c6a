//! The sandbox's own files, as the source of a `COPY --from`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use berm_protocol::builds::packing::{Files, Kind, Link, Stat};

use super::unpacking::CAPABILITIES_ATTRIBUTE;

/// These folders belong to the running guest, and not to its image. They count as empty.
const GUEST_FOLDERS: [&str; 4] = ["/dev", "/proc", "/run/berm", "/sys"];

pub struct RootFiles;

pub fn belongs_to_guest(path: &Path) -> bool {
    GUEST_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

impl Files for RootFiles {
    fn stat(&self, path: &Path, link: Link) -> Result<Option<Stat>> {
        let found = if link == Link::Follow { path.metadata() } else { path.symlink_metadata() };
        let metadata = match found {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            found => found?,
        };
        let kind = if metadata.is_dir() {
            Kind::Folder
        } else if metadata.is_file() {
            Kind::File { bytes: metadata.len(), identity: (metadata.dev(), metadata.ino()) }
        } else if metadata.is_symlink() {
            Kind::Symlink(fs::read_link(path)?)
        } else {
            Kind::Special
        };
        let mut value = [0; 64];
        let value_length = rustix::fs::getxattr(path, CAPABILITIES_ATTRIBUTE, &mut value).ok();
        Ok(Some(Stat {
            kind,
            mode: metadata.mode() & 0o7777,
            uid: metadata.uid(),
            gid: metadata.gid(),
            modified: metadata.mtime().max(0).unsigned_abs(),
            capabilities: value_length.map(|length| value[..length].to_vec()),
        }))
    }

    fn names(&self, folder: &Path) -> Result<Vec<OsString>> {
        if !folder.is_dir() || belongs_to_guest(folder) {
            return Ok(Vec::new());
        }
        let mut names =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn open(&self, file: &Path) -> Result<impl Read> {
        Ok(File::open(file)?)
    }
}
