//! The rows of images, and of the names that point at them.
//!
//! A name belongs to one account, or is shared by all. An account's own name hides a shared name.

use std::path::Path;

use anyhow::{Result, ensure};
use berm_storage::Store;
use berm_types::failure::Failure;
use berm_types::id::{AccountId, BuildId, LayerId};
use berm_types::images::{Image, ImageConfig, ImageName};
use berm_types::sandboxes::Resources;
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};
use tokio::task::block_in_place;

use crate::db::page::{Page, Window};

/// What a sandbox or a build starts from.
#[derive(Debug, Clone)]
pub struct ResolvedImage {
    pub digest: String,
    pub config: ImageConfig,
    pub built: Option<BuiltImage>,
}

#[derive(Debug, Clone)]
pub struct BuiltImage {
    pub build: BuildId,
    pub layer: LayerId,
    pub manifest: String,
    /// The size of the build's sandbox.
    pub resources: Resources,
}

impl ResolvedImage {
    pub fn plain(digest: String, config: ImageConfig) -> Self {
        Self { digest, config, built: None }
    }
}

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

/// Points `name` at an uploaded image. Without an `owner`, the name is shared. Sandboxes keep the image that
/// they were made with.
pub async fn record(
    db: &mut PgConnection,
    owner: Option<&AccountId>,
    name: &ImageName,
    image: &ResolvedImage,
) -> Result<()> {
    let built = image.built.as_ref();
    sqlx::query!(
        "INSERT INTO image_names (account_id, name, digest, config, layer_id, build_id) VALUES ($1, $2, $3, $4, $5, $6)
        ON CONFLICT (name, coalesce(account_id, '')) DO UPDATE SET digest = $3, config = $4, layer_id = $5, build_id = $6",
        owner as _,
        name.as_str(),
        image.digest,
        image.config as _,
        built.map(|built| built.layer.as_str()),
        built.map(|built| built.build.as_str())
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The digest of the image `default`, which is always shared and never built.
pub async fn default_digest(db: &mut PgConnection) -> Result<Option<String>> {
    let query = sqlx::query_scalar!(
        "SELECT digest FROM image_names WHERE name = $1 AND account_id IS NULL",
        ImageName::DEFAULT
    );
    Ok(query.fetch_optional(db).await?)
}

/// Like [`resolve`], but `app` and `app:latest` each also find the other, as in Docker.
pub async fn resolve_with_implied_tag(
    db: &mut PgConnection,
    account: &AccountId,
    name: &str,
) -> Result<Option<ResolvedImage>> {
    if let Some(image) = resolve(db, account, name).await? {
        return Ok(Some(image));
    }
    match name.strip_suffix(":latest") {
        Some(untagged) => resolve(db, account, untagged).await,
        None => resolve(db, account, &format!("{name}:latest")).await,
    }
}

/// The image that a name points at. Until the transaction ends, the layer of a built image cannot expire.
///
/// As in E2B, the name of a template with the id of one of its builds as the tag stands for that build.
pub async fn resolve(
    db: &mut PgConnection,
    account: &AccountId,
    name: &str,
) -> Result<Option<ResolvedImage>> {
    let query = sqlx::query!(
        "SELECT digest, config, build_id FROM image_names WHERE name = $2 AND (account_id = $1 OR account_id IS NULL)
        ORDER BY account_id NULLS LAST LIMIT 1",
        account.as_str(),
        name
    );
    let build = match query.fetch_optional(&mut *db).await? {
        Some(row) if row.build_id.is_none() => return Ok(Some(ResolvedImage::plain(row.digest, row.config))),
        row => row.and_then(|row| row.build_id),
    };
    let (template, uuid) = name.split_once(':').filter(|_| build.is_none()).unzip();
    let query = sqlx::query!(
        r#"SELECT b.id AS build, b.config AS "config!: ImageConfig", b.cpus, b.memory_mib, l.id AS layer, l.image_digest,
            l.manifest, l.disk_mib
        FROM builds b JOIN layers l ON l.id = b.layer_id
        WHERE b.account_id = $1 AND (b.id = $2 OR b.template = $3 AND b.uuid = $4) FOR KEY SHARE OF l"#,
        account.as_str(),
        build as _,
        template,
        uuid
    );
    Ok(query.fetch_optional(db).await?.map(|row| {
        let resources = Resources { cpus: row.cpus, memory_mib: row.memory_mib, disk_mib: row.disk_mib };
        let built = BuiltImage { build: row.build, layer: row.layer, manifest: row.manifest, resources };
        ResolvedImage { digest: row.image_digest, config: row.config, built: Some(built) }
    }))
}

/// A query for the names `n` that the account `$1` sees and that meet a condition. Null sees the shared names.
macro_rules! select_images {
    ($condition:literal, $($argument:tt)+) => {
        sqlx::query_as!(
            Image,
            r#"SELECT n.name, n.seq, coalesce(l.manifest, i.digest) AS "digest!", i.bytes + coalesce(l.bytes, 0) AS "bytes!",
                n.account_id IS NULL AS "shared!", n.config, n.build_id, l.disk_mib AS "disk_mib?",
                coalesce(l.created_at, i.created_at) AS "created_at!"
            FROM image_names n JOIN images i USING (digest) LEFT JOIN layers l ON l.id = n.layer_id
            WHERE (
                n.account_id = $1
                OR n.account_id IS NULL AND NOT EXISTS (SELECT FROM image_names WHERE name = n.name AND account_id = $1)
            ) AND "# + $condition,
            $($argument)+
        )
    };
}

pub async fn get(db: &mut PgConnection, account: &AccountId, name: &ImageName) -> Result<Image> {
    let query = select_images!("n.name = $2", account.as_str(), name.as_str());
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("image"))?)
}

pub async fn list(
    pool: &PgPool,
    account: Option<&AccountId>,
    search: Option<&str>,
    window: Window,
) -> Result<Page<Image>> {
    let query = select_images!(
        "($4::text IS NULL OR strpos(lower(n.name), lower($4)) > 0) AND n.seq < $2 ORDER BY n.seq DESC LIMIT $3",
        account as _,
        window.before,
        window.rows_to_fetch(),
        search
    );
    Ok(window.page(query.fetch_all(pool).await?, |image| image.seq))
}

/// Deletes a name of the `owner`, or else a shared name. Returns false if there is no such name.
pub async fn delete(db: &mut PgConnection, owner: Option<&AccountId>, name: &ImageName) -> Result<bool> {
    ensure!(
        owner.is_some() || name.as_str() != ImageName::DEFAULT,
        Failure::invalid("The image `default` can be replaced, but not deleted.")
    );
    let query = sqlx::query!(
        "DELETE FROM image_names WHERE name = $2 AND account_id IS NOT DISTINCT FROM $1",
        owner as _,
        name.as_str()
    );
    Ok(query.execute(db).await?.rows_affected() == 1)
}

/// Deletes the images that have had no name, no layer and no sandbox since `grace_began`.
pub async fn collect(pool: &PgPool, store: &Store, grace_began: DateTime<Utc>) -> Result<()> {
    sqlx::query!(
        "UPDATE images i SET needed_at = now()
        WHERE EXISTS (SELECT FROM image_names WHERE digest = i.digest)
            OR EXISTS (SELECT FROM layers WHERE image_digest = i.digest)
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
                    AND NOT EXISTS (SELECT FROM layers WHERE image_digest = i.digest)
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
