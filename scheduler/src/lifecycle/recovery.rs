//! Declares silent workers lost, and restarts their sandboxes from the last checkpoint. One
//! that hibernates waits for its worker to return, until a job needs it.

use anyhow::Result;
use berm_core::engine::events::Reason;
use berm_core::id::{SandboxId, WorkerId};
use berm_core::workflows::recovery::{self, Remains};
use chrono::{DateTime, Utc};
use sqlx::PgPool;

use super::database_health::DatabaseHealth;

pub async fn pass(pool: &PgPool, contact: &DatabaseHealth) -> Result<()> {
    // The time first and the contact second, so that an outage in between makes nobody look lost.
    let now: DateTime<Utc> = sqlx::query_scalar("SELECT now()").fetch_one(pool).await?;
    let contact = i64::try_from(contact.unbroken_for().as_millis())?;
    let declare = "UPDATE workers w SET status = 'lost'
                   WHERE status <> 'lost' AND heartbeat_at + lease < $1 AND lease < $2::bigint * interval '1 ms'
                       AND (status <> 'drained' OR EXISTS (SELECT FROM sandboxes s WHERE worker_id = w.id AND (
                           memory_image IS NULL OR EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL))))
                   RETURNING id";
    for worker in sqlx::query_scalar::<_, WorkerId>(declare).bind(now).bind(contact).fetch_all(pool).await? {
        tracing::warn!(%worker, "the worker is lost");
        metrics::counter!("berm_workers_lost_total").increment(1);
    }

    let select = "SELECT s.id, s.epoch FROM sandboxes s JOIN workers w ON w.id = s.worker_id
                  WHERE w.status = 'lost'
                      AND (memory_image IS NULL OR EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL))
                  LIMIT $1";
    for (id, epoch) in
        sqlx::query_as::<_, (SandboxId, i64)>(select).bind(crate::BATCH).fetch_all(pool).await?
    {
        let Some((mut db, sandbox)) = crate::lock(pool, &id).await? else { continue };
        let still_lost =
            sqlx::query_scalar("SELECT EXISTS (SELECT FROM workers WHERE id = $1 AND status = 'lost')");
        if sandbox.epoch == epoch && still_lost.bind(&sandbox.worker_id).fetch_one(&mut *db).await? {
            recovery::recover(&mut db, &sandbox, Reason::WorkerLost, Remains::Checkpoint).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
