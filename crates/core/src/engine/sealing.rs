//! Encrypts the objects that version 1 of the store kept in plain form, and records when none are left.
//! [Repacking](super::repacking) does this for packs and manifests.

use anyhow::Result;
use berm_storage::Store;
use chrono::{DateTime, Utc};
use sqlx::PgPool;

use super::sandboxes;
use crate::db::catalog;

pub async fn seal_plain_objects(pool: &PgPool, store: &Store, grace_began: DateTime<Utc>) -> Result<()> {
    if !catalog::has_plain_objects(pool).await? {
        return Ok(());
    }
    let mut left = store.seal_shared_objects(grace_began).await?;
    // A Run with a long record and no `stored_bytes` is from before that column.
    let with_plain_runs = sqlx::query!(
        "SELECT id, account_id FROM sandboxes s WHERE EXISTS (
            SELECT FROM runs WHERE environment_id = s.owner_id AND stored_bytes = 0
                AND (output_bytes > octet_length(output) OR patch_bytes > octet_length(patch))
        )"
    );
    for sandbox in with_plain_runs.fetch_all(pool).await? {
        let sealed = store.seal_runs(&sandbox.account_id, &sandbox.id, grace_began).await;
        if sandboxes::read(&mut *pool.acquire().await?, &sandbox.id).await?.is_some() {
            left += sealed?;
        } else {
            // The sandbox was deleted meanwhile, and its purge may have missed the new copies.
            store.delete_runs(&sandbox.id).await?;
        }
    }
    if left == 0 {
        sqlx::query!("UPDATE installation SET has_plain_objects = EXISTS (SELECT FROM objects WHERE NOT is_sealed AND sandbox_id IS NOT NULL)")
            .execute(pool)
            .await?;
    }
    Ok(())
}
