//! Templates: what an App's folder starts as. Each is a tar.zst in the store, with its `.git`.

use anyhow::{Result, ensure};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::db::page::{Page, Window};
use crate::failure::Failure;
use crate::store::{Object, Store};

pub const DEFAULT: &str = "web";

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Template {
    /// What a new App takes as its `template_id`.
    pub id: String,
    #[serde(skip)]
    pub seq: i64,
    pub description: String,
    /// An App keeps the content that it was made with.
    #[serde(skip)]
    pub digest: String,
}

/// The columns of a [`Template`].
macro_rules! columns {
    () => {
        "id, seq, description, digest"
    };
}

pub async fn publish(
    pool: &PgPool,
    store: &Store,
    id: &str,
    description: &str,
    archive: Vec<u8>,
) -> Result<()> {
    let digest = blake3::hash(&archive).to_string();
    store.put(&Object::template(&digest), archive).await?;
    let upsert = "INSERT INTO templates (id, description, digest) VALUES ($1, $2, $3)
                  ON CONFLICT (id) DO UPDATE SET description = $2, digest = $3";
    sqlx::query(upsert).bind(id).bind(description).bind(digest).execute(pool).await?;
    Ok(())
}

pub async fn find(db: &mut PgConnection, id: &str) -> Result<Option<Template>> {
    Ok(sqlx::query_as(concat!("SELECT ", columns!(), " FROM templates WHERE id = $1"))
        .bind(id)
        .fetch_optional(db)
        .await?)
}

pub async fn list(pool: &PgPool, window: Window) -> Result<Page<Template>> {
    let rows = window
        .query(concat!("SELECT ", columns!(), " FROM templates WHERE seq < $1 ORDER BY seq DESC LIMIT $2"))
        .fetch_all(pool)
        .await?;
    Ok(window.page(rows, |template: &Template| template.seq))
}

pub async fn delete(pool: &PgPool, id: &str) -> Result<()> {
    let deleted = sqlx::query("DELETE FROM templates WHERE id = $1").bind(id).execute(pool).await?;
    ensure!(deleted.rows_affected() == 1, Failure::not_found("template"));
    Ok(())
}
