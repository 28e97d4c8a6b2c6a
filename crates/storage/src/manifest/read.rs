//! Rebuilds a volume from the store.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use berm_types::id::PackId;
use futures::{StreamExt, TryStreamExt, stream};

use super::blobs::Blob;
use super::{AccountStore, CHUNK_BYTES, FANOUT, Node, Page};

const PAGES_IN_FLIGHT: usize = 3;
/// Concurrent pack reads for each page in flight.
const PACKS_IN_FLIGHT: usize = 4;

/// Writes the volume of `manifest` into the empty file `target`, leaving holes for absent chunks. After an
/// error the file is incomplete, but holds no wrong byte.
pub async fn restore(account_store: AccountStore<'_>, manifest: &str, target: Arc<File>) -> Result<()> {
    let volume = account_store.read_root_volume(manifest).await?;
    target.set_len(volume.bytes)?;

    // Descend level by level, to the pages that point at chunks.
    let mut level: Vec<_> = volume.root.map(|blob| (Node::root(volume.bytes), blob)).into_iter().collect();
    while level.first().is_some_and(|(node, _)| node.span > FANOUT) {
        let mut below = Vec::new();
        for (node, blob) in level {
            let page = account_store.read_page(&blob).await?;
            below.extend(page.into_iter().map(|(position, blob)| (node.child(position), blob)));
        }
        level = below;
    }
    let leaves = level.into_iter().map(|(node, blob)| {
        let target = target.clone();
        async move { restore_chunks(account_store, node, account_store.read_page(&blob).await?, target).await }
    });
    stream::iter(leaves.collect::<Vec<_>>()).buffer_unordered(PAGES_IN_FLIGHT).try_collect().await
}

async fn restore_chunks(
    account_store: AccountStore<'_>,
    node: Node,
    page: Page,
    target: Arc<File>,
) -> Result<()> {
    let mut by_pack: HashMap<PackId, Vec<(u8, Blob)>> = HashMap::new();
    for (position, blob) in page {
        by_pack.entry(blob.pack.clone()).or_default().push((position, blob));
    }
    let restore = async |(pack, chunks): (PackId, Vec<(u8, Blob)>)| {
        let ranges: Vec<_> = chunks.iter().map(|(_, blob)| blob.range()).collect();
        let frames = account_store.read_frames(&pack, &ranges).await?;
        let key = account_store.key().await?;
        let target = target.clone();
        tokio::task::spawn_blocking(move || {
            chunks.iter().zip(frames).try_for_each(|((position, blob), frame)| {
                let offset = node.child(*position).first_chunk * CHUNK_BYTES;
                target.write_all_at(&blob.decode(&key, &frame)?, offset).context("write the volume")
            })
        })
        .await?
    };
    stream::iter(by_pack.into_iter().map(restore).collect::<Vec<_>>())
        .buffer_unordered(PACKS_IN_FLIGHT)
        .try_collect()
        .await
}
