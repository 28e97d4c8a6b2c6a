//! The rows of images, and of the names that point at them.

use std::path::Path;

use anyhow::{Result, ensure};
use berm_storage::Store;
use berm_types::failure::Failure;
use berm_types::images::{Image, ImageName};
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};
use tokio::task::block_in_place;

use crate::db::page::{Page, Window};

/// Stores an image's file, and returns its digest.
pub async fn upload(pool: &PgPool, store: &Store, file: &Path) -> Result<String> {
    let digest = block_in_place(|| berm_storage::images::digest_of(file))?;
    upload_as(pool, store, &digest, file).await?;
    Ok(digest)
}

/// Like [`upload`], for a file whose digest is already known.
pub async fn upload_as(pool: &PgPool, store: &Store, digest: &str, file: &Path) -> Result<()> {
    let bytes = i64::try_from(tokio::fs::metadata(file).await?.len())?;
    // The row comes first, so that the collector leaves the object alone.
    sqlx::query!("INSERT INTO images (digest, bytes) VALUES ($1, $2) ON CONFLICT (digest) DO UPDATE SET needed_at = now()", digest, bytes)
        .execute(pool).await?;
    berm_storage::images::upload(store, digest, file).await
}

/// Points `name` at an uploaded image. Sandboxes keep the image that they were made with.
pub async fn record(db: &mut PgConnection, name: &ImageName, digest: &str) -> Result<()> {
    sqlx::query!(
        "INSERT INTO image_names (name, digest) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET digest = $2",
        name.as_str(),
        digest
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The digest that a name points at.
pub async fn resolve(db: &mut PgConnection, name: &str) -> Result<Option<String>> {
    Ok(sqlx::query_scalar!("SELECT digest FROM image_names WHERE name = $1", name).fetch_optional(db).await?)
}

pub async fn get(db: &mut PgConnection, name: &ImageName) -> Result<Image> {
    let query = sqlx::query_as!(
        Image,
        "SELECT n.name, n.seq, i.digest, i.bytes, i.created_at FROM image_names n JOIN images i USING (digest)
        WHERE n.name = $1",
        name.as_str()
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("image"))?)
}

pub async fn list(pool: &PgPool, window: Window) -> Result<Page<Image>> {
    let query = sqlx::query_as!(
        Image,
        "SELECT n.name, n.seq, i.digest, i.bytes, i.created_at FROM image_names n JOIN images i USING (digest)
        WHERE n.seq < $1 ORDER BY n.seq DESC LIMIT $2",
        window.before, window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |image| image.seq))
}

pub async fn delete(db: &mut PgConnection, name: &ImageName) -> Result<()> {
    ensure!(
        name.as_str() != ImageName::DEFAULT,
        Failure::invalid("The image `default` can be replaced, but not deleted.")
    );
    let deleted = sqlx::query!("DELETE FROM image_names WHERE name = $1", name.as_str()).execute(db).await?;
    ensure!(deleted.rows_affected() == 1, Failure::not_found("image"));
    Ok(())
}

/// Deletes the images that have had no name and no sandbox since `grace_began`.
pub async fn collect(pool: &PgPool, store: &Store, grace_began: DateTime<Utc>) -> Result<()> {
    sqlx::query!(
        "UPDATE images i SET needed_at = now()
        WHERE EXISTS (SELECT FROM image_names WHERE digest = i.digest)
            OR EXISTS (SELECT FROM sandboxes WHERE image_digest = i.digest)"
    )
    .execute(pool)
    .await?;
    loop {
        // Until this transaction commits, an upload of the same image waits.
        let mut db = pool.begin().await?;
        let deleted = sqlx::query_scalar!(
            "DELETE FROM images WHERE digest = (
                SELECT digest FROM images i WHERE needed_at < $1
                    AND NOT EXISTS (SELECT FROM image_names WHERE digest = i.digest)
                    AND NOT EXISTS (SELECT FROM sandboxes WHERE image_digest = i.digest)
                LIMIT 1 FOR UPDATE SKIP LOCKED
            )
            RETURNING digest",
            grace_began
        );
        let Some(digest) = deleted.fetch_optional(&mut *db).await? else { return Ok(()) };
        berm_storage::images::delete(store, &digest).await?;
        db.commit().await?;
    }
}
