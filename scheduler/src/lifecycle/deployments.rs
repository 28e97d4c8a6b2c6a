//! Gives production's traffic back to the live deployment, when the deployment that took over its data has failed.

use anyhow::Result;
use berm_core::apps::data;
use berm_core::workflows::deploy;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};

pub async fn resume_holders(pool: &PgPool) -> Result<()> {
    for id in data::holders_without_successor(pool, BATCH_SIZE).await? {
        let Some((mut db, holder)) = try_lock_sandbox(pool, &id).await? else { continue };
        deploy::resume_holder(&mut db, &holder).await?;
        db.commit().await?;
    }
    Ok(())
}
