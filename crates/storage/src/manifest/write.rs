//! Stores the changed parts of a volume.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use object_store::ObjectStoreExt;

use super::blobs::{Blob, Entry, Packer};
use super::{
    AccountStore, CHUNK_BYTES, FANOUT, Manifest, Node, Page, ROOT_VOLUME, StoredVolume, VERSION, Volume,
};
use crate::manifest_path;

const CHUNKS_IN_FLIGHT: usize = 4;

/// Stores the chunks of `volume` that the byte ranges `changed` touch, which must not change meanwhile.
/// The others are those of the manifest `parent`, or all zeroes if there is none.
pub async fn save(
    account_store: AccountStore<'_>,
    parent: Option<&str>,
    volume: Arc<File>,
    changed: &[Range<u64>],
) -> Result<StoredVolume> {
    let bytes = volume.metadata()?.len();
    let old = match parent {
        Some(parent) => account_store.root_volume(parent).await?,
        None => Volume { bytes, root: None },
    };
    ensure!(old.bytes == bytes, "the volume is not the size of its last checkpoint");
    let chunks = changed
        .iter()
        .flat_map(|range| range.start / CHUNK_BYTES..range.end.min(bytes).div_ceil(CHUNK_BYTES));

    let mut writer = Writer {
        account_store,
        packer: Packer::new(account_store),
        volume,
        bytes,
        changed: chunks.collect(),
    };
    let root = writer.update(Node::root(bytes), old.root).await?;
    let packs = writer.packer.finish().await?;

    // The manifest goes last, so that none ever points at a missing pack.
    let volumes = BTreeMap::from([(ROOT_VOLUME.to_owned(), Volume { bytes, root })]);
    let json = serde_json::to_vec(&Manifest { version: VERSION, volumes })?;
    let manifest = blake3::hash(&json).to_string();
    if parent != Some(&manifest) {
        let path = manifest_path(account_store.account, &manifest);
        account_store.store.0.put(&path, json.into()).await.context("write a manifest to the store")?;
    }
    Ok(StoredVolume { manifest, packs, parent: parent.map(String::from) })
}

struct Writer<'a> {
    account_store: AccountStore<'a>,
    packer: Packer<'a>,
    volume: Arc<File>,
    bytes: u64,
    changed: BTreeSet<u64>,
}

impl Writer<'_> {
    fn touches(&self, node: Node) -> bool {
        self.changed.range(node.first..node.first + node.span).next().is_some()
    }

    /// Brings the page at `node` up to date. Only pages above a changed chunk are read.
    async fn update(&mut self, node: Node, old: Option<Blob>) -> Result<Option<Blob>> {
        let mut page = match &old {
            Some(blob) => self.account_store.page(blob).await?,
            None => Page::new(),
        };
        let touched = (0..FANOUT as u8).filter(|position| self.touches(node.child(*position)));
        let touched: Vec<_> = touched.map(|position| (position, page.remove(&position))).collect();

        if node.span == FANOUT {
            let (volume, bytes) = (self.volume.clone(), self.bytes);
            let examine = move |(position, old): (u8, Option<Blob>)| {
                let volume = volume.clone();
                tokio::task::spawn_blocking(move || {
                    let entry = read_chunk(&volume, bytes, node.child(position).first, old.as_ref())?;
                    anyhow::Ok((position, entry, old))
                })
            };
            let mut chunks = stream::iter(touched).map(examine).buffered(CHUNKS_IN_FLIGHT);
            while let Some(chunk) = chunks.next().await {
                let (position, entry, old) = chunk??;
                page.extend(self.packer.put(entry, old).await?.map(|blob| (position, blob)));
            }
        } else {
            for (position, old) in touched {
                page.extend(
                    Box::pin(self.update(node.child(position), old)).await?.map(|blob| (position, blob)),
                );
            }
        }
        let entry = match page.is_empty() {
            true => Entry::Absent,
            false => Entry::for_content(&postcard::to_stdvec(&page)?, old.as_ref())?,
        };
        self.packer.put(entry, old).await
    }
}

fn read_chunk(volume: &File, bytes: u64, number: u64, old: Option<&Blob>) -> Result<Entry> {
    static ZEROES: [u8; CHUNK_BYTES as usize] = [0; CHUNK_BYTES as usize];
    let offset = number * CHUNK_BYTES;
    let mut chunk = vec![0; CHUNK_BYTES.min(bytes - offset) as usize];
    volume.read_exact_at(&mut chunk, offset).context("read the volume")?;
    if ZEROES.starts_with(&chunk) { Ok(Entry::Absent) } else { Entry::for_content(&chunk, old) }
}
