//! Templates: the initial contents of an App's folder. Each is a tar.zst in the store, with its `.git`.

use anyhow::{Result, ensure};
use berm_storage::{Object, Store};
use berm_types::apps::Template;
use berm_types::failure::Failure;
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};

pub const DEFAULT: &str = "web";

pub async fn publish(
    pool: &PgPool,
    store: &Store,
    id: &str,
    description: &str,
    archive: Vec<u8>,
) -> Result<()> {
    let digest = blake3::hash(&archive).to_string();
    store.put(&Object::template(&digest), archive).await?;
    sqlx::query!(
        "INSERT INTO templates (id, description, digest) VALUES ($1, $2, $3)
        ON CONFLICT (id) DO UPDATE SET description = $2, digest = $3",
        id,
        description,
        digest
    )
    .execute(pool)
    .await?;
    Ok(())
}

/// The digest of the template's current content. An App keeps the content that it was made with.
pub async fn digest(db: &mut PgConnection, id: &str) -> Result<Option<String>> {
    Ok(sqlx::query_scalar!("SELECT digest FROM templates WHERE id = $1", id).fetch_optional(db).await?)
}

pub async fn list(pool: &PgPool, window: Window) -> Result<Page<Template>> {
    let query = sqlx::query_as!(
        Template,
        "SELECT id, seq, description FROM templates WHERE seq < $1 ORDER BY seq DESC LIMIT $2",
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |template| template.seq))
}

pub async fn delete(pool: &PgPool, id: &str) -> Result<()> {
    let deleted = sqlx::query!("DELETE FROM templates WHERE id = $1", id).execute(pool).await?;
    ensure!(deleted.rows_affected() == 1, Failure::not_found("template"));
    Ok(())
}
