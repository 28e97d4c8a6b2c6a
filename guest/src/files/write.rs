//! Writing and deleting one file. Each returns the file's size.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::files::{Conditions, Refusal};
use berm_protocol::paths::Access;
use rustix::io::Errno;

use super::folder::{Owner, Staging, give};
use super::read::Survey;
use super::{Workdir, errno};
use crate::wire::Wire;

fn sha256(file: &File) -> Result<String> {
    Ok(hex::encode(Survey::info_of(file)?.sha256))
}

fn require(conditions: &Conditions, file: Option<&File>) -> Result<()> {
    if conditions.if_match.is_some() || conditions.if_none_match.is_some() {
        let found = file.map(sha256).transpose()?;
        let state = found.as_ref().map_or("does not exist".into(), |hash| format!("has the ETag \"{hash}\""));
        let refusal =
            Refusal::PreconditionFailed.because(format!("The condition does not hold: the file {state}."));
        ensure!(conditions.hold_for(found.as_deref()), refusal);
    }
    Ok(())
}

impl Workdir {
    fn existing(&self, real: &Path) -> Result<Option<File>> {
        match self.file(real) {
            Err(error) if errno(&error) == Some(Errno::NOENT) => Ok(None),
            Err(error) if errno(&error) == Some(Errno::NOTDIR) => {
                bail!(Refusal::InvalidPath.because("A part of the path is a file, not a folder."))
            }
            found => found.map(Some),
        }
    }

    /// A repeated write has succeeded already if the file has the hash `earlier`.
    pub(super) fn write(
        &self,
        path: &str,
        conditions: &Conditions,
        earlier: Option<&String>,
        wire: &mut Wire,
    ) -> Result<u64> {
        let real = self.resolve(path.as_ref(), Access::Write)?;
        let old = self.existing(&real)?;
        if let Some((old, earlier)) = old.as_ref().zip(earlier)
            && sha256(old)? == *earlier
        {
            return Ok(old.metadata()?.len());
        }
        require(conditions, old.as_ref())?;

        let staging = Staging::create()?;
        let staged = staging.0.at("file".as_ref());
        let mut file = File::create_new(&staged)?;
        wire.ask_for_content()?;
        let size =
            io::copy(&mut io::BufReader::with_capacity(berm_protocol::link::PIECE_BYTES, wire), &mut file)?;

        // A process may have changed the file while the content was arriving.
        let old = self.existing(&real)?;
        require(conditions, old.as_ref())?;
        let (parent, name) = real.parent().zip(real.file_name()).context("a file has no name")?;
        let folder = self.root.provide(parent)?;
        match old.map(|old| old.metadata()).transpose()? {
            Some(old) => give(&file, Owner::of(&old), old.mode())?,
            None => give(&file, folder.owner()?, 0o644)?,
        }
        fs::rename(staged, folder.at(name))?;
        Ok(size)
    }

    /// Of a link, it is the link that is deleted.
    pub(super) fn delete(&self, path: &str, conditions: &Conditions, repeated: bool) -> Result<u64> {
        let path = Path::new(path);
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or(Refusal::InvalidPath.because("The path names a folder."))?;
        let parent = self.resolve(parent, Access::Write)?;
        let folder =
            self.root.below(&parent).and_then(|folder| folder.at(name).symlink_metadata().map(|_| folder));
        if repeated && folder.is_err() {
            return Ok(0);
        }
        let leads_to = folder
            .as_ref()
            .ok()
            .filter(|folder| folder.at(name).is_symlink())
            .map(|folder| folder.at(name).metadata());
        let file = match leads_to {
            Some(Err(error)) if Errno::from_io_error(&error) == Some(Errno::LOOP) => None,
            Some(Ok(metadata)) if metadata.is_dir() => self.resolve(path, Access::Write).map(|_| None)?,
            _ => self.existing(&self.resolve(path, Access::Write)?)?,
        };
        let folder = folder?;
        require(conditions, file.as_ref())?;
        let size = file.map_or(Ok(0), |file| file.metadata().map(|metadata| metadata.len()))?;
        fs::remove_file(folder.at(name))?;

        let remove =
            |path: &Path| fs::remove_dir(self.root.below(path.parent()?).ok()?.at(path.file_name()?)).ok();
        parent.ancestors().map_while(remove).count();
        Ok(size)
    }
}
