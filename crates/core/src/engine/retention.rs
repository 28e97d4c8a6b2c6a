//! Deletes the rows that are no longer needed.

use anyhow::Result;
use berm_types::id::SandboxId;
use chrono::{DateTime, TimeDelta, Utc};
use sqlx::PgPool;

const KEPT_FOR: TimeDelta = TimeDelta::days(30);

/// Repeats a statement until it affects no rows. Each statement has a `LIMIT`, so that it holds few locks at a
/// time.
macro_rules! in_batches {
    ($pool:expr, $statement:literal, $cutoff:expr) => {
        while sqlx::query!($statement, $cutoff).execute($pool).await?.rows_affected() > 0 {}
    };
}

/// Deletes old idempotency keys, jobs, builds, events and deleted sandboxes.
/// A deleted sandbox stays for as long as a fork, an image or a batch needs data that the sandbox has stored.
pub async fn delete_old_rows(pool: &PgPool) -> Result<()> {
    let cutoff = crate::db::now(pool).await? - KEPT_FOR;
    // A key is older than the end of its job, so it never outlives the job that it replays.
    in_batches!(
        pool,
        "DELETE FROM idempotency_keys
        WHERE (scope, key) IN (SELECT scope, key FROM idempotency_keys WHERE created_at < $1 LIMIT 10000)",
        cutoff
    );
    in_batches!(
        pool,
        "DELETE FROM jobs WHERE id IN (SELECT id FROM jobs WHERE finished_at < $1 LIMIT 10000)",
        cutoff
    );
    in_batches!(
        pool,
        "DELETE FROM builds WHERE id IN (
            SELECT id FROM builds b
            WHERE coalesce(finished_at, created_at) < $1 AND status NOT IN ('queued', 'running')
                AND NOT EXISTS (SELECT FROM image_names WHERE build_id = b.id)
            LIMIT 100
        )",
        cutoff
    );
    in_batches!(
        pool,
        "DELETE FROM objects
        WHERE path IN (SELECT path FROM objects WHERE condemned_at < $1 AND sandbox_id IS NULL LIMIT 10000)",
        cutoff
    );
    delete_old_events(pool, cutoff).await?;
    in_batches!(
        pool,
        "DELETE FROM account_events WHERE id IN (SELECT id FROM account_events WHERE created_at < $1 LIMIT 10000)",
        cutoff
    );
    in_batches!(
        pool,
        "WITH old AS (
            SELECT id FROM sandboxes s
            WHERE deleted_at < $1 AND NOT purging AND stored_bytes = 0
                AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id)
                AND NOT EXISTS (SELECT FROM runs WHERE environment_id = s.owner_id)
            LIMIT 10000
        ), usage AS (
            DELETE FROM usage WHERE sandbox_id IN (SELECT id FROM old)
        )
        DELETE FROM sandboxes WHERE id IN (SELECT id FROM old)",
        cutoff
    );
    Ok(())
}

/// A sandbox keeps its newest 100 events. The old ones among them are marked, so that a collection visits only
/// the sandboxes in which another event has grown old.
async fn delete_old_events(pool: &PgPool, cutoff: DateTime<Utc>) -> Result<()> {
    in_batches!(
        pool,
        "DELETE FROM events WHERE id IN (
            SELECT e.id
            FROM (SELECT DISTINCT sandbox_id FROM events WHERE created_at < $1 AND NOT is_kept) due,
                LATERAL (SELECT id, created_at FROM events WHERE sandbox_id = due.sandbox_id ORDER BY seq DESC OFFSET 100) e
            WHERE e.created_at < $1
            LIMIT 10000
        )",
        cutoff
    );
    in_batches!(
        pool,
        "UPDATE events SET is_kept = true
        WHERE id IN (SELECT id FROM events WHERE created_at < $1 AND NOT is_kept LIMIT 10000)",
        cutoff
    );
    Ok(())
}

pub async fn delete_old_audit_entries(pool: &PgPool, kept_days: u32) -> Result<()> {
    let cutoff = crate::db::now(pool).await? - TimeDelta::days(kept_days.into());
    in_batches!(
        pool,
        "DELETE FROM audit_entries
        WHERE (account_id, seq) IN (SELECT account_id, seq FROM audit_entries WHERE created_at < $1 LIMIT 10000)",
        cutoff
    );
    Ok(())
}

/// The deleted sandboxes that may still have output and patches in the store.
pub async fn sandboxes_to_purge(pool: &PgPool, limit: i64) -> Result<Vec<SandboxId>> {
    Ok(sqlx::query_scalar!("SELECT id FROM sandboxes WHERE purging ORDER BY deleted_at LIMIT $1", limit)
        .fetch_all(pool)
        .await?)
}

/// Takes a sandbox off the purge list, unless it was deleted in the last 30 s. Until then, a worker that has
/// not seen the delete may still store output.
pub async fn mark_purged(pool: &PgPool, id: &SandboxId) -> Result<()> {
    sqlx::query!(
        "UPDATE sandboxes SET purging = false WHERE id = $1 AND deleted_at < now() - interval '30 s'",
        id.as_str()
    )
    .execute(pool)
    .await?;
    Ok(())
}

/// Deletes finished tasks and dead workers from apalis's tables, which apalis never does itself.
pub async fn clear_task_queue(pool: &PgPool) -> Result<()> {
    sqlx::query!("DELETE FROM apalis.jobs WHERE status IN ('Done', 'Killed') OR status = 'Failed' AND attempts >= max_attempts")
        .execute(pool).await?;
    sqlx::query!(
        "DELETE FROM apalis.workers w
        WHERE last_seen < now() - interval '1 day' AND NOT EXISTS (SELECT FROM apalis.jobs WHERE lock_by = w.id)"
    ).execute(pool).await?;
    Ok(())
}
