//! Forgets keys, jobs, events and deleted sandboxes after 30 days.

use anyhow::Result;
use sqlx::PgPool;

/// In batches, so that no statement holds many locks. A key is older than its job's end, and so
/// never outlives the job that it replays.
const DELETES: [&str; 5] = [
    "DELETE FROM idempotency_keys WHERE (scope, key) IN (SELECT scope, key FROM idempotency_keys WHERE created_at < $1 LIMIT 10000)",
    "DELETE FROM jobs WHERE id IN (SELECT id FROM jobs WHERE finished_at < $1 LIMIT 10000)",
    "DELETE FROM objects WHERE path IN (SELECT path FROM objects WHERE condemned_at < $1 AND sandbox_id IS NULL LIMIT 10000)",
    "DELETE FROM events WHERE id IN (
         SELECT id FROM events e WHERE created_at < $1
           AND seq < (SELECT seq FROM events WHERE sandbox_id = e.sandbox_id ORDER BY seq DESC OFFSET 99 LIMIT 1)
         LIMIT 10000)",
    "WITH old AS (SELECT id FROM sandboxes s WHERE deleted_at < $1 AND NOT purging
                    AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id) LIMIT 10000),
          usage AS (DELETE FROM usage WHERE sandbox_id IN (SELECT id FROM old))
     DELETE FROM sandboxes WHERE id IN (SELECT id FROM old)",
];

pub async fn forget(pool: &PgPool) -> Result<()> {
    let old: chrono::DateTime<chrono::Utc> =
        sqlx::query_scalar("SELECT now() - interval '30 days'").fetch_one(pool).await?;
    for delete in DELETES {
        while sqlx::query(delete).bind(old).execute(pool).await?.rows_affected() > 0 {}
    }
    Ok(())
}
