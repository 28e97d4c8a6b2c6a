//! Writing and deleting one file. Each returns the file's size.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::files::{Conditions, RefusalKind};
use berm_protocol::paths::Access;
use rustix::io::Errno;

use super::folder::{Owner, Staging, set_owner_and_mode};
use super::summary::FileSummary;
use super::{Workdir, errno};
use crate::blocking_channel::BlockingChannel;

fn sha256(file: &File) -> Result<String> {
    Ok(hex::encode(FileSummary::file_info(file)?.sha256))
}

fn check_conditions(conditions: &Conditions, file: Option<&File>) -> Result<()> {
    if conditions.if_match.is_some() || conditions.if_none_match.is_some() {
        let found = file.map(sha256).transpose()?;
        let state = found.as_ref().map_or("does not exist".into(), |hash| format!("has the ETag \"{hash}\""));
        let refusal = RefusalKind::PreconditionFailed
            .because(format!("The condition does not hold: the file {state}."));
        ensure!(conditions.are_met_by(found.as_deref()), refusal);
    }
    Ok(())
}

impl Workdir {
    fn open_if_exists(&self, resolved: &Path) -> Result<Option<File>> {
        match self.open_file(resolved) {
            Err(error) if errno(&error) == Some(Errno::NOENT) => Ok(None),
            Err(error) if errno(&error) == Some(Errno::NOTDIR) => {
                bail!(RefusalKind::InvalidPath.because("A part of the path is a file, not a folder."))
            }
            found => found.map(Some),
        }
    }

    /// `retry_hash` is set when the worker repeats a write. If the file already has that hash, the earlier
    /// attempt succeeded.
    pub(super) fn write(
        &self,
        path: &str,
        conditions: &Conditions,
        retry_hash: Option<&String>,
        channel: &mut BlockingChannel,
    ) -> Result<u64> {
        let resolved = self.resolve(path.as_ref(), Access::Write)?;
        let old = self.open_if_exists(&resolved)?;
        if let Some((old, retry_hash)) = old.as_ref().zip(retry_hash)
            && sha256(old)? == *retry_hash
        {
            return Ok(old.metadata()?.len());
        }
        check_conditions(conditions, old.as_ref())?;

        let staging = Staging::create()?;
        let staged = staging.0.entry_path("file".as_ref());
        let mut file = File::create_new(&staged)?;
        channel.request_content()?;
        let size = io::copy(
            &mut io::BufReader::with_capacity(berm_protocol::link::MAX_PAYLOAD_BYTES, channel),
            &mut file,
        )?;

        // A process may have changed the file while the content was arriving.
        let old = self.open_if_exists(&resolved)?;
        check_conditions(conditions, old.as_ref())?;
        let (parent, name) = resolved.parent().zip(resolved.file_name()).context("a file has no name")?;
        let folder = self.root.create_subfolder(parent)?;
        match old.map(|old| old.metadata()).transpose()? {
            Some(old) => set_owner_and_mode(&file, Owner::of(&old), old.mode())?,
            None => set_owner_and_mode(&file, folder.owner()?, 0o644)?,
        }
        fs::rename(staged, folder.entry_path(name))?;
        Ok(size)
    }

    /// Deletes a file, or a symlink rather than its target, and then any parent folders that are left empty.
    /// If the delete is `is_retry`, a missing file counts as success.
    pub(super) fn delete(&self, path: &str, conditions: &Conditions, is_retry: bool) -> Result<u64> {
        let path = Path::new(path);
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or(RefusalKind::InvalidPath.because("The path names a folder."))?;
        let parent = self.resolve(parent, Access::Write)?;
        let folder = self
            .root
            .subfolder(&parent)
            .and_then(|folder| folder.entry_path(name).symlink_metadata().map(|_| folder));
        // An earlier attempt of this job may have deleted the file. Any other error is still reported.
        if is_retry && folder.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return Ok(0);
        }
        let link_target = folder
            .as_ref()
            .ok()
            .filter(|folder| folder.entry_path(name).is_symlink())
            .map(|folder| folder.entry_path(name).metadata());
        // A symlink that loops or leads to a folder is deleted without opening its target.
        let file = match link_target {
            Some(Err(error)) if Errno::from_io_error(&error) == Some(Errno::LOOP) => None,
            Some(Ok(metadata)) if metadata.is_dir() => self.resolve(path, Access::Write).map(|_| None)?,
            _ => self.open_if_exists(&self.resolve(path, Access::Write)?)?,
        };
        let folder = folder?;
        check_conditions(conditions, file.as_ref())?;
        let size = file.map_or(Ok(0), |file| file.metadata().map(|metadata| metadata.len()))?;
        fs::remove_file(folder.entry_path(name))?;

        // Outside the working folder, programs rely on empty folders such as /tmp.
        if !self.is_root() {
            self.remove_empty_folders(&parent);
        }
        Ok(size)
    }

    /// Removes `folder` and its ancestors, stopping at the first that cannot be removed.
    fn remove_empty_folders(&self, folder: &Path) {
        for path in folder.ancestors() {
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { break };
            let Ok(parent) = self.root.subfolder(parent) else { break };
            if fs::remove_dir(parent.entry_path(name)).is_err() {
                break;
            }
        }
    }
}
