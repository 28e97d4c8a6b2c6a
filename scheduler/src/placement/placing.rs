//! Gives sandboxes whose jobs found no worker to one that has room now, in a fair order.

use anyhow::Result;
use berm_core::engine::sandboxes::Isolation;
use berm_core::engine::{jobs, placement};
use berm_core::id::WorkerId;
use sqlx::{FromRow, PgPool};

use crate::Settings;

#[derive(FromRow)]
struct Worker {
    id: WorkerId,
    isolation: Isolation,
    memory_mib: i32,
    free_mib: i64,
}

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let (mut known, mut reserved) = (None, Vec::new());
    for waiting in placement::waiting(pool, settings.turn_seconds, crate::BATCH).await? {
        let workers: Vec<Worker> =
            match known.take() {
                Some(workers) => workers,
                None => sqlx::query_as(
                    "SELECT id, isolation, memory_mib, free_mib FROM live_workers WHERE spare_disk_mib > 0",
                )
                .fetch_all(pool)
                .await?,
            };
        let suits = |worker: &&Worker| {
            worker.isolation == waiting.isolation
                && worker.memory_mib >= waiting.memory_mib
                && waiting.worker_id.as_ref().is_none_or(|own| *own == worker.id)
                && !reserved.contains(&worker.id)
        };
        let roomiest = workers.iter().filter(suits).max_by_key(|worker| worker.free_mib);
        if waiting.worker_id.is_some()
            || roomiest.is_none_or(|worker| worker.free_mib < waiting.memory_mib.into())
        {
            // Else smaller sandboxes could take each bit of memory as it comes free, for ever.
            reserved.extend(roomiest.filter(|_| waiting.is_overdue).map(|worker| worker.id.clone()));
            known = Some(workers);
        } else if let Some((mut db, sandbox)) = crate::lock(pool, &waiting.id).await?
            && sandbox.worker_id.is_none()
            && !jobs::queue(&mut db, &sandbox.id).await?.is_empty()
        {
            placement::place(&mut db, &sandbox, &reserved).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
