//! Writes the patch of a Run, file by file. It is whole, or else the Run has none and says why.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::PATCH_LIMIT;
use berm_protocol::link::PIECE_BYTES;
use berm_protocol::masking::Masker;

use super::binary;
use super::chunks::{self, BlobId, Chunk, blob_id};
use super::contents::{Contents, FILE_LIMIT, Kept, TimedFile};
use super::index::Entry;
use super::patch::{FileChange, Side};

pub struct PatchWriter<'a, W> {
    pub out: Limited<W>,
    pub dir: &'a Path,
    pub contents: &'a Contents,
    pub masker: Masker,
    /// For reading large files.
    pub deadline: Instant,
}

/// Refuses what would make the patch too long.
pub struct Limited<W> {
    inner: W,
    room: usize,
}

/// A file before or after the Run.
struct Version {
    side: Side,
    /// `None` if the volume had no room for it.
    kept: Option<Kept>,
}

impl<W: Write> PatchWriter<'_, W> {
    /// An entry is `None` if the file is not there.
    pub fn add(&mut self, name: &[u8], old: Option<&Entry>, new: Option<&Entry>) -> Result<()> {
        let shown = self.masker.mask(name, false);
        match old.zip(new) {
            // A file that becomes a link is deleted and added.
            Some((before, after)) if before.is_link() != after.is_link() => {
                self.add(name, old, None)?;
                return self.add(name, None, new);
            }
            Some((before, after)) if before.same_content(after) => {
                let [old, new] =
                    [before, after].map(|entry| Some(Side { mode: entry.mode, id: BlobId::default() }));
                FileChange { path: &shown, old, new }.write_header(&mut self.out)?;
                return Ok(());
            }
            _ => {}
        }
        let old = old.map(|entry| self.version(name, entry)).transpose()?;
        let new = new.map(|entry| self.present_version(name, entry)).transpose()?;
        if [&old, &new].into_iter().flatten().all(|version| matches!(version.kept, Some(Kept::Whole(_)))) {
            self.add_whole(&shown, old, new)
        } else {
            self.add_in_chunks(name, &shown, old, new)
        }
    }

    fn path_of(&self, name: &[u8]) -> PathBuf {
        self.dir.join(OsStr::from_bytes(name))
    }

    fn version(&self, name: &[u8], entry: &Entry) -> Result<Version> {
        ensure!(entry.size <= FILE_LIMIT, "it is 4 GiB or larger, which is more than Git's patches can hold");
        let id = entry.blob.context("it could not be read in time, or changed while it was read")?;
        Ok(Version { side: Side { mode: entry.mode, id }, kept: self.contents.find(name, id) })
    }

    /// What was not kept is read from the working folder.
    fn present_version(&self, name: &[u8], entry: &Entry) -> Result<Version> {
        let version = self.version(name, entry)?;
        if version.kept.is_some() {
            return Ok(version);
        }
        let path = self.path_of(name);
        let (id, kept) = Kept::read(&path, &path.symlink_metadata()?, self.deadline)?;
        Ok(Version { side: Side { id, ..version.side }, kept: Some(kept) })
    }

    fn add_whole(&mut self, path: &[u8], old: Option<Version>, new: Option<Version>) -> Result<()> {
        let (old, before) = old.and_then(|version| self.mask_whole(version)).unzip();
        let (new, after) = new.and_then(|version| self.mask_whole(version)).unzip();
        let change = FileChange { path, old, new };
        Ok(change.write(&mut self.out, &before.unwrap_or_default(), &after.unwrap_or_default())?)
    }

    fn mask_whole(&mut self, Version { side, kept }: Version) -> Option<(Side, Vec<u8>)> {
        let Some(Kept::Whole(content)) = kept else { return None };
        let masked = self.masker.mask(&content, false);
        let id = if masked == content { side.id } else { blob_id(&masked) };
        Some((Side { id, ..side }, masked))
    }

    /// Needs nothing of the old file but its blob id. Its chunks only make the patch shorter.
    fn add_in_chunks(
        &mut self,
        name: &[u8],
        shown: &[u8],
        old: Option<Version>,
        new: Option<Version>,
    ) -> Result<()> {
        let mut change = FileChange { path: shown, old: old.as_ref().map(|old| old.side), new: None };
        let old_chunks = old.and_then(|old| old.kept).map(Kept::into_chunks).transpose()?.unwrap_or_default();
        let Some(new) = new else {
            change.write_header(&mut self.out)?;
            return Ok(binary::write_changes(&mut self.out, &old_chunks, &[], io::empty())?);
        };
        let source = match &new.kept {
            Some(Kept::Whole(content)) => Source::Memory(content.clone()),
            Some(Kept::Chunks(chunks)) => {
                Source::File { path: self.path_of(name), size: chunks::total_length(chunks) }
            }
            None => bail!("it could not be read"),
        };
        let (id, new_chunks) = match new.kept {
            Some(Kept::Chunks(chunks)) if self.masker.is_empty() => (new.side.id, chunks),
            _ => self.split_masked(&source)?,
        };
        change.new = Some(Side { id, ..new.side });
        if change.write_header(&mut self.out)? {
            let content = Masked::new(source.open(self.deadline)?, &mut self.masker);
            binary::write_changes(&mut self.out, &old_chunks, &new_chunks, content)?;
        }
        Ok(())
    }

    /// Reads twice, because a blob id begins with the length, which masking changes.
    fn split_masked(&mut self, source: &Source) -> io::Result<(BlobId, Vec<Chunk>)> {
        let size =
            io::copy(&mut Masked::new(source.open(self.deadline)?, &mut self.masker), &mut io::sink())?;
        chunks::split(Masked::new(source.open(self.deadline)?, &mut self.masker), size)
    }
}

/// Where a file's new content is.
enum Source {
    Memory(bytes::Bytes),
    /// What a process has appended past `size` belongs to a later patch.
    File {
        path: PathBuf,
        size: u64,
    },
}

impl Source {
    fn open(&self, deadline: Instant) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Memory(content) => Box::new(&**content),
            Self::File { path, size } => Box::new(TimedFile::open(path, deadline)?.take(*size)),
        })
    }
}

/// Reads with secret values replaced.
struct Masked<'a, R> {
    source: R,
    masker: &'a mut Masker,
    ready: VecDeque<u8>,
    has_ended: bool,
}

impl<'a, R: Read> Masked<'a, R> {
    fn new(source: R, masker: &'a mut Masker) -> Self {
        Self { source, masker, ready: VecDeque::new(), has_ended: false }
    }
}

impl<R: Read> Read for Masked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.is_empty() && !self.has_ended {
            let mut piece = Vec::with_capacity(PIECE_BYTES);
            self.has_ended = (&mut self.source).take(PIECE_BYTES as u64).read_to_end(&mut piece)? == 0;
            self.ready = if self.has_ended { self.masker.finish() } else { self.masker.push(&piece) }.into();
        }
        self.ready.read(buffer)
    }
}

impl<R> Drop for Masked<'_, R> {
    /// Leaves the masker ready for another file.
    fn drop(&mut self) {
        self.masker.finish();
    }
}

impl<W> Limited<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, room: PATCH_LIMIT }
    }
}

impl<W: Write> Write for Limited<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let too_long =
            || io::Error::other(format!("the patch would be over its limit of {} MiB", PATCH_LIMIT >> 20));
        self.room = self.room.checked_sub(bytes.len()).ok_or_else(too_long)?;
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
