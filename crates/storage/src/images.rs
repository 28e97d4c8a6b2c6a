//! Images in the store: read-only erofs files, each named by its BLAKE3 digest.

use std::path::Path;

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::objects::Object;
use crate::store::Store;

/// Blocks while it reads the file.
pub fn digest_of(file: &Path) -> Result<String> {
    Ok(blake3::Hasher::new().update_reader(std::fs::File::open(file)?)?.finalize().to_string())
}

/// Does nothing if the store already has the image.
pub async fn upload(store: &Store, digest: &str, file: &Path) -> Result<()> {
    let object = Object::image(digest);
    if store.find_sealed(&object).await?.is_some() {
        return Ok(());
    }
    store.put_stream(&object, ReaderStream::with_capacity(tokio::fs::File::open(file).await?, 1 << 20)).await
}

pub async fn delete(store: &Store, digest: &str) -> Result<()> {
    store.delete(&Object::image(digest)).await
}

/// Copies an image to `target`. Fails after the last byte if the content does not match the digest.
pub async fn read(store: &Store, digest: &str, target: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let mut parts = store.read(&Object::image(digest), 0).await?;
    let mut hasher = blake3::Hasher::new();
    while let Some(part) = parts.try_next().await? {
        hasher.update(&part);
        target.write_all(&part).await?;
    }
    ensure!(hasher.finalize().to_string() == digest, "the image {digest} is damaged in the store");
    Ok(target.flush().await?)
}

/// Fetches an image into `file`, verified and synced.
pub async fn download(store: &Store, digest: &str, file: &Path) -> Result<()> {
    let mut target = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::create(file).await?);
    read(store, digest, &mut target).await?;
    Ok(target.get_ref().sync_all().await?)
}
