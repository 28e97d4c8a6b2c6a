//! Finds the sandboxes and jobs that the scheduler must act on. The scheduler checks each again under the
//! sandbox's lock.

use std::time::Duration;

use anyhow::Result;
use berm_types::id::{JobId, SandboxId, WorkerId};
use sqlx::{PgConnection, PgPool};

/// How long a sandbox stays in each state without activity.
pub struct IdleLimits {
    pub running_app_seconds: u32,
    pub running_environment_seconds: u32,
    pub paused_seconds: u32,
    /// Also for a container that has paused with processes. Not for a MicroVM that a client has paused.
    pub hibernated_seconds: u32,
}

/// The sandboxes that have been idle for too long. With `only`, checks just that sandbox.
pub async fn idle_sandboxes(
    db: &mut PgConnection,
    limits: &IdleLimits,
    only: Option<&SandboxId>,
    limit: i64,
) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        "SELECT id FROM sandboxes s
        WHERE ($1::text IS NULL OR id = $1)
            AND (
                worker_id IS NOT NULL AND (
                    state = 'running' AND profile <> 'environment' AND active_at < now() - interval '1 s' * $2::bigint
                    OR state = 'running' AND profile = 'environment' AND active_at < now() - interval '1 s' * $3::bigint
                    OR state = 'paused' AND NOT paused_with_processes AND active_at < now() - interval '1 s' * $4::bigint
                    OR state = 'paused' AND paused_with_processes AND active_at < now() - interval '1 s' * $5::bigint
                )
                OR state = 'hibernated' AND requested_state IS DISTINCT FROM 'paused'
                    AND active_at < now() - interval '1 s' * $5::bigint
            )
            AND (state <> 'running' OR awake_until < now() AND NOT is_kept_awake(s))
            AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
        LIMIT $6",
        only as _,
        i64::from(limits.running_app_seconds),
        i64::from(limits.running_environment_seconds),
        i64::from(limits.paused_seconds),
        i64::from(limits.hibernated_seconds),
        limit
    );
    Ok(query.fetch_all(db).await?)
}

pub struct DueJob {
    pub id: JobId,
    pub sandbox_id: SandboxId,
}

/// The running jobs whose sandbox has hibernated, and has been without a worker for `time`.
pub async fn jobs_stranded_for(pool: &PgPool, time: Duration, limit: i64) -> Result<Vec<DueJob>> {
    let query = sqlx::query_as!(
        DueJob,
        "SELECT j.id, s.id AS sandbox_id FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id
        WHERE finished_at IS NULL AND status = 'running' AND s.worker_id IS NULL AND moved_at + interval '1 s' * $1 < now()
        LIMIT $2",
        time.as_secs_f64(),
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

pub async fn jobs_queued_for(pool: &PgPool, time: Duration, limit: i64) -> Result<Vec<DueJob>> {
    let query = sqlx::query_as!(
        DueJob,
        r#"SELECT id, sandbox_id AS "sandbox_id!" FROM jobs
        WHERE finished_at IS NULL AND status = 'queued' AND sandbox_id IS NOT NULL
            AND created_at + interval '1 s' * $1 < now()
        ORDER BY seq LIMIT $2"#,
        time.as_secs_f64(),
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

/// A sandbox, and the worker that holds it.
pub struct PlacedSandbox {
    pub id: SandboxId,
    pub worker_id: WorkerId,
    pub epoch: i64,
}

/// Whether any worker is lost, or has let its lease lapse.
pub async fn is_any_worker_silent(pool: &PgPool) -> Result<bool> {
    let query = sqlx::query_scalar!(
        r#"SELECT EXISTS (
            SELECT FROM workers WHERE status = 'lost' OR heartbeat_at + lease < now()
        ) AS "is_silent!""#
    );
    Ok(query.fetch_one(pool).await?)
}

pub async fn sandboxes_on_lost_workers(pool: &PgPool, limit: i64) -> Result<Vec<PlacedSandbox>> {
    let query = sqlx::query_as!(
        PlacedSandbox,
        "SELECT s.id, w.id AS worker_id, s.epoch FROM sandboxes s JOIN workers w ON w.id = s.worker_id
        WHERE w.status = 'lost' LIMIT $1",
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

/// Whether any worker is being drained, or any stop for a drain is still queued.
pub async fn is_any_drain_under_way(pool: &PgPool) -> Result<bool> {
    let query = sqlx::query_scalar!(
        r#"SELECT EXISTS (SELECT FROM workers WHERE drain OR drain_deadline IS NOT NULL)
            OR EXISTS (SELECT FROM jobs WHERE finished_at IS NULL AND work ->> 'reason' = 'drain') AS "is_under_way!""#
    );
    Ok(query.fetch_one(pool).await?)
}

/// The sandboxes on draining workers that have no stop queued. After a failed stop, for example when the
/// store is unreachable, a sandbox is skipped for 5 s.
pub async fn sandboxes_to_drain(pool: &PgPool, limit: i64) -> Result<Vec<PlacedSandbox>> {
    let query = sqlx::query_as!(
        PlacedSandbox,
        "SELECT s.id, w.id AS worker_id, s.epoch FROM sandboxes s JOIN workers w ON w.id = s.worker_id
        WHERE drain AND status <> 'lost' AND NOT EXISTS (
            SELECT FROM jobs WHERE sandbox_id = s.id AND ahead AND kind = 'stop'
                AND (finished_at IS NULL OR status = 'failed' AND finished_at > now() - interval '5 s')
        )
        LIMIT $1",
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

/// A running job, and the epoch under which it runs.
pub struct RunningJob {
    pub id: JobId,
    pub sandbox_id: SandboxId,
    pub epoch: i64,
}

/// The commands, Runs and build steps still running on a worker whose drain deadline has passed.
pub async fn jobs_past_drain_deadline(pool: &PgPool) -> Result<Vec<RunningJob>> {
    let query = sqlx::query_as!(
        RunningJob,
        "SELECT j.id, s.id AS sandbox_id, s.epoch
        FROM jobs j JOIN sandboxes s ON s.id = sandbox_id JOIN workers w ON w.id = s.worker_id
        WHERE drain_deadline < now() AND finished_at IS NULL AND j.status = 'running' AND kind IN ('command', 'run', 'build_step')
            AND NOT overdue"
    );
    Ok(query.fetch_all(pool).await?)
}

/// The sandboxes that have a stop queued for a drain, though their worker is no longer being drained.
pub async fn needless_drain_stops(pool: &PgPool) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        "SELECT s.id FROM jobs j JOIN sandboxes s ON s.id = sandbox_id
        WHERE finished_at IS NULL AND j.status = 'queued' AND work ->> 'reason' = 'drain'
            AND NOT EXISTS (SELECT FROM workers WHERE id = s.worker_id AND drain)"
    );
    Ok(query.fetch_all(pool).await?)
}
