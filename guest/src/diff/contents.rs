//! What the diff base stores of each file, so that a patch can be written once the file has changed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::chunks::{self, BlobId, Chunk, blob_id};
use super::overwrite;
use super::patch::is_binary;

/// The largest text file that is stored whole, because a copy takes space on the volume and comparing lines
/// takes memory. For a larger file only the chunk list is stored, and its changes are binary in the patch.
const TEXT_LIMIT: u64 = 8 << 20;
/// The most that a [`StoredContent`] takes when it is encoded.
pub const STORED_LIMIT: usize = 2 * TEXT_LIMIT as usize;
/// The largest binary file that is stored whole.
const BINARY_LIMIT: usize = 1 << 20;
/// Git's deltas have 32 bits for an offset.
pub const FILE_LIMIT: u64 = u32::MAX as u64;

#[derive(Serialize, Deserialize)]
pub enum StoredContent {
    Whole(Bytes),
    Chunks(Vec<Chunk>),
}

/// A file whose reads fail once the deadline has passed.
pub struct TimedFile {
    file: File,
    deadline: Instant,
}

impl TimedFile {
    pub fn open(path: &Path, deadline: Instant) -> io::Result<Self> {
        Ok(Self { file: open(path)?, deadline })
    }
}

impl Read for TimedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() > self.deadline {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "reading the large files took too long"));
        }
        self.file.read(buffer)
    }
}

/// Neither blocks nor follows a symlink, because the file may have become a FIFO or a symlink since it was
/// listed.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)
}

impl StoredContent {
    /// Reads a file or a link. Only a large file is held to the deadline.
    pub fn read(path: &Path, metadata: &Metadata, deadline: Instant) -> io::Result<(BlobId, Self)> {
        let size = metadata.len();
        let content = if metadata.is_symlink() {
            fs::read_link(path)?.into_os_string().into_vec()
        } else if size <= TEXT_LIMIT {
            let mut content = Vec::with_capacity(size as usize);
            open(path)?.take(TEXT_LIMIT).read_to_end(&mut content)?;
            content
        } else if size <= FILE_LIMIT {
            return Self::in_chunks(TimedFile::open(path, deadline)?, size);
        } else {
            return Err(io::ErrorKind::FileTooLarge.into());
        };
        if content.len() > BINARY_LIMIT && is_binary(&content) {
            return Self::in_chunks(&*content, content.len() as u64);
        }
        Ok((blob_id(&content), Self::Whole(content.into())))
    }

    fn in_chunks(source: impl Read, size: u64) -> io::Result<(BlobId, Self)> {
        chunks::split(source, size).map(|(id, chunks)| (id, Self::Chunks(chunks)))
    }

    pub fn into_chunks(self) -> io::Result<Vec<Chunk>> {
        match self {
            Self::Whole(content) => Ok(chunks::split(&*content, content.len() as u64)?.1),
            Self::Chunks(chunks) => Ok(chunks),
        }
    }
}

/// A folder with a zstd-compressed [`StoredContent`] for each file. No two paths share an item, so an item
/// can be removed without reference counting.
pub struct ContentStore(pub PathBuf);

impl ContentStore {
    fn file(&self, name: &[u8], id: BlobId) -> PathBuf {
        self.0.join(hex::encode(&Sha256::digest([name, &id].concat())[..16]))
    }

    /// On a full volume nothing is stored, and the next patch of this file holds the whole file.
    pub fn insert(&self, name: &[u8], id: BlobId, stored: &StoredContent) {
        let encoded = postcard::to_stdvec(stored).map_err(io::Error::other);
        let compressed = encoded.and_then(|bytes| zstd::bulk::compress(&bytes, 1));
        if compressed.and_then(|bytes| fs::write(self.file(name, id), bytes)).is_err() {
            self.remove(name, id, None);
        }
    }

    /// Removes the content `old`. Its successor, which has no disk blocks allocated yet, is moved into the
    /// blocks of `old`, so that the volume gets no hole.
    pub fn remove(&self, name: &[u8], old: BlobId, successor: Option<BlobId>) {
        let old = self.file(name, old);
        let reuse_blocks =
            |new: PathBuf| overwrite(&old, &fs::read(&new)?).and_then(|()| fs::rename(&old, new));
        if successor.is_none_or(|new| reuse_blocks(self.file(name, new)).is_err()) {
            fs::remove_file(old).ok();
        }
    }

    /// `None` if the content is missing or damaged.
    pub fn get(&self, name: &[u8], id: BlobId) -> Option<StoredContent> {
        let compressed = fs::read(self.file(name, id)).ok()?;
        let encoded = zstd::bulk::decompress(&compressed, STORED_LIMIT).ok()?;
        match postcard::from_bytes(&encoded).ok()? {
            StoredContent::Whole(content) if blob_id(&content) != id => None,
            stored => Some(stored),
        }
    }
}
