//! Copies the blobs of a pack that are still needed into a new, smaller pack.
//!
//! Pages and manifests keep naming the original pack, and the database says where its blobs are now. So a
//! repack changes no checkpoint, and no worker's cache.

use std::collections::BTreeMap;

use anyhow::Result;
use berm_types::id::PackId;

use super::blobs::{self, Blob};
use super::packs::{LENGTH_BYTES, Pack};
use super::{AccountStore, NewObject};
use crate::key::FRAME_OVERHEAD;
use crate::store::RepackedPack;

/// The blobs of one pack that checkpoints need.
pub struct LivePack {
    id: PackId,
    by_offset: BTreeMap<u32, LiveBlob>,
}

struct LiveBlob {
    hash: [u8; 32],
    length: u32,
}

impl LivePack {
    pub(super) fn new(id: PackId) -> Self {
        Self { id, by_offset: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, blob: &Blob) {
        self.by_offset.insert(blob.offset, LiveBlob { hash: blob.hash, length: blob.length });
    }

    /// The most that the blobs take after a repack, which seals those that are plain.
    pub fn bytes(&self) -> i64 {
        let overhead = (LENGTH_BYTES + FRAME_OVERHEAD) as i64;
        self.by_offset.values().map(|blob| i64::from(blob.length) + overhead).sum()
    }
}

impl AccountStore<'_> {
    /// Verifies each blob first, so that a damaged pack stays in place for the operator to repair.
    pub async fn repack(self, live: &LivePack) -> Result<(NewObject, RepackedPack)> {
        let blobs: Vec<_> = (live.by_offset.iter())
            .map(|(offset, blob)| Blob {
                hash: blob.hash,
                pack: live.id.clone(),
                offset: *offset,
                length: blob.length,
            })
            .collect();
        let ranges: Vec<_> = blobs.iter().map(Blob::range).collect();
        let frames = self.read_frames(&live.id, &ranges).await?;
        let key = self.key().await?;

        let filling = tokio::task::spawn_blocking(move || {
            let mut pack = Pack::new();
            let mut blob_ends = Vec::new();
            for (blob, frame) in blobs.iter().zip(frames) {
                blob.decode(&key, &frame)?;
                blob_ends.push(pack.append(&blobs::seal_if_plain(&key, &frame)?).end.cast_signed());
            }
            anyhow::Ok((pack, blob_ends))
        });
        let (pack, blob_ends) = filling.await??;
        let object = pack.upload(self).await?;
        let original_offsets = live.by_offset.keys().map(|offset| offset.cast_signed()).collect();
        let location = RepackedPack { path: object.path.clone(), original_offsets, blob_ends };
        Ok((object, location))
    }
}
