//! The checkpoint format, version 1.
//!
//! A volume is cut into chunks, and a radix tree of pages maps each chunk's number to its bytes.
//! Chunks and pages are both *blobs*: compressed with zstd, appended to immutable packs, and
//! checked against their BLAKE3 hash when read. A chunk of zeroes, and a page with nothing under
//! it, is absent. The manifest is a JSON object that holds each volume's root, and is named by its
//! own hash. A new checkpoint stores the changed chunks and the pages above them, and shares the
//! rest with its predecessor without depending on that one's row or manifest.

mod blobs;
mod read;
#[cfg(test)]
mod tests;
mod walk;
mod write;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};

use self::blobs::Blob;
pub use self::read::restore;
pub(crate) use self::walk::Walk;
pub use self::write::save;
use crate::id::{AccountId, PackId};
use crate::store::{Store, manifest_path, unreadable};

const VERSION: u32 = 1;
pub const CHUNK_BYTES: u64 = 128 << 10;
/// Entries in a page.
const FANOUT: u64 = 128;
/// The volume under the overlay.
const ROOT_VOLUME: &str = "root";

/// One account's part of the store. Nothing is shared between accounts.
#[derive(Clone, Copy)]
pub struct Shelf<'a> {
    pub store: &'a Store,
    pub account: &'a AccountId,
}

/// A manifest that is in the store, and the new packs that it brought, each with its size.
#[derive(Debug, Clone)]
pub struct Stored {
    pub manifest: String,
    pub packs: Vec<(PackId, i64)>,
    /// The manifest whose packs it shares.
    pub parent: Option<String>,
}

impl Stored {
    pub fn existing(manifest: String) -> Self {
        Self { manifest, packs: Vec::new(), parent: None }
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

/// Stored with postcard. The key is the entry's position in the page.
type Page = BTreeMap<u8, Blob>;

/// A place in the tree: the chunk numbered `first` if `span` is 1, else a page over `span` chunks.
#[derive(Clone, Copy)]
struct Node {
    first: u64,
    span: u64,
}

impl Node {
    fn root(volume_bytes: u64) -> Self {
        let mut span = FANOUT;
        while span < volume_bytes.div_ceil(CHUNK_BYTES) {
            span *= FANOUT;
        }
        Self { first: 0, span }
    }

    fn child(self, position: u8) -> Self {
        let span = self.span / FANOUT;
        Self { first: self.first + u64::from(position) * span, span }
    }
}

impl Shelf<'_> {
    async fn root_volume(self, name: &str) -> Result<Volume> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let read = async { self.store.0.get(&manifest_path(self.account, name)).await?.bytes().await };
        let bytes = read.await.map_err(unreadable(format!("the manifest {name}")))?;
        ensure!(blake3::hash(&bytes).to_string() == name, "the manifest {name} is damaged in the store");
        let Versioned { version } = serde_json::from_slice(&bytes)?;
        ensure!(version == VERSION, "the checkpoint has format {version}, which needs a newer berm");
        let mut manifest: Manifest = serde_json::from_slice(&bytes)?;
        manifest.volumes.remove(ROOT_VOLUME).context("the manifest lists no root volume")
    }

    async fn page(self, blob: &Blob) -> Result<Page> {
        Ok(postcard::from_bytes(&self.blob(blob).await?)?)
    }
}
