//! Blobs, and the packs that hold them. A pack is [`MAGIC`] followed by zstd frames.

use anyhow::{Context, Result};
use berm_types::id::PackId;
use bytes::Bytes;
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};

use super::{AccountStore, CHUNK_BYTES};
use crate::{pack_path, read_error};

const MAGIC: &[u8; 8] = b"bermpk1\n";
/// A pack is uploaded once it passes this size, which bounds the memory of a checkpoint.
const PACK_BYTES: usize = 8 << 20;

/// Where a compressed chunk or page is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    /// The BLAKE3 hash of the uncompressed bytes.
    #[serde(with = "hex")]
    pub hash: [u8; 32],
    pub pack: PackId,
    pub offset: u32,
    pub length: u32,
}

impl Blob {
    pub fn range(&self) -> std::ops::Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.length)
    }

    /// Decompresses and verifies the bytes read from [`Self::range`].
    pub fn decode(&self, frame: &[u8]) -> Result<Vec<u8>> {
        let bytes = zstd::bulk::decompress(frame, CHUNK_BYTES as usize).ok();
        let verified = bytes.filter(|bytes| blake3::hash(bytes) == self.hash);
        verified.with_context(|| format!("the pack {} is damaged in the store", self.pack))
    }
}

/// A blob that is not in a pack yet.
pub struct CompressedBlob {
    hash: [u8; 32],
    frame: Vec<u8>,
}

/// How an entry of a page changes in a new checkpoint.
pub enum EntryUpdate {
    Unchanged,
    Absent,
    New(CompressedBlob),
}

impl EntryUpdate {
    pub fn for_content(bytes: &[u8], old: Option<&Blob>) -> Result<Self> {
        let hash = blake3::hash(bytes).into();
        if old.is_some_and(|old| old.hash == hash) {
            return Ok(Self::Unchanged);
        }
        Ok(Self::New(CompressedBlob { hash, frame: zstd::bulk::compress(bytes, 1)? }))
    }
}

impl AccountStore<'_> {
    pub(super) async fn read_frames(
        self,
        pack: &PackId,
        ranges: &[std::ops::Range<u64>],
    ) -> Result<Vec<Bytes>> {
        let frames = self.store.backend.get_ranges(&pack_path(self.account, pack), ranges).await;
        frames.map_err(read_error(format!("the pack {pack}")))
    }

    pub(super) async fn read_blob(self, blob: &Blob) -> Result<Vec<u8>> {
        blob.decode(&self.read_frames(&blob.pack, &[blob.range()]).await?.concat())
    }
}

/// Appends blobs to a pack in memory, and uploads each pack when it is full.
pub struct PackWriter<'a> {
    account_store: AccountStore<'a>,
    id: PackId,
    bytes: Vec<u8>,
    /// The id and size of each uploaded pack.
    written: Vec<(PackId, i64)>,
}

impl<'a> PackWriter<'a> {
    pub fn new(account_store: AccountStore<'a>) -> Self {
        Self { account_store, id: PackId::random(), bytes: MAGIC.to_vec(), written: Vec::new() }
    }

    /// Applies `entry` to the blob `old`, and returns the blob that the page must point at.
    pub async fn put(&mut self, entry: EntryUpdate, old: Option<Blob>) -> Result<Option<Blob>> {
        let CompressedBlob { hash, frame } = match entry {
            EntryUpdate::Unchanged => return Ok(old),
            EntryUpdate::Absent => return Ok(None),
            EntryUpdate::New(compressed) => compressed,
        };
        let blob =
            Blob { hash, pack: self.id.clone(), offset: self.bytes.len() as u32, length: frame.len() as u32 };
        self.bytes.extend(frame);
        if self.bytes.len() >= PACK_BYTES {
            self.upload_pack().await?;
        }
        Ok(Some(blob))
    }

    /// Uploads the last pack, and returns the id and size of every pack written.
    pub async fn finish(mut self) -> Result<Vec<(PackId, i64)>> {
        if self.bytes.len() > MAGIC.len() {
            self.upload_pack().await?;
        }
        Ok(self.written)
    }

    async fn upload_pack(&mut self) -> Result<()> {
        let id = std::mem::replace(&mut self.id, PackId::random());
        let bytes = std::mem::replace(&mut self.bytes, MAGIC.to_vec());
        self.written.push((id.clone(), bytes.len() as i64));
        let path = pack_path(self.account_store.account, &id);
        self.account_store
            .store
            .backend
            .put(&path, bytes.into())
            .await
            .context("write a pack to the store")?;
        Ok(())
    }
}
