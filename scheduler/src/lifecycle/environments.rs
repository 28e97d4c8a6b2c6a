//! Deletes the Environments whose lifetime has ended, and wakes those whose processes should be running.

use anyhow::Result;
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::State;
use berm_core::environments::lifetime;
use berm_core::environments::processes::services;
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};

pub async fn delete_expired(pool: &PgPool) -> Result<()> {
    let candidates = lifetime::expired(&mut *pool.acquire().await?, None, BATCH_SIZE).await?;
    for id in candidates {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &id).await? else { continue };
        let is_still_expired = !lifetime::expired(&mut db, Some(&id), 1).await?.is_empty();
        if is_still_expired {
            submit::submit_internal(&mut db, &sandbox, &Work::Delete).await?;
            db.commit().await?;
            tracing::info!(environment = sandbox.owner_id, "deleted at the end of its lifetime");
        }
    }
    Ok(())
}

pub async fn wake_after_shutdown(pool: &PgPool) -> Result<()> {
    let candidates = services::sandboxes_to_wake(&mut *pool.acquire().await?, BATCH_SIZE).await?;
    for id in candidates {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &id).await? else { continue };
        if sandbox.state == State::Hibernated && jobs::queue(&mut db, &id).await?.is_empty() {
            submit::submit_internal(&mut db, &sandbox, &Work::Start { reason: Reason::Recovery }).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
