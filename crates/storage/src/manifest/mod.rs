//! The checkpoint format.
//!
//! A volume is cut into chunks, and a radix tree of pages maps each chunk's number to its bytes.
//! Chunks and pages are both *blobs*: compressed, sealed, appended to immutable packs, and
//! checked against their BLAKE3 hash when read. A chunk of zeroes, and a page with nothing under
//! it, is absent. The manifest is a JSON object that holds each volume's root, and is named by its
//! own hash. A new checkpoint stores the changed chunks and the pages above them, and shares the
//! rest with its predecessor without depending on the predecessor's row or manifest.
//!
//! A guest's RAM and the state of its devices are each stored in the same way, as if they were volumes.

mod blobs;
mod packs;
mod read;
mod repack;
#[cfg(test)]
mod tests;
mod walk;
mod write;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use berm_types::id::AccountId;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use self::blobs::Blob;
pub use self::read::restore;
pub use self::repack::LivePack;
pub use self::walk::{Depth, Needed, Walk};
pub use self::write::save;
use crate::key::StoreKey;
use crate::objects::Object;
use crate::store::{DataLost, ListedObject, Store};

/// The version of manifests and pages. Packs have a version of their own.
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
    /// The packs that were written for this volume, and then the manifest. Empty if nothing had changed.
    pub new_objects: Vec<NewObject>,
    /// The previous manifest, whose packs this manifest shares.
    pub parent: Option<String>,
}

#[derive(Debug, Clone)]
pub struct NewObject {
    pub path: String,
    /// A manifest's size counts as 0.
    pub bytes: i64,
}

impl StoredVolume {
    pub fn existing(manifest: String) -> Self {
        Self { manifest, new_objects: Vec::new(), parent: None }
    }

    pub fn new_bytes(&self) -> i64 {
        self.new_objects.iter().map(|object| object.bytes).sum()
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

impl AccountStore<'_> {
    /// All of the account's packs and manifests.
    pub async fn list(self) -> Result<Vec<ListedObject>> {
        Ok(self.store.list(&format!("accounts/{}", self.account)).try_collect().await?)
    }

    /// Writes a sealed copy of a manifest that is stored in format 1.
    pub async fn seal_manifest(self, name: &str) -> Result<NewObject> {
        self.write_manifest(name, self.read_manifest(name).await?).await
    }

    async fn key(self) -> Result<StoreKey> {
        self.store.key(Some(self.account)).await
    }

    async fn write_manifest(self, name: &str, json: Vec<u8>) -> Result<NewObject> {
        let object = Object::manifest(self.account, name);
        self.store.put(&object, json).await.context("write a manifest to the store")?;
        Ok(NewObject { path: object.sealed_path(&self.key().await?).into(), bytes: 0 })
    }

    async fn read_manifest(self, name: &str) -> Result<Vec<u8>> {
        let pieces = self.store.read(&Object::manifest(self.account, name), 0).await?;
        let json = pieces.try_collect::<Vec<_>>().await?.concat();
        let is_intact = blake3::hash(&json).to_string() == name;
        ensure!(is_intact, DataLost(format!("the manifest {name} is damaged in the store")));
        Ok(json)
    }

    async fn read_root_volume(self, name: &str) -> Result<Volume> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = self.read_manifest(name).await?;
        let Versioned { version } = serde_json::from_slice(&bytes)?;
        ensure!(version == VERSION, "the checkpoint has format {version}, which needs a newer berm");
        let mut manifest: Manifest = serde_json::from_slice(&bytes)?;
        manifest.volumes.remove(ROOT_VOLUME).context("the manifest lists no root volume")
    }

    async fn read_page(self, blob: &Blob) -> Result<Page> {
        let frame = self.read_frames(&blob.pack, &[blob.range()]).await?.concat();
        Ok(postcard::from_bytes(&blob.decode(&self.key().await?, &frame)?)?)
    }
}
