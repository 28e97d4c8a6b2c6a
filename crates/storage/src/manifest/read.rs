//! Rebuilds a volume from the store.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use berm_types::id::PackId;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::blobs::Blob;
use super::{AccountStore, CHUNK_BYTES, FANOUT, Node, Page};
use crate::key::StoreKey;

const PAGES_IN_FLIGHT: usize = 3;
/// Concurrent pack reads for each page in flight.
const PACKS_IN_FLIGHT: usize = 4;
/// Neighbouring chunks are written together, up to this many.
const CHUNKS_PER_WRITE: usize = 16;
/// What direct I/O requires of a buffer's address.
const BUFFER_ALIGNMENT: usize = 4096;

/// Writes the volume of `manifest` into the empty file `target`, leaving holes for absent chunks. After an
/// error the file is incomplete, but holds no wrong byte. `target` may be open for direct I/O, if the volume's
/// size is a multiple of the block size.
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
        let chunks: Vec<_> = (chunks.into_iter().zip(frames))
            .map(|((position, blob), frame)| Chunk { number: node.child(position).first_chunk, blob, frame })
            .collect();
        tokio::task::spawn_blocking(move || write_chunks(&key, &chunks, &target)).await?
    };
    stream::iter(by_pack.into_iter().map(restore).collect::<Vec<_>>())
        .buffer_unordered(PACKS_IN_FLIGHT)
        .try_collect()
        .await
}

/// A chunk as it was read from its pack.
struct Chunk {
    number: u64,
    blob: Blob,
    frame: Bytes,
}

/// `chunks` must be in order.
fn write_chunks(key: &StoreKey, chunks: &[Chunk], target: &File) -> Result<()> {
    let mut memory = vec![0; CHUNKS_PER_WRITE * CHUNK_BYTES as usize + BUFFER_ALIGNMENT];
    let aligned_start = memory.as_ptr().align_offset(BUFFER_ALIGNMENT);
    let buffer = &mut memory[aligned_start..];
    let runs = chunks.chunk_by(|one, next| one.number + 1 == next.number);
    for neighbours in runs.flat_map(|run| run.chunks(CHUNKS_PER_WRITE)) {
        let mut filled = 0;
        for Chunk { blob, frame, .. } in neighbours {
            filled += blob.decode_into(key, frame, &mut buffer[filled..][..CHUNK_BYTES as usize])?;
        }
        let offset = neighbours[0].number * CHUNK_BYTES;
        target.write_all_at(&buffer[..filled], offset).context("write the volume")?;
    }
    Ok(())
}
