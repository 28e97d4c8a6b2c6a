//! Visits everything that manifests point at, to verify it or to find which packs are in use. Blobs that
//! manifests share are read once.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use berm_types::id::PackId;

use super::blobs::Blob;
use super::repack::LivePack;
use super::{AccountStore, FANOUT, Node};
use crate::objects::Object;

/// How much of a manifest a [`Walk`] reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only the pages, which name every pack that the manifest needs.
    Pages,
    /// The pages and the chunks, so that all data is checked.
    Chunks,
}

/// Why the visited manifests need an object.
pub enum Needed {
    Pack(LivePack),
    Manifest { name: String },
}

pub struct Walk<'a> {
    account_store: AccountStore<'a>,
    depth: Depth,
    /// The pack and offset of each blob that was verified, together with everything below it.
    verified: HashSet<(PackId, u32)>,
    packs: HashMap<PackId, LivePack>,
    manifests: HashSet<String>,
}

impl<'a> Walk<'a> {
    pub fn new(account_store: AccountStore<'a>, depth: Depth) -> Self {
        Self {
            account_store,
            depth,
            verified: HashSet::new(),
            packs: HashMap::new(),
            manifests: HashSet::new(),
        }
    }

    pub async fn visit(&mut self, manifest: &str) -> Result<()> {
        if !self.manifests.contains(manifest) {
            let volume = self.account_store.read_root_volume(manifest).await?;
            if let Some(root) = volume.root {
                self.descend(Node::root(volume.bytes), root).await?;
            }
            self.manifests.insert(manifest.into());
        }
        Ok(())
    }

    /// The original path of each pack that the manifests visited so far need.
    pub fn pack_paths(&self) -> HashSet<String> {
        self.packs.keys().map(|id| self.account_store.pack_path(id).into()).collect()
    }

    /// The visited manifests and all packs that they need, by path. A pack is under its original path. A
    /// manifest is under both its plain path and its sealed path.
    pub async fn into_needed(self) -> Result<HashMap<String, Needed>> {
        let mut needed = HashMap::new();
        for (id, live) in self.packs {
            needed.insert(self.account_store.pack_path(&id).into(), Needed::Pack(live));
        }
        for name in self.manifests {
            let object = Object::manifest(self.account_store.account, &name);
            for path in [object.plain_path(), object.sealed_path(&self.account_store.key().await?)] {
                needed.insert(path.into(), Needed::Manifest { name: name.clone() });
            }
        }
        Ok(needed)
    }

    fn is_verified(&self, blob: &Blob) -> bool {
        self.verified.contains(&(blob.pack.clone(), blob.offset))
    }

    async fn descend(&mut self, node: Node, blob: Blob) -> Result<()> {
        if self.is_verified(&blob) {
            return Ok(());
        }
        let page = self.account_store.read_page(&blob).await?;
        for needed in page.values().chain([&blob]) {
            self.packs
                .entry(needed.pack.clone())
                .or_insert_with_key(|id| LivePack::new(id.clone()))
                .add(needed);
        }
        if node.span > FANOUT {
            for (position, child) in page {
                Box::pin(self.descend(node.child(position), child)).await?;
            }
        } else if self.depth == Depth::Chunks {
            let key = self.account_store.key().await?;
            let unread: Vec<_> = page.into_values().filter(|chunk| !self.is_verified(chunk)).collect();
            for chunks in unread.chunk_by(|one, next| one.pack == next.pack) {
                let ranges: Vec<_> = chunks.iter().map(Blob::range).collect();
                let frames = self.account_store.read_frames(&chunks[0].pack, &ranges).await?;
                for (chunk, frame) in chunks.iter().zip(frames) {
                    chunk.decode(&key, &frame)?;
                    self.verified.insert((chunk.pack.clone(), chunk.offset));
                }
            }
        }
        self.verified.insert((blob.pack, blob.offset));
        Ok(())
    }
}
