//! Verifies that checkpoints can be restored, by reading all their data from the store.

use std::collections::HashMap;

use anyhow::Result;
use berm_storage::manifest::{AccountStore, Depth, Walk};
use berm_storage::{Store, images};
use berm_types::id::AccountId;
use sqlx::PgPool;

/// A checkpoint or a layer to verify.
pub struct CheckpointToVerify {
    pub id: String,
    /// The App, deployment, Environment or build.
    pub owner_id: String,
    /// That of the volume, and those of any memory.
    manifests: Vec<String>,
    image_digest: String,
}

/// Calls `report` with each checkpoint that cannot be restored, and the cause. Returns how many were checked.
pub async fn verify(
    pool: &PgPool,
    store: &Store,
    mut report: impl FnMut(&CheckpointToVerify, &str) -> Result<()>,
) -> Result<usize> {
    let describe = |error: anyhow::Error| format!("{error:#}");
    let mut image_faults = HashMap::new();
    let mut checked = 0;
    for account in sqlx::query_scalar!("SELECT id FROM accounts ORDER BY name").fetch_all(pool).await? {
        let mut walk = Walk::new(AccountStore { store, account: &account }, Depth::Chunks);
        for checkpoint in checkpoints_of(pool, &account).await? {
            let digest = &checkpoint.image_digest;
            if !image_faults.contains_key(digest) {
                let read = images::read(store, digest, &mut tokio::io::sink()).await;
                image_faults.insert(digest.clone(), read.err().map(describe));
            }
            let mut own_fault = None;
            for manifest in &checkpoint.manifests {
                own_fault = own_fault.or(walk.visit(manifest).await.err().map(describe));
            }
            checked += 1;
            // A checkpoint that was deleted meanwhile may have been collected, which is no fault.
            if let Some(fault) = own_fault.as_ref().or(image_faults[digest].as_ref())
                && still_exists(pool, &checkpoint.id).await?
            {
                report(&checkpoint, fault)?;
            }
        }
    }
    Ok(checked)
}

async fn checkpoints_of(pool: &PgPool, account: &AccountId) -> Result<Vec<CheckpointToVerify>> {
    let query = sqlx::query_as!(
        CheckpointToVerify,
        r#"SELECT id AS "id!", owner_id AS "owner_id!", image_digest AS "image_digest!",
            array_remove(ARRAY[manifest, memory ->> 'ram', memory ->> 'devices'], NULL) AS "manifests!"
        FROM (
            SELECT c.id, owner_id, c.manifest, c.memory, image_digest, c.created_at
            FROM checkpoints c JOIN sandboxes s ON s.id = c.sandbox_id WHERE account_id = $1
            UNION ALL SELECT id, build_id, manifest, NULL, image_digest, created_at FROM layers WHERE account_id = $1
        ) stored ORDER BY created_at"#,
        account.as_str()
    );
    Ok(query.fetch_all(pool).await?)
}

async fn still_exists(pool: &PgPool, id: &str) -> Result<bool> {
    Ok(sqlx::query!("SELECT FROM checkpoints WHERE id = $1 UNION SELECT FROM layers WHERE id = $1", id)
        .fetch_optional(pool)
        .await?
        .is_some())
}
