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

const MAX_BYTES: u64 = 1 << 30;

#[derive(Default)]
struct Totals {
    files: u64,
    bytes: u64,
}

pub struct Choice {
    pub wanted: Globs,
    pub excluded: Globs,
}

impl Workdir {
    /// Returns the number of files and links.
    pub fn collect(&self, choice: &Choice, channel: &mut BlockingChannel) -> Result<u64> {
        let mut totals = Totals::default();
        write_archive(channel, |archive| {
            self.collect_in(&self.root, Path::new(""), choice, &mut totals, archive)
        })?;
        Ok(totals.files)
    }

    fn collect_in(
        &self,
        folder: &Folder,
        prefix: &Path,
        choice: &Choice,
        totals: &mut Totals,
        archive: &mut Builder<impl Write>,
    ) -> Result<()> {
        ensure!(prefix.iter().count() <= DEPTH_LIMIT, "a folder is over {DEPTH_LIMIT} deep");
        for name in folder.names()? {
            let path = prefix.join(&name);
            let Ok(metadata) = folder.entry_path(&name).symlink_metadata() else { continue };
            if name == ".git" || choice.excluded.cover(&path) {
                continue;
            }
            if metadata.is_dir() && choice.wanted.may_cover_part_of(&path) {
                self.collect_in(&folder.subfolder(name.as_ref())?, &path, choice, totals, archive)?;
            } else if (metadata.is_file() || metadata.is_symlink()) && choice.wanted.cover(&path) {
                totals.files += 1;
                totals.bytes += metadata.len();
                ensure!(totals.bytes <= MAX_BYTES, "they are over 1 GiB");
                self.pack_entry(folder, &name, &path, archive)?;
            }
        }
        Ok(())
    }
}
