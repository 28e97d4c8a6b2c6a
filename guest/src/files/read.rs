//! Reading one file.

use std::io::{Read, Seek, Write};

use anyhow::{Result, bail, ensure};
use berm_protocol::agent::Reply;
use berm_protocol::files::{self, FILE_LIMIT, Part, RefusalKind};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_protocol::paths::Access;
use sha2::{Digest, Sha256};

use super::Workdir;
use super::summary::FileSummary;
use crate::blocking_channel::BlockingChannel;

impl Workdir {
    /// Sends the file's size and hash, then its content. The content is left out if the hash is in `if_none_match`,
    /// or if text was requested and the file is not UTF-8.
    pub(super) fn read(
        &self,
        path: &str,
        part: Part,
        if_none_match: &[String],
        channel: &mut BlockingChannel,
    ) -> Result<()> {
        let mut file = self.open_file(&self.resolve(path.as_ref(), Access::Read)?)?;
        let lines = match part {
            Part::Lines(first, last) => first..=last,
            Part::Bytes | Part::Text => 1..=u64::MAX,
        };
        let summary = FileSummary::of(&file, lines)?;
        let info = summary.info();
        let is_buffered = summary.selected.len() as u64 <= FILE_LIMIT;
        let size = info.size;
        let sha256 = info.sha256;
        match (part, info.line_count) {
            _ if files::matches_any_tag(if_none_match, Some(&hex::encode(sha256))) => {
                return channel.send(&Reply::File(info));
            }
            (Part::Text | Part::Lines(..), None) => return channel.send(&Reply::File(info)),
            (Part::Lines(first, _), Some(count)) if first > count => {
                bail!(
                    RefusalKind::LineOutOfRange
                        .because(format!("Line {first} is past the end: the file has {count} lines."))
                )
            }
            (Part::Text | Part::Lines(..), _) if !is_buffered => {
                let advice =
                    "Ask for fewer `lines`, or for the bytes with `Accept: application/octet-stream`";
                bail!(RefusalKind::FileLimit.because(format!("The text is over 1 MiB. {advice}.")))
            }
            _ => channel.send(&Reply::File(info))?,
        }
        if is_buffered {
            return Ok(channel.write_all(&summary.selected)?);
        }
        // The file is too large to buffer, so read it again. The last piece is held back until the second
        // read is known to match the hash that was sent.
        file.rewind()?;
        let mut rest = file.take(size);
        let mut hash = Sha256::new();
        let mut held_back = Vec::new();
        while rest.limit() > 0 {
            channel.write_all(&std::mem::take(&mut held_back))?;
            let length = rest.by_ref().take(MAX_PAYLOAD_BYTES as u64).read_to_end(&mut held_back)?;
            ensure!(length > 0, "the file shrank while it was read");
            hash.update(&held_back);
        }
        ensure!(hash.finalize()[..] == sha256, "the file changed while it was read");
        Ok(channel.write_all(&held_back)?)
    }
}
