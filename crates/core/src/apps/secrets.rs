//! An App's Secrets, sealed under the master key. After a change, the caller must have the App's servers
//! restarted, with [`crate::workflows::submit::reload_servers`].

use anyhow::{Result, ensure};
use berm_types::apps::Secret;
use berm_types::failure::{Code, Failure};
use berm_types::id::SandboxId;
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};
use crate::db::root_key::{RootKey, SecretValues};
use crate::engine::sandboxes::Sandbox;

/// The most Secrets that an App can have.
const MAX_SECRETS: i64 = 100;

/// The name that a Secret is sealed for. It binds the ciphertext to its row.
pub(crate) fn holder(sandbox: &str, name: &str) -> String {
    format!("{sandbox}/{name}")
}

pub async fn put(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    name: &str,
    value: &str,
) -> Result<()> {
    let sealed = key.seal(&holder(sandbox.id.as_str(), name), &value)?;
    let stored = sqlx::query!(
        "INSERT INTO secrets (sandbox_id, name, value)
        SELECT $1, $2, $3 WHERE (SELECT count(*) FROM secrets WHERE sandbox_id = $1 AND name <> $2) < $4
        ON CONFLICT (sandbox_id, name) DO UPDATE SET value = $3, updated_at = now()",
        sandbox.id.as_str(),
        name,
        sealed,
        MAX_SECRETS
    )
    .execute(db)
    .await?;
    ensure!(
        stored.rows_affected() == 1,
        Failure::new(Code::LimitReached, format!("An App has at most {MAX_SECRETS} Secrets."))
    );
    Ok(())
}

pub async fn get(db: &mut PgConnection, sandbox: &SandboxId, name: &str) -> Result<Secret> {
    let query = sqlx::query_as!(
        Secret,
        "SELECT name, seq, created_at, updated_at FROM secrets WHERE sandbox_id = $1 AND name = $2",
        sandbox.as_str(),
        name
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("Secret"))?)
}

pub async fn delete(db: &mut PgConnection, sandbox: &Sandbox, name: &str) -> Result<()> {
    let deleted =
        sqlx::query!("DELETE FROM secrets WHERE sandbox_id = $1 AND name = $2", sandbox.id.as_str(), name)
            .execute(db)
            .await?;
    ensure!(deleted.rows_affected() == 1, Failure::not_found("Secret"));
    Ok(())
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Secret>> {
    let query = sqlx::query_as!(
        Secret,
        "SELECT name, seq, created_at, updated_at FROM secrets WHERE sandbox_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3",
        sandbox.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |secret| secret.seq))
}

pub async fn values(db: &mut PgConnection, key: &RootKey, app: &str) -> Result<SecretValues> {
    let rows = sqlx::query!(
        "SELECT s.sandbox_id, s.name, s.value FROM secrets s JOIN apps a USING (sandbox_id) WHERE a.id = $1",
        app
    );
    let mut values = SecretValues::new();
    for row in rows.fetch_all(db).await? {
        let value = key.unseal(&holder(&row.sandbox_id, &row.name), &row.value)?;
        values.insert(row.name, value);
    }
    Ok(values)
}
