//! The `jobs` table. It records every mutation of a sandbox, and is the source of truth for pending work.
//!
//! The engine orders jobs and tracks their status. A job's work and outcome are JSON that
//! [`crate::workflows`] interprets. The engine only erases the sensitive fields when the job ends.
//!
//! A statement about one unfinished job tests its `status`. With `finished_at IS NULL`, Postgres would scan the
//! whole index of unfinished jobs instead of looking up the id, because its statistics say that the index is empty.

pub mod order;

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{JobId, SandboxId};
use berm_types::jobs::{JobKind, JobStatus};
use chrono::{DateTime, Utc};
use serde_json::Value;
use sqlx::PgConnection;

use self::order::QueuedJob;
use super::sandboxes::{self, Sandbox};

/// Notified with the id of each job that finishes, and of each batch that has news.
pub const FINISHED_CHANNEL: &str = "berm_job_ended";

/// A job of a sandbox.
#[derive(Debug, Clone)]
pub struct Job {
    pub id: JobId,
    pub sandbox_id: SandboxId,
    /// The App or Environment. For a deployment's sandbox, that is its App.
    pub owner_id: String,
    pub kind: JobKind,
    pub work: Value,
    /// Whether the job goes ahead of all queued jobs. See [`order`].
    pub ahead: bool,
    pub status: JobStatus,
    /// How many times a worker has started the job.
    pub attempts: i32,
    pub started_at: Option<DateTime<Utc>>,
}

pub struct NewJob<'a> {
    pub id: &'a JobId,
    pub kind: JobKind,
    pub work: Value,
    pub ahead: bool,
    pub immediate: bool,
}

/// How a job ended.
pub struct Ending<'a> {
    pub status: JobStatus,
    /// The outcome, serialized as JSON.
    pub outcome: Option<String>,
    pub error: Option<&'a Failure>,
}

pub async fn insert(db: &mut PgConnection, sandbox: &Sandbox, job: NewJob<'_>) -> Result<Job> {
    let query = sqlx::query_as!(
        Job,
        r#"INSERT INTO jobs (id, sandbox_id, account_id, owner_id, kind, work, ahead, immediate)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
        RETURNING id, sandbox_id AS "sandbox_id!", owner_id, kind, work, ahead, status, attempts, started_at"#,
        job.id.as_str(),
        sandbox.id.as_str(),
        sandbox.account_id.as_str(),
        sandbox.client_id(),
        job.kind.as_str(),
        job.work,
        job.ahead,
        job.immediate
    );
    Ok(query.fetch_one(db).await?)
}

/// The sandbox's unfinished jobs, with only the fields that [`order`] needs.
pub async fn queue(db: &mut PgConnection, sandbox: &SandboxId) -> Result<Vec<QueuedJob>> {
    let query = sqlx::query_as!(
        QueuedJob,
        r#"SELECT id, kind, seq, status = 'running' AS "running!", ahead, immediate FROM jobs
        WHERE sandbox_id = $1 AND finished_at IS NULL"#,
        sandbox.as_str()
    );
    Ok(query.fetch_all(db).await?)
}

/// The sandbox's unfinished jobs in full, in the order of their acceptance.
pub async fn unfinished(db: &mut PgConnection, sandbox: &SandboxId) -> Result<Vec<Job>> {
    let query = sqlx::query_as!(
        Job,
        r#"SELECT id, sandbox_id AS "sandbox_id!", owner_id, kind, work, ahead, status, attempts, started_at FROM jobs
        WHERE sandbox_id = $1 AND finished_at IS NULL ORDER BY seq"#,
        sandbox.as_str()
    );
    Ok(query.fetch_all(db).await?)
}

/// Returns `None` if the job has finished, or belongs to no sandbox.
pub async fn get_unfinished(db: &mut PgConnection, id: &JobId) -> Result<Option<Job>> {
    let query = sqlx::query_as!(
        Job,
        r#"SELECT id, sandbox_id AS "sandbox_id!", owner_id, kind, work, ahead, status, attempts, started_at FROM jobs
        WHERE id = $1 AND status IN ('queued', 'running') AND sandbox_id IS NOT NULL"#,
        id.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

/// Whether the job's upload may still be read: as its input until it ends, or as its result for ten minutes more.
/// Returns `None` if there is no such job.
pub async fn needs_upload(db: &mut PgConnection, id: &JobId) -> Result<Option<bool>> {
    let query = sqlx::query_scalar!(
        r#"SELECT finished_at IS NULL OR kind IN ('diff', 'handover') AND finished_at > now() - interval '10 min'
            AS "is_needed!"
        FROM jobs WHERE id = $1"#,
        id.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

/// Check this before a step that must not be repeated if its commit succeeded but the acknowledgement was
/// lost.
pub async fn is_unfinished(db: &mut PgConnection, id: &JobId) -> Result<bool> {
    let query =
        sqlx::query!("SELECT FROM jobs WHERE id = $1 AND status IN ('queued', 'running')", id.as_str());
    Ok(query.fetch_optional(db).await?.is_some())
}

/// Must commit before the guest is touched. The worker that holds the epoch may repeat the call if the
/// acknowledgement of its commit was lost.
pub(crate) async fn mark_running(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId) -> Result<Job> {
    let job = sqlx::query_as!(
        Job,
        r#"UPDATE jobs SET status = 'running', worker_id = $2, attempts = attempts + (status = 'queued')::int,
            started_at = coalesce(started_at, now())
        WHERE id = $1 AND status IN ('queued', 'running')
        RETURNING id, sandbox_id AS "sandbox_id!", owner_id, kind, work, ahead, status, attempts, started_at"#,
        id.as_str(), sandbox.worker_id as _
    ).fetch_one(&mut *db).await?;
    if job.kind.writes() {
        sandboxes::mark_unsaved(db, sandbox).await?;
    }
    Ok(job)
}

pub(crate) async fn requeue(db: &mut PgConnection, job: &Job) -> Result<()> {
    if job.status == JobStatus::Running {
        sqlx::query!(
            "UPDATE jobs SET status = 'queued' WHERE id = $1 AND status = 'running'",
            job.id.as_str()
        )
        .execute(db)
        .await?;
    }
    Ok(())
}

/// Queues the job again in another sandbox, with other work.
pub(crate) async fn move_to(db: &mut PgConnection, job: &Job, sandbox: &Sandbox, work: Value) -> Result<()> {
    sqlx::query!(
        "UPDATE jobs SET sandbox_id = $2, work = $3, status = 'queued' WHERE id = $1",
        job.id.as_str(),
        sandbox.id.as_str(),
        work
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Asks the worker to kill a running job, because a client has cancelled it.
pub(crate) async fn request_kill(db: &mut PgConnection, id: &JobId) -> Result<()> {
    sqlx::query!("UPDATE jobs SET cancel_requested = true WHERE id = $1", id.as_str()).execute(db).await?;
    Ok(())
}

/// Tells the worker that a running job has reached a drain's deadline, and must be moved or killed. Returns false
/// if the job has finished, or is marked already.
pub async fn mark_overdue(db: &mut PgConnection, id: &JobId) -> Result<bool> {
    let updated = sqlx::query!(
        "UPDATE jobs SET overdue = true WHERE id = $1 AND status IN ('queued', 'running') AND NOT overdue",
        id.as_str()
    )
    .execute(db)
    .await?;
    Ok(updated.rows_affected() == 1)
}

/// Call when a sandbox has left its worker, whose deadline then no longer applies.
pub(crate) async fn clear_overdue(db: &mut PgConnection, sandbox: &SandboxId) -> Result<()> {
    sqlx::query!(
        "UPDATE jobs SET overdue = false WHERE sandbox_id = $1 AND finished_at IS NULL AND overdue",
        sandbox.as_str()
    )
    .execute(db)
    .await?;
    Ok(())
}

pub(crate) async fn is_kill_requested(db: &mut PgConnection, id: &JobId) -> Result<bool> {
    Ok(sqlx::query_scalar!("SELECT cancel_requested FROM jobs WHERE id = $1", id.as_str())
        .fetch_one(db)
        .await?)
}

/// Ends a job and notifies its waiters. Erases the parts of its work that can hold a user's text or
/// credentials. Does nothing if the job has already finished.
///
/// `active_at` is indexed, so changing it rewrites every index entry of the sandbox's row. It may therefore lag
/// by half a second.
pub(crate) async fn finish(
    db: &mut PgConnection,
    id: &JobId,
    kind: JobKind,
    ending: Ending<'_>,
) -> Result<()> {
    sqlx::query!(
        "WITH finished AS (
            UPDATE jobs SET status = $2, outcome = $3, error = $4, finished_at = now(),
                work = (work - 'message' - 'step' - 'sealed') #- '{script,command}' #- '{script,env}'
            WHERE id = $1 AND status IN ('queued', 'running') RETURNING id, sandbox_id
        ), touched AS (
            UPDATE sandboxes SET active_at = now()
            WHERE id = (SELECT sandbox_id FROM finished) AND active_at < now() - interval '500 ms'
        )
        SELECT pg_notify($5, id) FROM finished",
        id.as_str(),
        ending.status.as_str(),
        ending.outcome,
        ending.error as _,
        FINISHED_CHANNEL
    )
    .execute(db)
    .await?;
    metrics::counter!("berm_jobs_total", "kind" => kind.as_str(), "status" => ending.status.as_str())
        .increment(1);
    Ok(())
}
