//! Takes the sandboxes off the workers that an operator drains. Each sandbox gets a stop job right
//! after its running job. Its remaining jobs then run on another worker. A MicroVM takes its memory along.

use anyhow::Result;
use berm_core::engine::{due, jobs, placement};
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use berm_types::jobs::JobKind;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, cancel_queued_stops, try_lock_sandbox};

pub async fn pass(pool: &PgPool) -> Result<()> {
    if !due::is_any_drain_under_way(pool).await? {
        return Ok(());
    }
    queue_stops(pool).await?;
    mark_jobs_past_deadline(pool).await?;
    cancel_queued_stops(pool, due::needless_drain_stops(pool).await?).await
}

async fn queue_stops(pool: &PgPool) -> Result<()> {
    for placed in due::sandboxes_to_drain(pool, BATCH_SIZE).await? {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &placed.id).await? else { continue };
        let queue = jobs::queue(&mut db, &sandbox.id).await?;
        let is_leaving = queue.iter().any(|job| job.ahead && job.kind == JobKind::Stop);
        if sandbox.worker_id == Some(placed.worker_id) && !is_leaving {
            submit::submit_internal(&mut db, &sandbox, &Work::Stop { reason: Reason::Drain }).await?;
            db.commit().await?;
        }
    }
    Ok(())
}

async fn mark_jobs_past_deadline(pool: &PgPool) -> Result<()> {
    for job in due::jobs_past_drain_deadline(pool).await? {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &job.sandbox_id).await? else { continue };
        if sandbox.epoch == job.epoch && jobs::mark_overdue(&mut db, &job.id).await? {
            placement::dispatch(&mut db, &sandbox).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
