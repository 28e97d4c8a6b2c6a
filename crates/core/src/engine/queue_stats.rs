//! Fleet statistics: capacity, and the counts of queued and running jobs, currently and over the last hour.

use anyhow::Result;
use berm_types::workers::{QueueSample, Waiting, WorkerStatus};
use sqlx::PgPool;

pub async fn measure(pool: &PgPool) -> Result<QueueSample> {
    let row = sqlx::query!(
        r#"WITH unfinished AS (
            SELECT status = 'queued' AS is_queued,
                s.worker_id IS NULL AND coalesce(held_back_by = 'fair_share', true) AS needs_worker,
                extract(epoch FROM now() - CASE
                    WHEN s.worker_id IS NULL THEN greatest(created_at, moved_at) ELSE created_at
                END)::float8 AS seconds
            FROM jobs JOIN sandboxes s ON s.id = sandbox_id WHERE finished_at IS NULL
        )
        SELECT date_bin('10 s', now(), 'epoch') AS "at!",
            count(*) FILTER (WHERE NOT is_queued)::int AS "running!",
            count(*) FILTER (WHERE is_queued AND needs_worker)::int AS "for_worker!",
            count(*) FILTER (WHERE is_queued AND NOT needs_worker)::int AS "for_sandbox!",
            max(seconds) FILTER (WHERE is_queued AND needs_worker) AS seconds_for_worker,
            max(seconds) FILTER (WHERE is_queued AND NOT needs_worker) AS seconds_for_sandbox
        FROM unfinished"#
    )
    .fetch_one(pool)
    .await?;
    Ok(QueueSample {
        at: row.at,
        running: row.running,
        for_worker: Waiting { jobs: row.for_worker, seconds: row.seconds_for_worker.unwrap_or(0.0) },
        for_sandbox: Waiting { jobs: row.for_sandbox, seconds: row.seconds_for_sandbox.unwrap_or(0.0) },
    })
}

/// Keeps the first sample of each 10 seconds, whichever scheduler took it.
pub async fn record(pool: &PgPool, sample: &QueueSample) -> Result<()> {
    sqlx::query!(
        "WITH expired AS (DELETE FROM queue_samples WHERE at < $1::timestamptz - interval '1 h')
        INSERT INTO queue_samples (at, running, for_worker, for_sandbox) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        sample.at, sample.running, sample.for_worker as _, sample.for_sandbox as _
    ).execute(pool).await?;
    Ok(())
}

/// Newest first, beginning with the present.
pub async fn history(pool: &PgPool) -> Result<Vec<QueueSample>> {
    let present = measure(pool).await?;
    let earlier = sqlx::query_as!(
        QueueSample,
        "SELECT at, running, for_worker, for_sandbox FROM queue_samples
        WHERE at < $1 AND at >= $1 - interval '1 h' ORDER BY at DESC",
        present.at
    )
    .fetch_all(pool)
    .await?;
    Ok([present].into_iter().chain(earlier).collect())
}

pub struct FleetCapacity {
    /// The memory of the live workers that have disk to spare.
    pub capacity_mib: i64,
    pub used_mib: i64,
    /// The memory of all sandboxes that have unfinished jobs, and do not wait for their accounts' limits.
    pub demand_mib: i64,
    pub workers_out_of_disk: i64,
    /// How many sandboxes wait for their accounts' limits or fair shares.
    pub held_back_sandboxes: i64,
}

pub async fn capacity(pool: &PgPool) -> Result<FleetCapacity> {
    let query = sqlx::query_as!(
        FleetCapacity,
        r#"SELECT coalesce(sum(memory_mib) FILTER (WHERE spare_disk_mib > 0), 0) AS "capacity_mib!",
            coalesce(sum(reported_used_mib), 0)::bigint AS "used_mib!",
            (
                SELECT coalesce(sum(memory_mib), 0) FROM sandboxes
                WHERE id IN (SELECT sandbox_id FROM jobs WHERE finished_at IS NULL) AND coalesce(held_back_by = 'fair_share', true)
            ) AS "demand_mib!",
            (
                SELECT count(*) FROM sandboxes
                WHERE id IN (SELECT sandbox_id FROM jobs WHERE finished_at IS NULL) AND held_back_by IS NOT NULL
            ) AS "held_back_sandboxes!",
            count(*) FILTER (WHERE spare_disk_mib = 0) AS "workers_out_of_disk!"
        FROM workers WHERE status = 'ready' AND heartbeat_at + lease > now()"#
    );
    Ok(query.fetch_one(pool).await?)
}

/// The status of each worker.
pub async fn worker_statuses(pool: &PgPool) -> Result<Vec<WorkerStatus>> {
    Ok(sqlx::query_scalar!("SELECT status FROM workers").fetch_all(pool).await?)
}
