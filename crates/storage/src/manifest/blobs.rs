//! Blobs, and the packs that hold them. A pack is [`MAGIC`] followed by zstd frames.

use anyhow::{Context, Result};
use berm_types::id::PackId;
use bytes::Bytes;
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};

use super::{AccountStore, CHUNK_BYTES};
use crate::{pack_path, unreadable};

const MAGIC: &[u8; 8] = b"bermpk1\n";
/// A pack is closed once it passes this size, which bounds the memory of a checkpoint.
const PACK_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    /// Of the uncompressed bytes.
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
    pub fn open(&self, frame: &[u8]) -> Result<Vec<u8>> {
        let bytes = zstd::bulk::decompress(frame, CHUNK_BYTES as usize).ok();
        let verified = bytes.filter(|bytes| blake3::hash(bytes) == self.hash);
        verified.with_context(|| format!("the pack {} is damaged in the store", self.pack))
    }
}

/// A blob that is not in a pack yet.
pub struct Sealed {
    hash: [u8; 32],
    frame: Vec<u8>,
}

/// What takes the place of an entry in a page.
pub enum Entry {
    Same,
    Absent,
    New(Sealed),
}

impl Entry {
    pub fn for_content(bytes: &[u8], old: Option<&Blob>) -> Result<Self> {
        let hash = blake3::hash(bytes).into();
        if old.is_some_and(|old| old.hash == hash) {
            return Ok(Self::Same);
        }
        Ok(Self::New(Sealed { hash, frame: zstd::bulk::compress(bytes, 1)? }))
    }
}

impl AccountStore<'_> {
    pub(super) async fn frames(self, pack: &PackId, ranges: &[std::ops::Range<u64>]) -> Result<Vec<Bytes>> {
        let frames = self.store.0.get_ranges(&pack_path(self.account, pack), ranges).await;
        frames.map_err(unreadable(format!("the pack {pack}")))
    }

    pub(super) async fn blob(self, blob: &Blob) -> Result<Vec<u8>> {
        blob.open(&self.frames(&blob.pack, &[blob.range()]).await?.concat())
    }
}

pub struct Packer<'a> {
    account_store: AccountStore<'a>,
    id: PackId,
    bytes: Vec<u8>,
    written: Vec<(PackId, i64)>,
}

impl<'a> Packer<'a> {
    pub fn new(account_store: AccountStore<'a>) -> Self {
        Self { account_store, id: PackId::random(), bytes: MAGIC.to_vec(), written: Vec::new() }
    }

    /// Returns what the entry now points at.
    pub async fn put(&mut self, entry: Entry, old: Option<Blob>) -> Result<Option<Blob>> {
        let Sealed { hash, frame } = match entry {
            Entry::Same => return Ok(old),
            Entry::Absent => return Ok(None),
            Entry::New(sealed) => sealed,
        };
        let blob =
            Blob { hash, pack: self.id.clone(), offset: self.bytes.len() as u32, length: frame.len() as u32 };
        self.bytes.extend(frame);
        if self.bytes.len() >= PACK_BYTES {
            self.close().await?;
        }
        Ok(Some(blob))
    }

    pub async fn finish(mut self) -> Result<Vec<(PackId, i64)>> {
        if self.bytes.len() > MAGIC.len() {
            self.close().await?;
        }
        Ok(self.written)
    }

    async fn close(&mut self) -> Result<()> {
        let id = std::mem::replace(&mut self.id, PackId::random());
        let bytes = std::mem::replace(&mut self.bytes, MAGIC.to_vec());
        self.written.push((id.clone(), bytes.len() as i64));
        let path = pack_path(self.account_store.account, &id);
        let put = self.account_store.store.0.put(&path, bytes.into()).await;
        put.map(drop).context("write a pack to the store")
    }
}
