//! Creates an installation's root key.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sqlx::{PgConnection, PgPool};

use crate::apps::secrets;
use crate::db::master_key::{self, MasterKey};
use crate::db::root_key::RootKey;

/// Does nothing if the database has a root key. For a new database, also creates the master key at `path`.
pub async fn create_root_key(path: &Path, pool: &PgPool) -> Result<()> {
    let mut db = pool.begin().await?;
    master_key::lock(&mut db).await?;
    if !master_key::list(&mut db).await?.is_empty() {
        return Ok(());
    }
    let mut root_key = RootKey::from_secret(rand::random());
    // The schema of migration 0001 has no root key. There, the master key itself has sealed all values.
    let fingerprint = sqlx::query_scalar!("DELETE FROM master_key RETURNING fingerprint");
    let master = match fingerprint.fetch_optional(&mut *db).await? {
        None => {
            let folder = std::path::absolute(path)?.with_file_name("");
            std::fs::create_dir_all(&folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
            MasterKey::read_or_create(path)?
        }
        Some(fingerprint) => {
            let master = MasterKey::read(path)?;
            ensure!(fingerprint == master.fingerprint(), master_key::not_accepted(path));
            // A fingerprint of a request cannot be computed again.
            root_key.request_key = master.0.request_key;
            reseal_values(&mut db, &master.0, &root_key).await?;
            master
        }
    };
    master.add(&mut db, &root_key).await?;
    Ok(db.commit().await?)
}

/// Afterwards, retiring the master key leaves nothing that it can open.
async fn reseal_values(db: &mut PgConnection, old: &RootKey, new: &RootKey) -> Result<()> {
    let reseal = |holder: &str, sealed: &[u8]| new.seal(holder, &old.unseal::<Value>(holder, sealed)?);

    for row in sqlx::query!("SELECT sandbox_id, name, value FROM secrets").fetch_all(&mut *db).await? {
        let value = reseal(&secrets::holder(&row.sandbox_id, &row.name), &row.value)?;
        sqlx::query!(
            "UPDATE secrets SET value = $3 WHERE sandbox_id = $1 AND name = $2",
            row.sandbox_id,
            row.name,
            value
        )
        .execute(&mut *db)
        .await?;
    }
    let runs =
        sqlx::query!(r#"SELECT id, secret_env AS "secret_env!" FROM runs WHERE secret_env IS NOT NULL"#);
    for row in runs.fetch_all(&mut *db).await? {
        let value = reseal(row.id.as_str(), &row.secret_env)?;
        sqlx::query!("UPDATE runs SET secret_env = $2 WHERE id = $1", row.id.as_str(), value)
            .execute(&mut *db)
            .await?;
    }
    let connections =
        sqlx::query!(r#"SELECT id, sealed AS "sealed!" FROM connections WHERE sealed IS NOT NULL"#);
    for row in connections.fetch_all(&mut *db).await? {
        let value = reseal(&row.id, &row.sealed)?;
        sqlx::query!("UPDATE connections SET sealed = $2 WHERE id = $1", row.id, value)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}
