//! Makes a patch between the diff bases of two guests. The worker carries the output of each step to the next,
//! so only the files that differ leave a guest.

use std::io::{BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::sync::PoisonError;
use std::time::Instant;

use anyhow::Result;
use berm_protocol::agent::Comparison;
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_sandbox_os::write_tracker::EVERYTHING;
use serde::{Deserialize, Serialize};

use super::contents::{STORED_LIMIT, StoredContent};
use super::index::{Entries, Entry};
use super::scope::Scope;
use super::writer::{PatchWriter, SizeLimited};
use super::{DiffBase, PatchFilter, Report, TIME_LIMIT, write_patch};

/// A file that differs, as the earlier guest has it.
#[derive(Serialize, Deserialize)]
struct EarlierFile {
    name: Vec<u8>,
    /// `None` if the earlier guest has no such file.
    entry: Option<Entry>,
    content: Option<StoredContent>,
}

impl DiffBase {
    /// Reads all of the step's input from `channel`, and then writes its output there.
    pub fn compare(&self, step: Comparison, dir: &Path, channel: &mut (impl Read + Write)) -> Result<Report> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut files = state.index.entries_in(&Scope::of(dir, EVERYTHING));
        files.retain(|_, entry| entry.is_file());
        match step {
            Comparison::ListFiles => channel.write_all(&postcard::to_stdvec(&files)?)?,
            Comparison::ReadDifferingFiles => self.send_differing_files(&files, channel)?,
            Comparison::WritePatch => return self.send_patch(&files, dir, channel),
        }
        Ok(Report::default())
    }

    /// Writes each [`EarlierFile`] as a `Some`, and then a `None`.
    fn send_differing_files(&self, earlier: &Entries, channel: &mut (impl Read + Write)) -> Result<()> {
        let mut listing = Vec::new();
        channel.read_to_end(&mut listing)?;
        let later: Entries = postcard::from_bytes(&listing)?;

        let mut out = BufWriter::with_capacity(MAX_PAYLOAD_BYTES, channel);
        let added = later.keys().filter(|name| !earlier.contains_key(*name));
        for name in earlier.keys().chain(added) {
            let entry = earlier.get(name);
            let content = match (entry, later.get(name)) {
                (Some(old), Some(new)) if old.same_content(new) && old.mode == new.mode => continue,
                _ => entry.and_then(|old| self.contents.get(name, old.blob?)),
            };
            postcard::to_io(
                &Some(EarlierFile { name: name.clone(), entry: entry.cloned(), content }),
                &mut out,
            )?;
        }
        postcard::to_io(&None::<EarlierFile>, &mut out)?;
        Ok(out.flush()?)
    }

    /// The earlier contents are in this base's store only while the patch is written.
    fn send_patch(&self, later: &Entries, dir: &Path, channel: &mut (impl Read + Write)) -> Result<Report> {
        let mut before = Entries::new();
        let mut after = Entries::new();
        let mut borrowed = Vec::new();
        let mut input = BufReader::new(&mut *channel);
        let mut buffer = vec![0; STORED_LIMIT];
        while let (Some(EarlierFile { name, entry, content }), _) =
            postcard::from_io((&mut input, &mut buffer))?
        {
            let current = later.get(&name);
            if let Some((id, content)) = entry.as_ref().and_then(|old| old.blob).zip(content)
                && current.is_none_or(|new| new.blob != Some(id))
            {
                self.contents.insert(&name, id, &content);
                borrowed.push((name.clone(), id));
            }
            after.extend(current.map(|new| (name.clone(), new.clone())));
            before.extend(entry.map(|old| (name, old)));
        }
        std::io::copy(&mut input, &mut std::io::sink())?;

        let mut patch = BufWriter::with_capacity(MAX_PAYLOAD_BYTES, channel);
        let PatchFilter { masker, excluded } = PatchFilter::default();
        let out = SizeLimited::new(&mut patch);
        let deadline = Instant::now() + TIME_LIMIT;
        let writer = PatchWriter { out, dir, contents: &self.contents, masker, deadline };
        let report = write_patch(writer, &excluded, &before, &after);
        for (name, id) in borrowed {
            self.contents.remove(&name, id, None);
        }
        patch.flush()?;
        Ok(report)
    }
}
