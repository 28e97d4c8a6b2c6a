//! Packs the working folder, or a file or folder in it, as a tar.zst.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_protocol::paths::{self, Access};
use rustix::fs::OFlags;
use tar::{Builder, Header};

use super::Workdir;
use super::folder::Folder;
use super::import::DEPTH_LIMIT;
use crate::blocking_channel::BlockingChannel;

type Archive<'a> = Builder<zstd::Encoder<'static, BufWriter<&'a mut BlockingChannel>>>;

pub(super) fn write_archive<T>(
    channel: &mut BlockingChannel,
    add_entries: impl FnOnce(&mut Archive) -> Result<T>,
) -> Result<T> {
    let mut encoder = zstd::Encoder::new(BufWriter::with_capacity(MAX_PAYLOAD_BYTES, channel), 1)?;
    encoder.include_checksum(true)?;
    let mut archive = Builder::new(encoder);
    let added = add_entries(&mut archive)?;
    archive.into_inner()?.finish()?.flush()?;
    Ok(added)
}

impl Workdir {
    pub(super) fn export(&self, path: &Path, channel: &mut BlockingChannel) -> Result<()> {
        let resolved = self.resolve(path, Access::Read)?;
        // Fail before any output if the path does not exist.
        self.root.open_below(&resolved, OFlags::PATH)?;
        write_archive(channel, |archive| match resolved.parent().zip(resolved.file_name()) {
            Some((parent, name)) => self.pack_entry(&self.root.subfolder(parent)?, name, path, archive),
            None => self.pack_folder(&self.root, path, archive),
        })
    }

    fn pack_folder(&self, folder: &Folder, prefix: &Path, archive: &mut Builder<impl Write>) -> Result<()> {
        ensure!(
            prefix.iter().count() <= DEPTH_LIMIT,
            "{} is over {DEPTH_LIMIT} folders deep",
            prefix.display()
        );
        for name in folder
            .names()?
            .into_iter()
            .filter(|name| !(self.has_reserved_paths && paths::is_reserved(name.as_bytes())))
        {
            self.pack_entry(folder, &name, &prefix.join(&name), archive)?;
        }
        Ok(())
    }

    /// Leaves out sockets, FIFOs, devices, and entries that are removed during the export.
    pub(super) fn pack_entry(
        &self,
        folder: &Folder,
        name: &OsStr,
        path: &Path,
        archive: &mut Builder<impl Write>,
    ) -> Result<()> {
        if self.is_root() && super::is_unserved(&self.path.join(path)) {
            return Ok(());
        }
        let Ok(metadata) = folder.entry_path(name).symlink_metadata() else { return Ok(()) };
        let mut header = Header::new_gnu();
        header.set_metadata(&metadata);
        header.set_mode(header.mode()? & 0o7777);
        if metadata.is_symlink() {
            archive.append_link(&mut header, path, fs::read_link(folder.entry_path(name))?)?;
        } else if metadata.is_dir() {
            archive.append_data(&mut header, path.join(""), std::io::empty())?;
            self.pack_folder(&folder.subfolder(name.as_ref())?, path, archive)?;
        } else if metadata.is_file() {
            let mut content =
                folder.open_below(name.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK)?.take(metadata.len());
            archive.append_data(&mut header, path, &mut content)?;
            ensure!(content.limit() == 0, "{} shrank while it was packed", path.display());
        }
        Ok(())
    }
}
