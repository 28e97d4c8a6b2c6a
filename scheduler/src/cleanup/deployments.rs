//! Deletes the sandboxes of deployments that have failed, or no longer get traffic.

use anyhow::Result;
use berm_core::apps::deployments;
use berm_core::workflows::deletion;
use sqlx::PgPool;

use crate::locking::{BATCH, lock};

pub async fn pass(pool: &PgPool) -> Result<()> {
    for id in deployments::retired_sandboxes(pool, BATCH).await? {
        let Some((mut db, sandbox)) = lock(pool, &id).await? else { continue };
        deletion::delete_sandbox(&mut db, &sandbox).await?;
        db.commit().await?;
    }
    Ok(())
}
