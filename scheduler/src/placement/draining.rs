//! Takes the sandboxes off the workers that an operator drains. Each gets a stop that comes right
//! after its running job, and the jobs behind that are placed anew.

use anyhow::Result;
use berm_core::engine::{due, jobs, placement};
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use berm_types::jobs::JobKind;
use sqlx::PgPool;

use crate::locking::{BATCH, lock, withdraw_stops};

pub async fn pass(pool: &PgPool) -> Result<()> {
    queue_stops(pool).await?;
    kill_jobs_past_deadline(pool).await?;
    withdraw_stops(pool, due::needless_drain_stops(pool).await?).await
}

async fn queue_stops(pool: &PgPool) -> Result<()> {
    for placed in due::sandboxes_to_drain(pool, BATCH).await? {
        let Some((mut db, sandbox)) = lock(pool, &placed.id).await? else { continue };
        let queue = jobs::queue(&mut db, &sandbox.id).await?;
        let is_leaving = queue.iter().any(|job| job.ahead && job.kind == JobKind::Stop);
        if sandbox.worker_id == Some(placed.worker_id) && !is_leaving {
            submit::submit_internal(&mut db, &sandbox, &Work::Stop { reason: Reason::Drain }).await?;
            db.commit().await?;
        }
    }
    Ok(())
}

async fn kill_jobs_past_deadline(pool: &PgPool) -> Result<()> {
    for job in due::jobs_past_drain_deadline(pool).await? {
        let Some((mut db, sandbox)) = lock(pool, &job.sandbox_id).await? else { continue };
        if jobs::request_kill_for_drain(&mut db, &job.id).await? {
            placement::dispatch(&mut db, &sandbox).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
