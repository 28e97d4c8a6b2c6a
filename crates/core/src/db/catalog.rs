//! Gives the store what only the database has: each account's key, and where repacked packs are.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use berm_storage::{Backend, Catalog, RepackedPack, Store, StoreKey};
use berm_types::id::AccountId;
use sqlx::PgPool;

use super::root_key::RootKey;

struct DatabaseCatalog {
    pool: PgPool,
    root_key: RootKey,
}

pub async fn open_store(backend: Backend, pool: &PgPool, root_key: &RootKey) -> Result<Store> {
    let catalog = Arc::new(DatabaseCatalog { pool: pool.clone(), root_key: root_key.clone() });
    let shared_key = StoreKey::new(&root_key.derive("berm shared objects 1"));
    Ok(Store::new(backend, catalog, shared_key, has_plain_objects(pool).await?))
}

/// Whether the store may still have objects that are not encrypted.
pub async fn has_plain_objects(pool: &PgPool) -> Result<bool> {
    Ok(sqlx::query_scalar!("SELECT has_plain_objects FROM installation").fetch_one(pool).await?)
}

#[async_trait]
impl Catalog for DatabaseCatalog {
    async fn account_key(&self, account: &AccountId) -> Result<StoreKey> {
        let holder = format!("the store key of {account}");
        sqlx::query!(
            "INSERT INTO account_keys (account_id, wrapped_key) VALUES ($1, $2) ON CONFLICT DO NOTHING",
            account.as_str(),
            self.root_key.seal(&holder, &rand::random::<[u8; 32]>())?
        )
        .execute(&self.pool)
        .await?;
        let wrapped = sqlx::query_scalar!(
            "SELECT wrapped_key FROM account_keys WHERE account_id = $1",
            account.as_str()
        );
        Ok(StoreKey::new(&self.root_key.unseal(&holder, &wrapped.fetch_one(&self.pool).await?)?))
    }

    async fn find_repacked(&self, original_path: &str) -> Result<Option<RepackedPack>> {
        // A condemned replacement is still of use to a reader of a checkpoint that was just deleted.
        let query = sqlx::query_as!(
            RepackedPack,
            r#"SELECT path, original_offsets AS "original_offsets!", blob_ends AS "blob_ends!" FROM objects
            WHERE original_path = $1 ORDER BY condemned_at DESC NULLS FIRST LIMIT 1"#,
            original_path
        );
        Ok(query.fetch_optional(&self.pool).await?)
    }
}
