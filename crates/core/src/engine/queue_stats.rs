//! How many jobs wait and run, now and over the last hour.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgPool};
use utoipa::ToSchema;

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueSample {
    /// The start of the 10 seconds in which it was taken.
    pub at: DateTime<Utc>,
    pub running: i32,
    /// The jobs that wait for a worker to have room.
    #[sqlx(json)]
    pub for_worker: Waiting,
    /// The jobs that wait for those before them in their own sandbox.
    #[sqlx(json)]
    pub for_sandbox: Waiting,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    pub jobs: i32,
    /// The longest wait so far.
    pub seconds: f64,
}

pub async fn measure(pool: &PgPool) -> Result<QueueSample> {
    let select = "WITH open AS (
                      SELECT status, CASE WHEN s.worker_id IS NULL THEN greatest(created_at, moved_at) ELSE created_at END AS since,
                             s.worker_id IS NULL OR state = 'hibernated' AS needs_worker
                      FROM jobs JOIN sandboxes s ON s.id = sandbox_id WHERE finished_at IS NULL
                  ), waits AS (
                      SELECT side, jsonb_build_object('jobs', count(since), 'seconds', coalesce(extract(epoch FROM now() - min(since)), 0)) AS wait
                      FROM unnest(ARRAY[true, false]) side LEFT JOIN open ON needs_worker = side AND status = 'queued' GROUP BY side
                  )
                  SELECT date_bin('10 s', now(), 'epoch') AS at, (SELECT count(*)::int FROM open WHERE status = 'running') AS running,
                         (SELECT wait FROM waits WHERE side) AS for_worker, (SELECT wait FROM waits WHERE NOT side) AS for_sandbox";
    Ok(sqlx::query_as(select).fetch_one(pool).await?)
}

/// Keeps the first of each 10 seconds, whichever scheduler took it.
pub async fn record(pool: &PgPool, sample: &QueueSample) -> Result<()> {
    let insert = "WITH old AS (DELETE FROM queue_samples WHERE at < $1 - interval '1 h')
                  INSERT INTO queue_samples (at, running, for_worker, for_sandbox) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
    let insert = sqlx::query(insert).bind(sample.at).bind(sample.running);
    insert.bind(Json(&sample.for_worker)).bind(Json(&sample.for_sandbox)).execute(pool).await?;
    Ok(())
}

/// Newest first, beginning with the present.
pub async fn history(pool: &PgPool) -> Result<Vec<QueueSample>> {
    let present = measure(pool).await?;
    let select = "SELECT at, running, for_worker, for_sandbox FROM queue_samples
                  WHERE at < $1 AND at >= $1 - interval '1 h' ORDER BY at DESC";
    let earlier = sqlx::query_as(select).bind(present.at).fetch_all(pool).await?;
    Ok([present].into_iter().chain(earlier).collect())
}
