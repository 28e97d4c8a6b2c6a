//! The repository that a new Environment is cloned from. Its login is stored only until the initialization ends.

use anyhow::Result;
use berm_types::environments::{Checkout, GitCredentials};
use sqlx::PgConnection;

use crate::db::root_key::RootKey;
use crate::engine::sandboxes::Sandbox;

pub async fn store_login(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    login: &GitCredentials,
) -> Result<()> {
    let sealed = key.seal(&sandbox.owner_id, login)?;
    sqlx::query!("UPDATE environments SET repository_login = $2 WHERE id = $1", sandbox.owner_id, sealed)
        .execute(db)
        .await?;
    Ok(())
}

pub async fn login(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
) -> Result<Option<GitCredentials>> {
    let query =
        sqlx::query_scalar!("SELECT repository_login FROM environments WHERE id = $1", sandbox.owner_id);
    query.fetch_one(db).await?.map(|sealed| key.unseal(&sandbox.owner_id, &sealed)).transpose()
}

pub async fn record_clone(db: &mut PgConnection, sandbox: &Sandbox, cloned: &Checkout) -> Result<()> {
    sqlx::query!("UPDATE environments SET repository = $2 WHERE id = $1", sandbox.owner_id, cloned as _)
        .execute(db)
        .await?;
    Ok(())
}
