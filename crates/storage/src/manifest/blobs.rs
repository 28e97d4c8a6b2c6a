//! Blobs: the chunks and pages of checkpoints.
//!
//! A blob is stored as a sealed frame around a zstd frame. A pack of format 1 has only the zstd frame. The first
//! bytes tell the two apart, and the blob's hash verifies both.

use std::ops::Range;

use anyhow::Result;
use berm_types::id::PackId;
use serde::{Deserialize, Serialize};

use super::CHUNK_BYTES;
use crate::key::StoreKey;
use crate::store::DataLost;

const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
/// The same for all blobs, so that a frame can move to another pack.
const SEALING_CONTEXT: &[u8] = b"blob";

/// Where a chunk or a page was first stored. Repacking does not change this address.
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
    pub fn range(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.length)
    }

    /// Opens, decompresses and verifies the blob's frame.
    pub fn decode(&self, key: &StoreKey, frame: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = vec![0; CHUNK_BYTES as usize];
        let length = self.decode_into(key, frame, &mut bytes)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Like [`Self::decode`], and returns how much of `buffer` it has filled.
    pub fn decode_into(&self, key: &StoreKey, frame: &[u8], buffer: &mut [u8]) -> Result<usize> {
        let mut decompress = |compressed: &[u8]| zstd::bulk::decompress_to_buffer(compressed, buffer).ok();
        let length = if frame.starts_with(ZSTD_MAGIC) {
            decompress(frame)
        } else {
            key.open(SEALING_CONTEXT, frame).and_then(|compressed| decompress(&compressed))
        };
        let verified = length.filter(|length| blake3::hash(&buffer[..*length]) == self.hash);
        Ok(verified.ok_or_else(|| DataLost(format!("the pack {} is damaged in the store", self.pack)))?)
    }
}

pub fn seal_if_plain(key: &StoreKey, frame: &[u8]) -> Result<Vec<u8>> {
    if frame.starts_with(ZSTD_MAGIC) { key.seal(SEALING_CONTEXT, frame) } else { Ok(frame.into()) }
}

/// A blob that is not in a pack yet.
pub struct SealedBlob {
    pub hash: [u8; 32],
    pub frame: Vec<u8>,
}

/// How an entry of a page changes in a new checkpoint.
pub enum EntryUpdate {
    Unchanged,
    Absent,
    New(SealedBlob),
}

impl EntryUpdate {
    pub fn for_content(key: &StoreKey, bytes: &[u8], old: Option<&Blob>) -> Result<Self> {
        let hash = blake3::hash(bytes).into();
        if old.is_some_and(|old| old.hash == hash) {
            return Ok(Self::Unchanged);
        }
        Ok(Self::New(SealedBlob {
            hash,
            frame: key.seal(SEALING_CONTEXT, &zstd::bulk::compress(bytes, 1)?)?,
        }))
    }
}
