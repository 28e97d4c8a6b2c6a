//! Images: read-only erofs files, named by their BLAKE3 digest and kept in the store.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection, PgPool};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use utoipa::ToSchema;

use crate::db::page::{Page, Window};
use crate::failure::Failure;
use crate::store::{Object, Store, image_path, unreadable};

pub const DEFAULT: &str = "default";

/// 1 to 128 of `a-z 0-9 . _ : -`, beginning with a letter or digit.
#[derive(Debug, Clone, Serialize, Deserialize, sqlx::Type, ToSchema)]
#[serde(try_from = "String")]
#[sqlx(transparent)]
pub struct ImageName(String);

impl Default for ImageName {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

impl FromStr for ImageName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let fits = text.len() <= 128
            && text.starts_with(plain)
            && text.chars().all(|c| plain(c) || "._:-".contains(c));
        fits.then(|| Self(text.into()))
            .ok_or("an image's name is 1 to 128 of `a-z 0-9 . _ : -`, and begins with a letter or digit")
    }
}

impl TryFrom<String> for ImageName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl std::fmt::Display for ImageName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub name: ImageName,
    #[serde(skip)]
    pub seq: i64,
    /// Of what the name means now.
    pub digest: String,
    pub bytes: i64,
    pub created_at: DateTime<Utc>,
}

/// An image that is in the store.
pub struct Uploaded {
    pub digest: String,
}

pub fn digest_of(file: &Path) -> Result<String> {
    Ok(blake3::Hasher::new().update_reader(std::fs::File::open(file)?)?.finalize().to_string())
}

/// The columns of an [`Image`].
macro_rules! columns {
    () => {
        "n.name, n.seq, i.digest, i.bytes, i.created_at"
    };
}

pub async fn upload(pool: &PgPool, store: &Store, file: &Path) -> Result<Uploaded> {
    upload_as(pool, store, tokio::task::block_in_place(|| digest_of(file))?, file).await
}

/// For a file whose digest is known.
pub async fn upload_as(pool: &PgPool, store: &Store, digest: String, file: &Path) -> Result<Uploaded> {
    let mut source = tokio::fs::File::open(file).await?;
    let (bytes, path) = (source.metadata().await?.len(), image_path(&digest));
    // The row comes first, and keeps the collector away.
    let upsert = "INSERT INTO images (digest, bytes) VALUES ($1, $2) ON CONFLICT (digest) DO UPDATE SET needed_at = now()";
    sqlx::query(upsert).bind(&digest).bind(i64::try_from(bytes)?).execute(pool).await?;
    if !store.0.head(&path).await.is_ok_and(|stored| stored.size == bytes) {
        let mut upload = BufWriter::new(store.0.clone(), path).with_max_concurrency(2);
        tokio::io::copy(&mut tokio::io::BufReader::with_capacity(1 << 20, &mut source), &mut upload).await?;
        upload.shutdown().await.context("write the image to the store")?;
    }
    Ok(Uploaded { digest })
}

/// Points `name` at an image. Sandboxes keep the one that they were made with.
pub async fn record(db: &mut PgConnection, name: &ImageName, image: &Uploaded) -> Result<()> {
    let upsert =
        "INSERT INTO image_names (name, digest) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET digest = $2";
    sqlx::query(upsert).bind(name).bind(&image.digest).execute(db).await?;
    Ok(())
}

pub async fn resolve(db: &mut PgConnection, name: &str) -> Result<Option<String>> {
    Ok(sqlx::query_scalar("SELECT digest FROM image_names WHERE name = $1")
        .bind(name)
        .fetch_optional(db)
        .await?)
}

pub async fn get(db: &mut PgConnection, name: &ImageName) -> Result<Image> {
    let select =
        concat!("SELECT ", columns!(), " FROM image_names n JOIN images i USING (digest) WHERE n.name = $1");
    Ok(sqlx::query_as(select).bind(name).fetch_optional(db).await?.ok_or(Failure::not_found("image"))?)
}

pub async fn list(pool: &PgPool, window: Window) -> Result<Page<Image>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM image_names n JOIN images i USING (digest) WHERE n.seq < $1 ORDER BY n.seq DESC LIMIT $2"
    );
    let rows = window.query(select).fetch_all(pool).await?;
    Ok(window.page(rows, |image: &Image| image.seq))
}

pub async fn delete(db: &mut PgConnection, name: &ImageName) -> Result<()> {
    ensure!(name.0 != DEFAULT, Failure::invalid("The image `default` can be replaced, but not deleted."));
    let deleted = sqlx::query("DELETE FROM image_names WHERE name = $1").bind(name).execute(db).await?;
    ensure!(deleted.rows_affected() == 1, Failure::not_found("image"));
    Ok(())
}

/// Deletes the images that have had no name and no sandbox since `old`.
pub async fn collect(pool: &PgPool, store: &Store, old: DateTime<Utc>) -> Result<()> {
    macro_rules! is_used {
        () => {
            "(EXISTS (SELECT FROM image_names WHERE digest = i.digest) OR EXISTS (SELECT FROM sandboxes WHERE image_digest = i.digest))"
        };
    }
    sqlx::query(concat!("UPDATE images i SET needed_at = now() WHERE ", is_used!())).execute(pool).await?;
    let delete = concat!(
        "DELETE FROM images WHERE digest = (SELECT digest FROM images i WHERE needed_at < $1 AND NOT ",
        is_used!(),
        " LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING digest"
    );
    loop {
        // Until this commits, an upload of the same image waits.
        let mut db = pool.begin().await?;
        let Some(digest) = sqlx::query_scalar::<_, String>(delete).bind(old).fetch_optional(&mut *db).await?
        else {
            return Ok(());
        };
        store.delete(&Object(image_path(&digest))).await?;
        db.commit().await?;
    }
}

/// Fails at the end if the bytes were not the image's.
pub(crate) async fn read(store: &Store, digest: &str, target: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let object = store.0.get(&image_path(digest)).await;
    let mut parts = object.map_err(unreadable(format!("the image {digest}")))?.into_stream();
    let mut hasher = blake3::Hasher::new();
    while let Some(part) = parts.try_next().await.map_err(unreadable(format!("the image {digest}")))? {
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
