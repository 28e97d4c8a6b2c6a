//! Acts on the lifetimes of Environments and the deadlines of E2B sandboxes, and wakes the Environments whose
//! processes should be running.

use anyhow::Result;
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::State;
use berm_core::environments::e2b::deadlines;
use berm_core::environments::lifetime;
use berm_core::environments::processes::services;
use berm_core::workflows::work::Work;
use berm_core::workflows::{e2b, submit};
use berm_types::events::Reason;
use berm_types::failure::Failure;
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

pub async fn enforce_e2b_deadlines(pool: &PgPool) -> Result<()> {
    let candidates = deadlines::overdue(&mut *pool.acquire().await?, None, BATCH_SIZE).await?;
    for candidate in candidates {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &candidate.sandbox_id).await? else { continue };
        let Some(overdue) = deadlines::overdue(&mut db, Some(&sandbox.id), 1).await?.pop() else { continue };
        // A full queue refuses a pause, which must not hold up the other sandboxes.
        match e2b::act_on_deadline(&mut db, &sandbox, overdue.action).await {
            Err(error) if error.is::<Failure>() => continue,
            acted => acted?,
        }
        db.commit().await?;
        tracing::info!(environment = sandbox.owner_id, action = %overdue.action, "reached its deadline");
    }
    Ok(())
}

pub async fn wake_those_kept_awake(pool: &PgPool) -> Result<()> {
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
