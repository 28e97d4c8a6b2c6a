//! Keeps an account whose sandboxes are never idle from holding all workers. When a sandbox has waited for
//! `BERM_TURN_SECONDS`, a busy sandbox of another account is stopped after its running job, and waits
//! in its place. If the workers' disks are full instead, a sandbox of another account leaves its disk.

use anyhow::Result;
use berm_core::engine::{capacity, jobs};
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use sqlx::PgPool;

use super::waiting;
use crate::locking::{cancel_queued_stops, try_lock_sandbox};
use crate::settings::Settings;

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let waiting = waiting::find(pool, settings).await?.for_workers;
    let Some(overdue) = waiting.iter().find(|sandbox| sandbox.is_overdue) else {
        return cancel_queued_stops(pool, capacity::queued_preemptions(pool).await?).await;
    };
    let victim = match capacity::disk_victim(pool, overdue).await? {
        None => capacity::preemption_victim(pool, overdue, settings.turn_duration()).await?,
        found => found,
    };
    if let Some(victim) = victim
        && let Some((mut db, sandbox)) = try_lock_sandbox(pool, &victim).await?
        && sandbox.worker_id.is_some()
        && jobs::queue(&mut db, &victim).await?.iter().all(|job| !job.ahead)
    {
        submit::submit_internal(&mut db, &sandbox, &Work::Stop { reason: Reason::Turn }).await?;
        db.commit().await?;
    }
    Ok(())
}
