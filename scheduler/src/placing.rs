//! Gives sandboxes whose jobs found no worker to one that has room now, longest waiting first.

use anyhow::Result;
use berm_core::id::SandboxId;
use berm_core::{jobs, placement};
use sqlx::PgPool;

pub async fn pass(pool: &PgPool) -> Result<()> {
    let select = "WITH free AS MATERIALIZED (SELECT * FROM live_workers)
                  SELECT s.id FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id
                  WHERE j.finished_at IS NULL AND s.worker_id IS NULL
                      AND EXISTS (SELECT FROM free WHERE isolation = s.isolation AND free_mib >= s.memory_mib)
                  GROUP BY s.id ORDER BY min(j.seq) LIMIT $1";
    for id in sqlx::query_scalar::<_, SandboxId>(select).bind(crate::BATCH).fetch_all(pool).await? {
        let Some((mut db, sandbox)) = crate::lock(pool, &id).await? else { continue };
        if sandbox.worker_id.is_none() && !jobs::queue(&mut db, &id).await?.is_empty() {
            if !placement::dispatch(&mut db, &sandbox).await? {
                // The room is taken. The next pass finds those that still fit.
                break;
            }
            db.commit().await?;
        }
    }
    Ok(())
}
