//! Deletes the sandboxes of deployments that have failed, or no longer get traffic.

use anyhow::Result;
use berm_core::apps::deployments;
use berm_core::engine::sandboxes;
use sqlx::PgPool;

pub async fn pass(pool: &PgPool) -> Result<()> {
    for id in deployments::retired(pool, crate::BATCH).await? {
        let Some((mut db, sandbox)) = crate::lock(pool, &id).await? else { continue };
        sandboxes::delete(&mut db, &sandbox).await?;
        db.commit().await?;
    }
    Ok(())
}
