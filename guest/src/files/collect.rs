//! Packs the files of the working folder that some globs choose, whether or not Git ignores them.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use berm_protocol::globs::Globs;
use tar::Builder;

use super::Workdir;
use super::export::write_archive;
use super::folder::Folder;
use super::import::DEPTH_LIMIT;
use crate::blocking_channel::BlockingChannel;

pub struct Choice {
    pub wanted: Globs,
    pub excluded: Globs,
}

impl Workdir {
    /// Returns the number of files and links.
    pub fn collect(&self, choice: &Choice, channel: &mut BlockingChannel) -> Result<u64> {
        write_archive(channel, |archive| self.collect_in(&self.root, Path::new(""), choice, archive))
    }

    fn collect_in(
        &self,
        folder: &Folder,
        prefix: &Path,
        choice: &Choice,
        archive: &mut Builder<impl Write>,
    ) -> Result<u64> {
        ensure!(prefix.iter().count() <= DEPTH_LIMIT, "a folder is over {DEPTH_LIMIT} deep");
        let mut files = 0;
        for name in folder.names()? {
            let path = prefix.join(&name);
            let Ok(metadata) = folder.entry_path(&name).symlink_metadata() else { continue };
            if name == ".git" || choice.excluded.cover(&path) {
                continue;
            }
            if metadata.is_dir() && choice.wanted.may_cover_part_of(&path) {
                files += self.collect_in(&folder.subfolder(name.as_ref())?, &path, choice, archive)?;
            } else if (metadata.is_file() || metadata.is_symlink()) && choice.wanted.cover(&path) {
                self.pack_entry(folder, &name, &path, archive)?;
                files += 1;
            }
        }
        Ok(files)
    }
}
