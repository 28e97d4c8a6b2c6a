//! Reads back from the store all that checkpoints need.

use std::collections::HashMap;

use anyhow::Result;
use sqlx::{FromRow, PgPool};

use super::images;
use crate::accounts;
use crate::id::CheckpointId;
use crate::manifest::{Shelf, Walk};
use crate::store::Store;

#[derive(FromRow)]
pub struct Listed {
    pub id: CheckpointId,
    /// The App, deployment or Environment.
    pub owner_id: String,
    manifest: String,
    image_digest: String,
}

/// Tells `report` of each checkpoint that cannot be restored, and returns how many were checked.
pub async fn verify(
    pool: &PgPool,
    store: &Store,
    mut report: impl FnMut(&Listed, &str) -> Result<()>,
) -> Result<usize> {
    let (mut image_faults, mut checked) = (HashMap::new(), 0);
    for account in accounts::list(pool).await? {
        let select = "SELECT c.id, owner_id, c.manifest, image_digest FROM checkpoints c JOIN sandboxes s ON s.id = c.sandbox_id
                      WHERE account_id = $1 ORDER BY seq";
        let mut walk = Walk::new(Shelf { store, account: &account.id }, true);
        for checkpoint in sqlx::query_as::<_, Listed>(select).bind(&account.id).fetch_all(pool).await? {
            let digest = &checkpoint.image_digest;
            if !image_faults.contains_key(digest) {
                let read = images::read(store, digest, &mut tokio::io::sink()).await;
                image_faults.insert(digest.clone(), read.err().map(|error| format!("{error:#}")));
            }
            let own_fault = walk.visit(&checkpoint.manifest).await.err().map(|error| format!("{error:#}"));
            checked += 1;
            // One that was deleted meanwhile may have been collected.
            let still_listed = sqlx::query_scalar("SELECT EXISTS (SELECT FROM checkpoints WHERE id = $1)")
                .bind(&checkpoint.id);
            if let Some(fault) = own_fault.as_ref().or(image_faults[digest].as_ref())
                && still_listed.fetch_one(pool).await?
            {
                report(&checkpoint, fault)?;
            }
        }
    }
    Ok(checked)
}
