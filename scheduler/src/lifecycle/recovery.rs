//! Declares workers lost when they stop renewing their lease, and restarts their sandboxes from the last
//! checkpoint.

use anyhow::Result;
use berm_core::engine::{due, workers};
use berm_core::workflows::recovery::{self, RestartFrom};
use berm_types::events::Reason;
use sqlx::PgPool;

use super::database_health::DatabaseHealth;
use crate::locking::{BATCH_SIZE, try_lock_sandbox};

pub async fn pass(pool: &PgPool, health: &DatabaseHealth) -> Result<()> {
    if !due::is_any_worker_silent(pool).await? {
        return Ok(());
    }
    // The time is read first, so that an outage between the two readings makes no worker look lost.
    let now = berm_core::db::now(pool).await?;
    for worker in workers::declare_lost(pool, now, health.connected_for()).await? {
        tracing::warn!(%worker, "the worker is lost");
        metrics::counter!("berm_workers_lost_total").increment(1);
    }
    for placed in due::sandboxes_on_lost_workers(pool, BATCH_SIZE).await? {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &placed.id).await? else { continue };
        if sandbox.epoch == placed.epoch && workers::is_lost(&mut db, &placed.worker_id).await? {
            recovery::recover(&mut db, &sandbox, Reason::WorkerLost, RestartFrom::Checkpoint).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
