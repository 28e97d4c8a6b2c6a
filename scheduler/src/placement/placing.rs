//! Places waiting sandboxes on workers that have enough free memory, in a fair order.

use anyhow::Result;
use berm_core::engine::capacity::{self, WaitingSandbox, WorkerMemory};
use berm_core::engine::{allowance, jobs, placement};
use berm_types::id::{SandboxId, WorkerId};
use sqlx::PgPool;

use super::waiting::{self, Waiting};
use crate::locking::try_lock_sandbox;
use crate::settings::Settings;

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let all = waiting::find(pool, settings).await?;
    note_obstacles(pool, &all).await?;
    if all.for_workers.is_empty() {
        return Ok(());
    }
    let mut workers = capacity::open_workers(pool).await?;
    let mut reserved_workers = Vec::new();
    for waiting in all.for_workers {
        let suitable = workers
            .iter()
            .filter(|worker| is_suitable(worker, &waiting) && !reserved_workers.contains(&worker.id));
        let Some(most_free) = suitable.max_by_key(|worker| worker.free_mib) else { continue };

        if most_free.free_mib >= waiting.memory_mib.into() {
            let chosen = place(pool, &waiting.id, &reserved_workers).await?;
            if let Some(worker) = workers.iter_mut().find(|worker| Some(&worker.id) == chosen.as_ref()) {
                worker.free_mib -= i64::from(waiting.memory_mib);
            }
        } else if waiting.is_overdue {
            // Without a reservation, smaller sandboxes could take each bit of memory as it comes free, for ever.
            reserved_workers.push(most_free.id.clone());
        }
    }
    Ok(())
}

/// Keeps up to date what each sandbox's jobs report as their reason for waiting.
async fn note_obstacles(pool: &PgPool, waiting: &Waiting) -> Result<()> {
    let free = waiting.for_workers.iter().map(|sandbox| (sandbox, None));
    let held_back = waiting.held_back.iter().map(|held| (&held.sandbox, Some(held.obstacle)));
    let changed: Vec<_> =
        free.chain(held_back).filter(|(sandbox, obstacle)| sandbox.held_back_by != *obstacle).collect();
    for (sandbox, obstacle) in changed {
        allowance::set_held_back(&mut *pool.acquire().await?, &sandbox.id, obstacle).await?;
    }
    Ok(())
}

fn is_suitable(worker: &WorkerMemory, waiting: &WaitingSandbox) -> bool {
    worker.isolation == waiting.isolation && worker.memory_mib >= waiting.memory_mib
}

async fn place(pool: &PgPool, id: &SandboxId, reserved_workers: &[WorkerId]) -> Result<Option<WorkerId>> {
    let Some((mut db, sandbox)) = try_lock_sandbox(pool, id).await? else { return Ok(None) };
    if sandbox.worker_id.is_some() || jobs::queue(&mut db, id).await?.is_empty() {
        return Ok(None);
    }
    let chosen = placement::place(&mut db, &sandbox, reserved_workers).await?;
    db.commit().await?;
    Ok(chosen)
}
