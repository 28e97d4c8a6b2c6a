//! Writes the patch of a Run, file by file. Either the patch is complete, or the Run has no patch and says
//! why.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::PATCH_LIMIT;
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_protocol::masking::Masker;

use super::binary;
use super::chunks::{self, BlobId, Chunk, blob_id};
use super::contents::{ContentStore, FILE_LIMIT, StoredContent, TimedFile};
use super::index::Entry;
use super::patch::{FileChange, FileVersion};

pub struct PatchWriter<'a, W> {
    pub out: SizeLimited<W>,
    pub dir: &'a Path,
    pub contents: &'a ContentStore,
    pub masker: Masker,
    /// For reading large files.
    pub deadline: Instant,
}

/// A writer that fails once the patch would pass [`PATCH_LIMIT`].
pub struct SizeLimited<W> {
    inner: W,
    bytes_left: usize,
}

/// A file before or after the Run.
struct LoadedVersion {
    header: FileVersion,
    /// `None` if the volume had no room to store the content.
    stored: Option<StoredContent>,
}

impl<W: Write> PatchWriter<'_, W> {
    /// Adds the change of one path. An entry is `None` if the file does not exist on that side.
    pub fn add(&mut self, name: &[u8], old: Option<&Entry>, new: Option<&Entry>) -> Result<()> {
        let masked_name = self.masker.mask(name);
        match old.zip(new) {
            // A file that becomes a link is deleted and added.
            Some((before, after)) if before.is_link() != after.is_link() => {
                self.add(name, old, None)?;
                return self.add(name, None, new);
            }
            Some((before, after)) if before.same_content(after) => {
                let [old, new] = [before, after]
                    .map(|entry| Some(FileVersion { mode: entry.mode, id: BlobId::default() }));
                FileChange { path: &masked_name, old, new }.write_header(&mut self.out)?;
                return Ok(());
            }
            _ => {}
        }
        let old = old.map(|entry| self.load_version(name, entry)).transpose()?;
        let new = new.map(|entry| self.load_current_version(name, entry)).transpose()?;
        if [&old, &new]
            .into_iter()
            .flatten()
            .all(|version| matches!(version.stored, Some(StoredContent::Whole(_))))
        {
            self.add_whole(&masked_name, old, new)
        } else {
            self.add_in_chunks(name, &masked_name, old, new)
        }
    }

    fn path_of(&self, name: &[u8]) -> PathBuf {
        self.dir.join(OsStr::from_bytes(name))
    }

    fn load_version(&self, name: &[u8], entry: &Entry) -> Result<LoadedVersion> {
        ensure!(entry.size <= FILE_LIMIT, "it is 4 GiB or larger, which is more than Git's patches can hold");
        let id = entry.blob.context("it could not be read in time, or changed while it was read")?;
        Ok(LoadedVersion {
            header: FileVersion { mode: entry.mode, id },
            stored: self.contents.get(name, id),
        })
    }

    /// As [`Self::load_version`], but reads the working folder if the content was not stored.
    fn load_current_version(&self, name: &[u8], entry: &Entry) -> Result<LoadedVersion> {
        let version = self.load_version(name, entry)?;
        if version.stored.is_some() {
            return Ok(version);
        }
        let path = self.path_of(name);
        let (id, stored) = StoredContent::read(&path, &path.symlink_metadata()?, self.deadline)?;
        Ok(LoadedVersion { header: FileVersion { id, ..version.header }, stored: Some(stored) })
    }

    fn add_whole(
        &mut self,
        path: &[u8],
        old: Option<LoadedVersion>,
        new: Option<LoadedVersion>,
    ) -> Result<()> {
        let (old, before) = old.and_then(|version| self.mask_whole(version)).unzip();
        let (new, after) = new.and_then(|version| self.mask_whole(version)).unzip();
        let change = FileChange { path, old, new };
        Ok(change.write(&mut self.out, &before.unwrap_or_default(), &after.unwrap_or_default())?)
    }

    fn mask_whole(
        &mut self,
        LoadedVersion { header, stored }: LoadedVersion,
    ) -> Option<(FileVersion, Vec<u8>)> {
        let Some(StoredContent::Whole(content)) = stored else { return None };
        let masked = self.masker.mask(&content);
        let id = if masked == content { header.id } else { blob_id(&masked) };
        Some((FileVersion { id, ..header }, masked))
    }

    /// Writes a binary patch. Only the old file's blob id is required: its chunks just make the patch
    /// shorter.
    fn add_in_chunks(
        &mut self,
        name: &[u8],
        masked_name: &[u8],
        old: Option<LoadedVersion>,
        new: Option<LoadedVersion>,
    ) -> Result<()> {
        let mut change = FileChange { path: masked_name, old: old.as_ref().map(|old| old.header), new: None };
        let old_chunks =
            old.and_then(|old| old.stored).map(StoredContent::into_chunks).transpose()?.unwrap_or_default();
        let Some(new) = new else {
            change.write_header(&mut self.out)?;
            return Ok(binary::write_changes(&mut self.out, &old_chunks, &[], io::empty())?);
        };
        let source = match &new.stored {
            Some(StoredContent::Whole(content)) => Source::Memory(content.clone()),
            Some(StoredContent::Chunks(chunks)) => {
                Source::File { path: self.path_of(name), size: chunks::total_length(chunks) }
            }
            None => bail!("it could not be read"),
        };
        let (id, new_chunks) = match new.stored {
            Some(StoredContent::Chunks(chunks)) if self.masker.is_empty() => (new.header.id, chunks),
            _ => self.split_masked(&source)?,
        };
        change.new = Some(FileVersion { id, ..new.header });
        if change.write_header(&mut self.out)? {
            let content = MaskingReader::new(source.open(self.deadline)?, &mut self.masker);
            binary::write_changes(&mut self.out, &old_chunks, &new_chunks, content)?;
        }
        Ok(())
    }

    /// Chunks the masked content. Reads twice, because a blob id hashes the length first, and masking changes
    /// the length.
    fn split_masked(&mut self, source: &Source) -> io::Result<(BlobId, Vec<Chunk>)> {
        let size = io::copy(
            &mut MaskingReader::new(source.open(self.deadline)?, &mut self.masker),
            &mut io::sink(),
        )?;
        chunks::split(MaskingReader::new(source.open(self.deadline)?, &mut self.masker), size)
    }
}

/// Where a file's new content is.
enum Source {
    Memory(bytes::Bytes),
    /// Bytes that a process has appended past `size` belong to a later patch.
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
struct MaskingReader<'a, R> {
    source: R,
    masker: &'a mut Masker,
    ready: VecDeque<u8>,
    has_ended: bool,
}

impl<'a, R: Read> MaskingReader<'a, R> {
    fn new(source: R, masker: &'a mut Masker) -> Self {
        Self { source, masker, ready: VecDeque::new(), has_ended: false }
    }
}

impl<R: Read> Read for MaskingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.is_empty() && !self.has_ended {
            let mut piece = Vec::with_capacity(MAX_PAYLOAD_BYTES);
            self.has_ended = (&mut self.source).take(MAX_PAYLOAD_BYTES as u64).read_to_end(&mut piece)? == 0;
            self.ready = if self.has_ended { self.masker.finish() } else { self.masker.push(&piece) }.into();
        }
        self.ready.read(buffer)
    }
}

impl<R> Drop for MaskingReader<'_, R> {
    /// Leaves the masker ready for another file.
    fn drop(&mut self) {
        self.masker.finish();
    }
}

impl<W> SizeLimited<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, bytes_left: PATCH_LIMIT }
    }
}

impl<W: Write> Write for SizeLimited<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let too_long =
            || io::Error::other(format!("the patch would be over its limit of {} MiB", PATCH_LIMIT >> 20));
        self.bytes_left = self.bytes_left.checked_sub(bytes.len()).ok_or_else(too_long)?;
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
