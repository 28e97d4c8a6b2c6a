//! Images: read-only erofs files, named by their BLAKE3 digest and kept in the store.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use sqlx::{PgConnection, PgPool};
use tokio::io::AsyncWriteExt;

use crate::store::{Store, image_path, unreadable};

pub const DEFAULT: &str = "default";

pub fn digest_of(file: &Path) -> Result<String> {
    Ok(blake3::Hasher::new().update_reader(std::fs::File::open(file)?)?.finalize().to_string())
}

/// Uploads an image and points `name` at it. Sandboxes keep the image that they were made with.
pub async fn publish(pool: &PgPool, store: &Store, name: &str, digest: &str, file: &Path) -> Result<()> {
    let mut source = tokio::fs::File::open(file).await?;
    let bytes = source.metadata().await?.len();
    let path = image_path(digest);
    if !store.0.head(&path).await.is_ok_and(|stored| stored.size == bytes) {
        let mut upload = BufWriter::new(store.0.clone(), path).with_max_concurrency(2);
        tokio::io::copy(&mut tokio::io::BufReader::with_capacity(1 << 20, &mut source), &mut upload).await?;
        upload.shutdown().await.context("write the image to the store")?;
    }
    sqlx::query(
        "WITH image AS (INSERT INTO images (digest, bytes) VALUES ($2, $3) ON CONFLICT DO NOTHING)
         INSERT INTO image_names (name, digest) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET digest = $2",
    )
    .bind(name)
    .bind(digest)
    .bind(i64::try_from(bytes)?)
    .execute(pool)
    .await?;
    Ok(())
}

pub async fn resolve(db: &mut PgConnection, name: &str) -> Result<Option<String>> {
    Ok(sqlx::query_scalar("SELECT digest FROM image_names WHERE name = $1")
        .bind(name)
        .fetch_optional(db)
        .await?)
}

/// Each name, with the digest and size of the image that it means now.
pub async fn list(pool: &PgPool) -> Result<Vec<(String, String, i64)>> {
    let select = "SELECT name, digest, bytes FROM image_names JOIN images USING (digest) ORDER BY name";
    Ok(sqlx::query_as(select).fetch_all(pool).await?)
}

/// Fetches an image into `file`, verified and synced.
pub async fn download(store: &Store, digest: &str, file: &Path) -> Result<()> {
    let object = store.0.get(&image_path(digest)).await;
    let mut parts = object.map_err(unreadable(format!("the image {digest}")))?.into_stream();
    let mut target = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::create(file).await?);
    let mut hasher = blake3::Hasher::new();
    while let Some(part) = parts.try_next().await? {
        hasher.update(&part);
        target.write_all(&part).await?;
    }
    ensure!(hasher.finalize().to_string() == digest, "the image {digest} is damaged in the store");
    target.flush().await?;
    Ok(target.get_ref().sync_all().await?)
}
