//! Stores the changed parts of a volume.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};

use super::blobs::{Blob, EntryUpdate};
use super::packs::PackWriter;
use super::{
    AccountStore, CHUNK_BYTES, FANOUT, Manifest, Node, Page, ROOT_VOLUME, StoredVolume, VERSION, Volume,
};
use crate::key::StoreKey;

const CHUNKS_IN_FLIGHT: usize = 4;

/// Stores the chunks of `volume` that overlap the byte ranges `changed`. These chunks must not change
/// meanwhile. All other chunks are taken from the manifest `parent`, or are zeroes if there is no parent.
pub async fn save(
    account_store: AccountStore<'_>,
    parent: Option<&str>,
    volume: Arc<File>,
    changed: &[Range<u64>],
) -> Result<StoredVolume> {
    let bytes = volume.metadata()?.len();
    let old = match parent {
        Some(parent) => account_store.read_root_volume(parent).await?,
        None => Volume { bytes, root: None },
    };
    ensure!(old.bytes == bytes, "the volume is not the size of its last checkpoint");
    let chunks = changed
        .iter()
        .flat_map(|range| range.start / CHUNK_BYTES..range.end.min(bytes).div_ceil(CHUNK_BYTES));

    let mut writer = TreeWriter {
        account_store,
        key: account_store.key().await?,
        pack_writer: PackWriter::new(account_store),
        volume,
        bytes,
        changed: chunks.collect(),
    };
    let root = writer.update(Node::root(bytes), old.root).await?;
    let mut new_objects = writer.pack_writer.finish().await?;

    // The manifest goes last, so that no manifest ever points at a missing pack.
    let volumes = BTreeMap::from([(ROOT_VOLUME.to_owned(), Volume { bytes, root })]);
    let json = serde_json::to_vec(&Manifest { version: VERSION, volumes })?;
    let manifest = blake3::hash(&json).to_string();
    if parent != Some(&manifest) {
        new_objects.push(account_store.write_manifest(&manifest, json).await?);
    }
    Ok(StoredVolume { manifest, new_objects, parent: parent.map(String::from) })
}

struct TreeWriter<'a> {
    account_store: AccountStore<'a>,
    key: StoreKey,
    pack_writer: PackWriter<'a>,
    volume: Arc<File>,
    bytes: u64,
    /// The numbers of the changed chunks.
    changed: BTreeSet<u64>,
}

impl TreeWriter<'_> {
    fn has_changes_under(&self, node: Node) -> bool {
        self.changed.range(node.first_chunk..node.first_chunk + node.span).next().is_some()
    }

    /// Brings the page at `node` up to date. Only pages above a changed chunk are read.
    async fn update(&mut self, node: Node, old: Option<Blob>) -> Result<Option<Blob>> {
        let mut page = match &old {
            Some(blob) => self.account_store.read_page(blob).await?,
            None => Page::new(),
        };
        let changed_positions =
            (0..FANOUT as u8).filter(|position| self.has_changes_under(node.child(*position)));
        let changed_entries: Vec<_> =
            changed_positions.map(|position| (position, page.remove(&position))).collect();

        if node.span == FANOUT {
            let volume = self.volume.clone();
            let key = self.key.clone();
            let bytes = self.bytes;
            let spawn_read = move |(position, old): (u8, Option<Blob>)| {
                let volume = volume.clone();
                let key = key.clone();
                tokio::task::spawn_blocking(move || {
                    let entry = match read_chunk(&volume, bytes, node.child(position).first_chunk)? {
                        Some(chunk) => EntryUpdate::for_content(&key, &chunk, old.as_ref())?,
                        None => EntryUpdate::Absent,
                    };
                    anyhow::Ok((position, entry, old))
                })
            };
            let mut chunks = stream::iter(changed_entries).map(spawn_read).buffered(CHUNKS_IN_FLIGHT);
            while let Some(chunk) = chunks.next().await {
                let (position, entry, old) = chunk??;
                if let Some(blob) = self.pack_writer.put(entry, old).await? {
                    page.insert(position, blob);
                }
            }
        } else {
            for (position, old) in changed_entries {
                if let Some(blob) = Box::pin(self.update(node.child(position), old)).await? {
                    page.insert(position, blob);
                }
            }
        }
        let entry = if page.is_empty() {
            EntryUpdate::Absent
        } else {
            EntryUpdate::for_content(&self.key, &postcard::to_stdvec(&page)?, old.as_ref())?
        };
        self.pack_writer.put(entry, old).await
    }
}

/// Returns `None` for a chunk of zeroes.
fn read_chunk(volume: &File, bytes: u64, number: u64) -> Result<Option<Vec<u8>>> {
    static ZEROES: [u8; CHUNK_BYTES as usize] = [0; CHUNK_BYTES as usize];
    let offset = number * CHUNK_BYTES;
    let mut chunk = vec![0; CHUNK_BYTES.min(bytes - offset) as usize];
    volume.read_exact_at(&mut chunk, offset).context("read the volume")?;
    Ok(Some(chunk).filter(|chunk| !ZEROES.starts_with(chunk)))
}
