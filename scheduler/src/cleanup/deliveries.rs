//! Clears the queue's tables, which apalis leaves to grow. A message is only a hint, so none is
//! worth keeping once it is taken, or its worker is gone.

use anyhow::Result;
use sqlx::PgPool;

pub async fn pass(pool: &PgPool) -> Result<()> {
    sqlx::query(
        "DELETE FROM apalis.jobs WHERE id IN (
             SELECT id FROM apalis.jobs
             WHERE (status <> 'Pending' AND coalesce(lock_at, run_at) < now() - interval '10 s')
                 OR job_type NOT IN (SELECT id FROM workers WHERE status IN ('ready', 'draining'))
             FOR UPDATE SKIP LOCKED
         )",
    )
    .execute(pool)
    .await?;
    sqlx::query(
        "DELETE FROM apalis.workers w
         WHERE last_seen < now() - interval '1 day' AND NOT EXISTS (SELECT FROM apalis.jobs WHERE lock_by = w.id)",
    )
    .execute(pool)
    .await?;
    Ok(())
}
