//! Deletes the sandboxes of builds that have ended, and of deployments that have failed or no longer get traffic.

use anyhow::Result;
use berm_core::apps::deployments;
use berm_core::builds;
use berm_core::workflows::deletion;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};

pub async fn pass(pool: &PgPool) -> Result<()> {
    let of_deployments = deployments::retired_sandboxes(pool, BATCH_SIZE).await?;
    let of_builds = builds::retired_sandboxes(pool, BATCH_SIZE).await?;
    for id in of_deployments.into_iter().chain(of_builds) {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &id).await? else { continue };
        deletion::delete_sandbox(&mut db, &sandbox).await?;
        db.commit().await?;
    }
    Ok(())
}
