//! Visits everything that manifests point at, to verify it or to find which packs are in use. Blobs that
//! manifests share are read once.

use std::collections::HashSet;

use anyhow::Result;
use berm_types::id::PackId;

use super::blobs::Blob;
use super::{AccountStore, FANOUT, Node};
use crate::{manifest_path, pack_path};

/// How much of a manifest a [`Walk`] reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only the pages, which name every pack that the manifest needs.
    Pages,
    /// The pages and the chunks, so that all data is checked.
    Chunks,
}

pub struct Walk<'a> {
    account_store: AccountStore<'a>,
    depth: Depth,
    /// The pack and offset of each blob that was verified, together with everything below it.
    verified: HashSet<(PackId, u32)>,
    packs: HashSet<PackId>,
    manifests: HashSet<String>,
}

impl<'a> Walk<'a> {
    pub fn new(account_store: AccountStore<'a>, depth: Depth) -> Self {
        Self {
            account_store,
            depth,
            verified: HashSet::new(),
            packs: HashSet::new(),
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

    /// The paths of the visited manifests, and of all packs that they need.
    pub fn reached(&self) -> HashSet<String> {
        let account = self.account_store.account;
        let packs = self.packs.iter().map(|pack| pack_path(account, pack));
        let manifests = self.manifests.iter().map(|name| manifest_path(account, name));
        packs.chain(manifests).map(|path| path.to_string()).collect()
    }

    fn is_verified(&self, blob: &Blob) -> bool {
        self.verified.contains(&(blob.pack.clone(), blob.offset))
    }

    async fn descend(&mut self, node: Node, blob: Blob) -> Result<()> {
        if self.is_verified(&blob) {
            return Ok(());
        }
        let page = self.account_store.read_page(&blob).await?;
        self.packs.extend(page.values().chain([&blob]).map(|blob| blob.pack.clone()));
        if node.span > FANOUT {
            for (position, child) in page {
                Box::pin(self.descend(node.child(position), child)).await?;
            }
        } else if self.depth == Depth::Chunks {
            let unread: Vec<_> = page.into_values().filter(|chunk| !self.is_verified(chunk)).collect();
            for chunks in unread.chunk_by(|one, next| one.pack == next.pack) {
                let ranges: Vec<_> = chunks.iter().map(Blob::range).collect();
                let frames = self.account_store.read_frames(&chunks[0].pack, &ranges).await?;
                for (chunk, frame) in chunks.iter().zip(frames) {
                    chunk.decode(&frame)?;
                    self.verified.insert((chunk.pack.clone(), chunk.offset));
                }
            }
        }
        self.verified.insert((blob.pack, blob.offset));
        Ok(())
    }
}
