//! Places waiting sandboxes on workers that have enough free memory, in a fair order.

use anyhow::Result;
use berm_core::engine::capacity::{self, WaitingSandbox, WorkerMemory};
use berm_core::engine::{jobs, placement};
use berm_types::id::{SandboxId, WorkerId};
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};
use crate::settings::Settings;

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    // The workers are read again only after a placement has changed them.
    let mut cached_workers = None;
    let mut reserved_workers = Vec::new();
    for waiting in capacity::waiting_sandboxes(pool, settings.turn_duration(), BATCH_SIZE).await? {
        let workers = match cached_workers.take() {
            Some(workers) => workers,
            None => capacity::open_workers(pool).await?,
        };
        let suitable = workers
            .iter()
            .filter(|worker| is_suitable(worker, &waiting) && !reserved_workers.contains(&worker.id));
        let most_free = suitable.max_by_key(|worker| worker.free_mib);
        let has_room = most_free.is_some_and(|worker| worker.free_mib >= waiting.memory_mib.into());

        // A hibernated sandbox is not placed: its own worker readmits it.
        if has_room && waiting.worker_id.is_none() {
            place(pool, &waiting.id, &reserved_workers).await?;
            continue;
        }
        // Without a reservation, smaller sandboxes could take each bit of memory as it comes free, for ever.
        if waiting.is_overdue
            && let Some(worker) = most_free
        {
            reserved_workers.push(worker.id.clone());
        }
        cached_workers = Some(workers);
    }
    Ok(())
}

fn is_suitable(worker: &WorkerMemory, waiting: &WaitingSandbox) -> bool {
    worker.isolation == waiting.isolation
        && worker.memory_mib >= waiting.memory_mib
        && waiting.worker_id.as_ref().is_none_or(|own| *own == worker.id)
}

async fn place(pool: &PgPool, id: &SandboxId, reserved_workers: &[WorkerId]) -> Result<()> {
    let Some((mut db, sandbox)) = try_lock_sandbox(pool, id).await? else { return Ok(()) };
    if sandbox.worker_id.is_none() && !jobs::queue(&mut db, id).await?.is_empty() {
        placement::place(&mut db, &sandbox, reserved_workers).await?;
        db.commit().await?;
    }
    Ok(())
}
