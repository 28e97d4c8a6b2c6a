//! Takes the sandboxes off the workers that an operator drains. Each gets a stop that comes right
//! after its running job, and the jobs behind that are placed anew.

use anyhow::Result;
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, JobKind, Work};
use berm_core::engine::placement;
use berm_core::id::{JobId, SandboxId, WorkerId};
use sqlx::PgPool;

pub async fn pass(pool: &PgPool) -> Result<()> {
    // After a stop that failed, as when the store is away, the next waits a while.
    let select = "SELECT s.id, w.id FROM sandboxes s JOIN workers w ON w.id = s.worker_id WHERE drain AND status <> 'lost'
                    AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND ahead AND kind = 'stop' AND (
                        finished_at IS NULL OR status = 'failed' AND finished_at > now() - interval '5 s'))
                  LIMIT $1";
    for (id, worker) in
        sqlx::query_as::<_, (SandboxId, WorkerId)>(select).bind(crate::BATCH).fetch_all(pool).await?
    {
        let Some((mut db, sandbox)) = crate::lock(pool, &id).await? else { continue };
        let is_leaving =
            jobs::queue(&mut db, &id).await?.iter().any(|job| job.ahead && job.kind == JobKind::Stop);
        if sandbox.worker_id == Some(worker) && !is_leaving {
            jobs::submit(&mut db, &sandbox, &JobId::random(), &Work::Stop { reason: Reason::Drain }).await?;
            db.commit().await?;
        }
    }

    let select = "SELECT s.id, j.id FROM jobs j JOIN sandboxes s ON s.id = sandbox_id JOIN workers w ON w.id = s.worker_id
                  WHERE drain_deadline < now() AND finished_at IS NULL AND j.status = 'running'
                    AND kind IN ('command', 'run') AND NOT cancel_requested";
    for (id, job) in sqlx::query_as::<_, (SandboxId, JobId)>(select).fetch_all(pool).await? {
        let Some((mut db, sandbox)) = crate::lock(pool, &id).await? else { continue };
        let update = "UPDATE jobs SET cancel_requested = true, overdue = true WHERE id = $1 AND finished_at IS NULL AND NOT cancel_requested";
        if sqlx::query(update).bind(job).execute(&mut *db).await?.rows_affected() == 1 {
            placement::dispatch(&mut db, &sandbox).await?;
            db.commit().await?;
        }
    }

    let select = "SELECT s.id FROM jobs j JOIN sandboxes s ON s.id = sandbox_id LEFT JOIN workers w ON w.id = s.worker_id
                  WHERE finished_at IS NULL AND j.status = 'queued' AND work ->> 'reason' = 'drain' AND drain IS NOT true";
    crate::withdraw_stops(pool, select).await
}
