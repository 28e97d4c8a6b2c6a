//! Packs, version 2. A pack is [`MAGIC`], and then for each blob a length of four bytes, big-endian, and the
//! blob's frame. Version 1 has no lengths.

use std::ops::Range;

use anyhow::{Context, Result};
use berm_types::id::PackId;
use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::blobs::{Blob, EntryUpdate, SealedBlob};
use super::{AccountStore, NewObject};
use crate::store::{RepackedPack, backend_error, read_error};

const MAGIC: &[u8; 8] = b"bermpk2\n";
pub const LENGTH_BYTES: usize = 4;
/// A pack is uploaded once it passes this size, which bounds the memory of a checkpoint.
const PACK_BYTES: usize = 8 << 20;

/// A pack that is being filled in memory.
pub struct Pack {
    id: PackId,
    bytes: Vec<u8>,
}

impl Pack {
    pub fn new() -> Self {
        Self { id: PackId::random(), bytes: MAGIC.to_vec() }
    }

    /// Returns where the frame is in the pack.
    pub fn append(&mut self, frame: &[u8]) -> Range<u32> {
        self.bytes.extend((frame.len() as u32).to_be_bytes());
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(frame);
        start..self.bytes.len() as u32
    }

    pub async fn upload(self, account_store: AccountStore<'_>) -> Result<NewObject> {
        let path = account_store.pack_path(&self.id);
        let bytes = self.bytes.len() as i64;
        account_store
            .store
            .backend
            .put(&path, self.bytes.into())
            .await
            .context("write a pack to the store")?;
        Ok(NewObject { path: path.into(), bytes })
    }
}

/// Appends blobs to packs, and uploads each pack when it is full.
pub struct PackWriter<'a> {
    account_store: AccountStore<'a>,
    pack: Pack,
    uploaded: Vec<NewObject>,
}

impl<'a> PackWriter<'a> {
    pub fn new(account_store: AccountStore<'a>) -> Self {
        Self { account_store, pack: Pack::new(), uploaded: Vec::new() }
    }

    /// Applies `entry` to the blob `old`, and returns the blob that the page must point at.
    pub async fn put(&mut self, entry: EntryUpdate, old: Option<Blob>) -> Result<Option<Blob>> {
        let SealedBlob { hash, frame } = match entry {
            EntryUpdate::Unchanged => return Ok(old),
            EntryUpdate::Absent => return Ok(None),
            EntryUpdate::New(sealed) => sealed,
        };
        let offset = self.pack.append(&frame).start;
        let blob = Blob { hash, pack: self.pack.id.clone(), offset, length: frame.len() as u32 };
        if self.pack.bytes.len() >= PACK_BYTES {
            let full = std::mem::replace(&mut self.pack, Pack::new());
            self.uploaded.push(full.upload(self.account_store).await?);
        }
        Ok(Some(blob))
    }

    /// Uploads the last pack, and returns every pack that was written.
    pub async fn finish(mut self) -> Result<Vec<NewObject>> {
        if self.pack.bytes.len() > MAGIC.len() {
            self.uploaded.push(self.pack.upload(self.account_store).await?);
        }
        Ok(self.uploaded)
    }
}

impl AccountStore<'_> {
    pub(super) fn pack_path(self, pack: &PackId) -> Path {
        format!("accounts/{}/packs/{pack}", self.account).into()
    }

    /// Reads the frames of blobs by their original ranges. The database is asked for a pack's replacement only
    /// when the pack is gone, so most reads need no query.
    pub(super) async fn read_frames(self, pack: &PackId, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let backend = &self.store.backend;
        let what = || format!("the pack {pack}");
        let original = self.pack_path(pack);
        let mut repacked = self.store.cached_repacked(&original);
        loop {
            let read = match &repacked {
                None => backend.get_ranges(&original, ranges).await,
                Some(repacked) => {
                    let moved: Option<Vec<_>> =
                        ranges.iter().map(|range| moved_range(repacked, range)).collect();
                    let moved = moved.ok_or_else(|| read_error(&what(), "a blob has been collected"))?;
                    backend.get_ranges(&Path::parse(&repacked.path)?, &moved).await
                }
            };
            let Err(missing @ object_store::Error::NotFound { .. }) = read else {
                return read.map_err(|error| backend_error(&what(), error));
            };
            let current = self.store.find_repacked(&original).await?;
            if current == repacked {
                return Err(backend_error(&what(), missing));
            }
            repacked = current;
        }
    }
}

/// Where the frame that had the range `original` is now. `None` if the blob was dropped.
fn moved_range(repacked: &RepackedPack, original: &Range<u64>) -> Option<Range<u64>> {
    let index = repacked.original_offsets.binary_search(&original.start.try_into().ok()?).ok()?;
    let end_of = |index: usize| u64::try_from(*repacked.blob_ends.get(index)?).ok();
    let previous_end = if index == 0 { MAGIC.len() as u64 } else { end_of(index - 1)? };
    Some(previous_end + LENGTH_BYTES as u64..end_of(index)?)
}
