//! Which worker holds a sandbox, and how it hears of work.

use anyhow::Result;
use apalis::prelude::TaskBuilder;
use sqlx::PgConnection;

use crate::id::{SandboxId, WorkerId};
use crate::sandboxes::Sandbox;

/// Serializes placements, so that two cannot take the same free memory.
const PLACEMENT_LOCK: i64 = 0x6265_726d_0001;

/// Tells the sandbox's worker to look at it, after choosing one if need be. Returns false if no
/// worker has room; the scheduler tries again.
pub async fn dispatch(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let worker = match &sandbox.worker_id {
        Some(worker) => Some(worker.clone()),
        None => place(db, sandbox).await?,
    };
    if let Some(worker) = &worker {
        deliver(db, worker, &sandbox.id).await?;
    }
    Ok(worker.is_some())
}

/// Prefers the worker that has the checkpoint cached, then the one with most free memory.
async fn place(db: &mut PgConnection, sandbox: &Sandbox) -> Result<Option<WorkerId>> {
    lock(db).await?;
    Ok(sqlx::query_scalar(
        "UPDATE sandboxes SET worker_id = chosen.id, last_worker_id = chosen.id, epoch = epoch + 1
         FROM (
             SELECT id FROM live_workers WHERE isolation = $2 AND free_mib >= $3
             ORDER BY id IS NOT DISTINCT FROM $4 DESC, free_mib DESC LIMIT 1
         ) chosen
         WHERE sandboxes.id = $1 RETURNING chosen.id",
    )
    .bind(&sandbox.id)
    .bind(sandbox.spec.isolation)
    .bind(sandbox.spec.resources.memory_mib)
    .bind(&sandbox.last_worker_id)
    .fetch_optional(db)
    .await?)
}

/// Counts a hibernating sandbox against its worker's memory again, if there is room.
pub async fn readmit(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    lock(db).await?;
    let update = "UPDATE sandboxes s SET state = 'paused' WHERE id = $1
                      AND (state = 'paused' OR memory_mib <= (SELECT free_mib FROM live_workers WHERE id = s.worker_id))";
    Ok(sqlx::query(update).bind(&sandbox.id).execute(db).await?.rows_affected() == 1)
}

async fn lock(db: &mut PgConnection) -> Result<()> {
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(PLACEMENT_LOCK).execute(db).await?;
    Ok(())
}

/// Queues "look at this sandbox" for a worker. The message says nothing else, so duplicates and
/// reordering are harmless. The worker's id names both its queue and its notification channel.
pub async fn deliver(db: &mut PgConnection, worker: &WorkerId, sandbox: &SandboxId) -> Result<()> {
    // Left unset, apalis takes the time from this host's clock, which may be ahead of Postgres.
    let task = TaskBuilder::new(serde_json::to_vec(sandbox)?).run_at_timestamp(0).build();
    match apalis_postgres::queries::push_tasks(&mut *db, worker.as_str(), vec![task]).await {
        Err(apalis_postgres::Error::Database(error)) => return Err(error.into()),
        other => other?,
    }
    sqlx::query("SELECT pg_notify($1, $2)").bind(worker).bind(sandbox).execute(db).await?;
    Ok(())
}

/// Takes the sandbox from its worker, whose writes are refused from here on. All that is left of
/// it is its last checkpoint.
pub async fn release(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let update = "UPDATE sandboxes SET worker_id = NULL, epoch = epoch + 1, unsaved = false, memory_image = NULL WHERE id = $1";
    sqlx::query(update).bind(&sandbox.id).execute(db).await?;
    Ok(())
}

/// The sandboxes that a worker holds, each with its epoch and whether there is anything to do.
pub async fn held_by(db: &mut PgConnection, worker: &WorkerId) -> Result<Vec<(SandboxId, i64, bool)>> {
    let select = "SELECT id, epoch, rules_changed OR EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
                  FROM sandboxes s WHERE worker_id = $1";
    Ok(sqlx::query_as(select).bind(worker).fetch_all(db).await?)
}
