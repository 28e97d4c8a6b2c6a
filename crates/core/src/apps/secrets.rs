//! An App's Secrets, sealed under the master key.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use super::servers;
use crate::db::master_key::MasterKey;
use crate::db::page::{Page, Window};
use crate::engine::sandboxes::Sandbox;
use crate::failure::{Code, Failure};
use crate::id::SandboxId;

const LIMIT: i64 = 100;

/// Names and values.
pub type Values = BTreeMap<String, String>;

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Secret {
    pub name: String,
    #[serde(skip)]
    pub seq: i64,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
}

/// The columns of a [`Secret`].
macro_rules! columns {
    () => {
        "name, seq, created_at, updated_at"
    };
}

pub async fn put(
    db: &mut PgConnection,
    key: &MasterKey,
    sandbox: &Sandbox,
    name: &str,
    value: &str,
) -> Result<()> {
    let upsert = "INSERT INTO secrets (sandbox_id, name, value)
                  SELECT $1, $2, $3 WHERE (SELECT count(*) FROM secrets WHERE sandbox_id = $1 AND name <> $2) < $4
                  ON CONFLICT (sandbox_id, name) DO UPDATE SET value = $3, updated_at = now()";
    let sealed = key.seal(&format!("{}/{name}", sandbox.id), &value)?;
    let stored =
        sqlx::query(upsert).bind(&sandbox.id).bind(name).bind(sealed).bind(LIMIT).execute(&mut *db).await?;
    ensure!(
        stored.rows_affected() == 1,
        Failure::new(Code::LimitReached, format!("An App has at most {LIMIT} Secrets."))
    );
    servers::restart_all(db, sandbox).await
}

pub async fn get(db: &mut PgConnection, sandbox: &SandboxId, name: &str) -> Result<Secret> {
    let select = concat!("SELECT ", columns!(), " FROM secrets WHERE sandbox_id = $1 AND name = $2");
    Ok(sqlx::query_as(select)
        .bind(sandbox)
        .bind(name)
        .fetch_optional(db)
        .await?
        .ok_or(Failure::not_found("Secret"))?)
}

pub async fn delete(db: &mut PgConnection, sandbox: &Sandbox, name: &str) -> Result<()> {
    let delete = "DELETE FROM secrets WHERE sandbox_id = $1 AND name = $2";
    ensure!(
        sqlx::query(delete).bind(&sandbox.id).bind(name).execute(&mut *db).await?.rows_affected() == 1,
        Failure::not_found("Secret")
    );
    servers::restart_all(db, sandbox).await
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Secret>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM secrets WHERE seq < $1 AND sandbox_id = $3 ORDER BY seq DESC LIMIT $2"
    );
    Ok(window.page(window.query(select).bind(sandbox).fetch_all(pool).await?, |secret: &Secret| secret.seq))
}

pub async fn values(db: &mut PgConnection, key: &MasterKey, app: &str) -> Result<Values> {
    let select =
        "SELECT sandbox_id, s.name, value FROM secrets s JOIN apps a USING (sandbox_id) WHERE a.id = $1";
    let rows: Vec<(String, String, Vec<u8>)> = sqlx::query_as(select).bind(app).fetch_all(db).await?;
    rows.into_iter()
        .map(|(sandbox, name, sealed)| {
            key.unseal(&format!("{sandbox}/{name}"), &sealed).map(|value| (name, value))
        })
        .collect()
}
