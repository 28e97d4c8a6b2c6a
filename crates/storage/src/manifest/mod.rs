//! The checkpoint format, version 1.
//!
//! A volume is cut into chunks, and a radix tree of pages maps each chunk's number to its bytes.
//! Chunks and pages are both *blobs*: compressed with zstd, appended to immutable packs, and
//! checked against their BLAKE3 hash when read. A chunk of zeroes, and a page with nothing under
//! it, is absent. The manifest is a JSON object that holds each volume's root, and is named by its
//! own hash. A new checkpoint stores the changed chunks and the pages above them, and shares the
//! rest with its predecessor without depending on the predecessor's row or manifest.

mod blobs;
mod read;
#[cfg(test)]
mod tests;
mod walk;
mod write;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use berm_types::id::{AccountId, PackId};
use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};

use self::blobs::Blob;
pub use self::read::restore;
pub use self::walk::{Depth, Walk};
pub use self::write::save;
use crate::{Object, Store, account_path, manifest_path, pack_path, read_error};

const VERSION: u32 = 1;
pub const CHUNK_BYTES: u64 = 128 << 10;
/// Entries in a page.
const FANOUT: u64 = 128;
/// The volume under the overlay.
const ROOT_VOLUME: &str = "root";

/// One account's part of the store. Nothing is shared between accounts.
#[derive(Clone, Copy)]
pub struct AccountStore<'a> {
    pub store: &'a Store,
    pub account: &'a AccountId,
}

/// A volume whose manifest is in the store.
#[derive(Debug, Clone)]
pub struct StoredVolume {
    pub manifest: String,
    /// The id and size of each pack that was written for this manifest.
    pub packs: Vec<(PackId, i64)>,
    /// The previous manifest, whose packs this manifest shares.
    pub parent: Option<String>,
}

impl StoredVolume {
    pub fn existing(manifest: String) -> Self {
        Self { manifest, packs: Vec::new(), parent: None }
    }

    /// The paths and sizes of the objects that were written for this volume. The manifest's size counts as 0.
    pub fn new_objects(&self, account: &AccountId) -> Vec<(String, i64)> {
        let packs = self.packs.iter().map(|(pack, bytes)| (pack_path(account, pack).to_string(), *bytes));
        packs.chain([(manifest_path(account, &self.manifest).to_string(), 0)]).collect()
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    volumes: BTreeMap<String, Volume>,
}

#[derive(Serialize, Deserialize)]
struct Volume {
    bytes: u64,
    root: Option<Blob>,
}

/// An inner node of the tree, encoded with postcard. The key is the entry's position in the page.
type Page = BTreeMap<u8, Blob>;

/// A position in the tree: a chunk if `span` is 1, else a page that covers `span` chunks.
#[derive(Clone, Copy)]
struct Node {
    first_chunk: u64,
    span: u64,
}

impl Node {
    fn root(volume_bytes: u64) -> Self {
        let mut span = FANOUT;
        while span < volume_bytes.div_ceil(CHUNK_BYTES) {
            span *= FANOUT;
        }
        Self { first_chunk: 0, span }
    }

    fn child(self, position: u8) -> Self {
        let span = self.span / FANOUT;
        Self { first_chunk: self.first_chunk + u64::from(position) * span, span }
    }
}

/// A pack or a manifest in the store.
pub struct ListedObject {
    pub path: String,
    pub bytes: u64,
    pub stored_at: DateTime<Utc>,
}

impl AccountStore<'_> {
    pub async fn list(self) -> Result<Vec<ListedObject>> {
        let found = self.store.backend.list(Some(&account_path(self.account)));
        let listed = found.map_ok(|object| ListedObject {
            path: object.location.to_string(),
            bytes: object.size,
            stored_at: object.last_modified,
        });
        Ok(listed.try_collect().await?)
    }

    pub async fn delete(self, object: &ListedObject) -> Result<()> {
        self.store.delete(&Object(object_store::path::Path::parse(&object.path)?)).await
    }

    async fn read_root_volume(self, name: &str) -> Result<Volume> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let read = async { self.store.backend.get(&manifest_path(self.account, name)).await?.bytes().await };
        let bytes = read.await.map_err(read_error(format!("the manifest {name}")))?;
        ensure!(blake3::hash(&bytes).to_string() == name, "the manifest {name} is damaged in the store");
        let Versioned { version } = serde_json::from_slice(&bytes)?;
        ensure!(version == VERSION, "the checkpoint has format {version}, which needs a newer berm");
        let mut manifest: Manifest = serde_json::from_slice(&bytes)?;
        manifest.volumes.remove(ROOT_VOLUME).context("the manifest lists no root volume")
    }

    async fn read_page(self, blob: &Blob) -> Result<Page> {
        Ok(postcard::from_bytes(&self.read_blob(blob).await?)?)
    }
}
