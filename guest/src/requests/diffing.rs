//! The requests that use the diff base.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use berm_protocol::agent::{Comparison, DIFF_FILE_LIMIT, DiffFilter, Reply};
use berm_protocol::globs::Globs;
use berm_protocol::masking::Masker;

use super::Agent;
use crate::blocking_channel::BlockingChannel;
use crate::diff::{self, DiffBase, PatchFilter, RecentWrites, Report};
use crate::freezer;

/// Paths in a diff are cut to this length: 4 KiB, at up to five bytes of text for each byte.
const PATH_TEXT_LIMIT: usize = 20 << 10;
/// This many paths of [`PATH_TEXT_LIMIT`] fit in one message.
const CHANGES_PER_MESSAGE: usize = 32;

impl Agent {
    /// Brings the diff base up to date, and sends the patch and the list of changes.
    pub(super) fn diff(&self, filter: &DiffFilter, channel: &mut BlockingChannel) -> Result<Reply> {
        let filter = PatchFilter {
            masker: Masker::new(filter.secrets.iter().map(|(name, value)| (name, value))),
            excluded: Globs::at_any_depth(&filter.excluded)?,
        };
        let Report { mut changes, patch_error } = self.advance_diff_base(Some(filter), channel)?;
        let more = changes.len() > DIFF_FILE_LIMIT;
        changes.truncate(DIFF_FILE_LIMIT);
        for files in changes.chunks(CHANGES_PER_MESSAGE) {
            // Masking may lengthen a path, because a mask can be longer than the secret that it hides.
            let files = files
                .iter()
                .map(|(path, change)| (path[..path.floor_char_boundary(PATH_TEXT_LIMIT)].into(), *change));
            channel.send(&Reply::Changes { files: files.collect(), more })?;
        }
        Ok(patch_error.map_or(Reply::Done, Reply::NoPatch))
    }

    pub(super) fn compare(&self, step: Comparison, channel: &mut BlockingChannel) -> Result<Reply> {
        if !matches!(step, Comparison::ListFiles) {
            channel.request_content()?;
        }
        let report = self.diff_base()?.compare(step, self.sandbox()?.workdir.as_ref(), channel)?;
        Ok(report.patch_error.map_or(Reply::Done, Reply::NoPatch))
    }

    pub(super) fn advance_diff_base(
        &self,
        filter: Option<PatchFilter>,
        channel: &mut BlockingChannel,
    ) -> Result<Report> {
        let dir = Path::new(&self.sandbox()?.workdir);
        self.diff_base()?.advance(dir, channel, |channel| self.take_recent_writes(dir, channel), filter)
    }

    fn diff_base(&self) -> Result<&DiffBase> {
        self.diff_base.get().context("the sandbox has no diffs")
    }

    /// Takes the paths written since the last call. In a container, the worker tracks and uploads them.
    fn take_recent_writes(&self, dir: &Path, channel: &mut BlockingChannel) -> Result<RecentWrites> {
        let idle_generation = self.diff_base()?.clean_marker.idle_generation();
        let idle_generation = idle_generation.filter(|_| !freezer::any_exist() && diff::is_on_volume(dir));
        let written_paths = match self.filesystem.get() {
            Some(filesystem) => filesystem.take_written_paths(),
            None => {
                channel.request_content()?;
                let mut uploaded = Vec::new();
                channel.read_to_end(&mut uploaded)?;
                uploaded
            }
        };
        Ok(RecentWrites { idle_generation, written_paths })
    }
}
