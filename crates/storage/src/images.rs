//! Images in the store: read-only erofs files, each named by its BLAKE3 digest.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::{Object, Store, image_path, read_error};

/// Blocks while it reads the file.
pub fn digest_of(file: &Path) -> Result<String> {
    Ok(blake3::Hasher::new().update_reader(std::fs::File::open(file)?)?.finalize().to_string())
}

/// Does nothing if the store already has the image.
pub async fn upload(store: &Store, digest: &str, file: &Path) -> Result<()> {
    let source = tokio::fs::File::open(file).await?;
    let bytes = source.metadata().await?.len();
    let path = image_path(digest);
    if store.backend.head(&path).await.is_ok_and(|stored| stored.size == bytes) {
        return Ok(());
    }
    let mut upload = BufWriter::new(store.backend.clone(), path).with_max_concurrency(2);
    tokio::io::copy(&mut tokio::io::BufReader::with_capacity(1 << 20, source), &mut upload).await?;
    upload.shutdown().await.context("write the image to the store")
}

pub async fn delete(store: &Store, digest: &str) -> Result<()> {
    store.delete(&Object(image_path(digest))).await
}

/// Copies an image to `target`. Fails after the last byte if the content does not match the digest.
pub async fn read(store: &Store, digest: &str, target: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let object = store.backend.get(&image_path(digest)).await;
    let mut parts = object.map_err(read_error(format!("the image {digest}")))?.into_stream();
    let mut hasher = blake3::Hasher::new();
    while let Some(part) = parts.try_next().await.map_err(read_error(format!("the image {digest}")))? {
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
