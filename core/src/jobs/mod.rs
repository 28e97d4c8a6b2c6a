//! Jobs: the record of every mutation of a sandbox. This table is the truth; the queue only tells
//! workers where to look.

mod ending;
pub mod order;
mod work;

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};

pub use self::ending::{ENDED_CHANNEL, Ending, abandon, cancel, end, succeed_with_owner};
pub use self::work::{JobKind, Script, Work};
use crate::events::Reason;
use crate::failure::{Code, Failure};
use crate::id::{AccountId, JobId, SandboxId, WorkerId};
use crate::page::{Page, Window};
use crate::sandboxes::{self, Sandbox};
use crate::{forks, placement, runs};

pub const WAITING_LIMIT: usize = 1000;

names! {
    JobStatus { Queued, Running, Succeeded, Failed, Cancelled, Interrupted }
}

#[derive(Debug, Clone, FromRow)]
pub struct Job {
    pub id: JobId,
    pub seq: i64,
    pub sandbox_id: SandboxId,
    pub owner_id: String,
    pub kind: JobKind,
    #[sqlx(json)]
    pub work: Work,
    pub recovery: bool,
    pub status: JobStatus,
    pub cancel_requested: bool,
    pub worker_id: Option<WorkerId>,
    pub attempts: i32,
    pub http_status: Option<i32>,
    /// JSON.
    pub result: Option<String>,
    #[sqlx(json(nullable))]
    pub error: Option<Failure>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

/// Records a job and sees to its delivery. One that needs no guest and has nothing to wait for
/// ends here, in the same transaction; the result tells whether it did.
pub async fn submit(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId, work: &Work) -> Result<bool> {
    if let Work::Delete = work {
        sandboxes::delete(db, sandbox).await?;
        let job = insert(db, sandbox, id, work).await?;
        let body = serde_json::json!({ "id": sandbox.owner_id, "deleted": true });
        return end(db, &job, Ending::success(sandbox, 200, &body)?).await.map(|()| true);
    }

    let queue = queue(db, &sandbox.id).await?;
    if let Work::Fork(fork) = work {
        forks::admit(db, sandbox, &queue, fork).await?;
    }
    if queue.iter().filter(|job| !job.running).count() >= WAITING_LIMIT {
        bail!(Failure::new(
            Code::TooManyJobs,
            format!("{WAITING_LIMIT} jobs are already waiting on this sandbox.")
        ));
    }
    let job = insert(db, sandbox, id, work).await?;
    match work {
        Work::Stop { .. } if queue.is_empty() && sandbox.worker_id.is_none() => {
            succeed_with_owner(db, sandbox, &job).await.map(|()| true)
        }
        Work::Fork(fork) if queue.is_empty() && !fork.needs_checkpoint(sandbox) => {
            forks::settle(db, sandbox, &job, fork).await.map(|()| true)
        }
        _ => placement::dispatch(db, sandbox).await.map(|_| false),
    }
}

pub(crate) async fn insert(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId, work: &Work) -> Result<Job> {
    Ok(sqlx::query_as(
        "INSERT INTO jobs (id, sandbox_id, account_id, owner_id, kind, work, recovery)
         VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING *",
    )
    .bind(id)
    .bind(&sandbox.id)
    .bind(&sandbox.account_id)
    .bind(&sandbox.owner_id)
    .bind(work.kind())
    .bind(Json(work))
    .bind(matches!(work, Work::Start { reason: Reason::Recovery }))
    .fetch_one(db)
    .await?)
}

/// The sandbox's unfinished jobs, for [`order::next`].
pub async fn queue(db: &mut PgConnection, sandbox: &SandboxId) -> Result<Vec<order::Place>> {
    let select = "SELECT id, kind, seq, status = 'running' AS running, recovery
                  FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL";
    Ok(sqlx::query_as(select).bind(sandbox).fetch_all(db).await?)
}

/// The same jobs in full, as accepted.
pub async fn open(db: &mut PgConnection, sandbox: &SandboxId) -> Result<Vec<Job>> {
    let select = "SELECT * FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL ORDER BY seq";
    Ok(sqlx::query_as(select).bind(sandbox).fetch_all(db).await?)
}

/// Marks a job `running`, which must commit before the guest is touched. Returns `None` if it has
/// ended meanwhile. The holder of the epoch may repeat this if it missed the first answer.
pub async fn begin(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId) -> Result<Option<Job>> {
    let job: Option<Job> = sqlx::query_as(
        "UPDATE jobs SET status = 'running', worker_id = $2, attempts = attempts + (status = 'queued')::int,
             started_at = coalesce(started_at, now())
         WHERE id = $1 AND finished_at IS NULL RETURNING *",
    )
    .bind(id)
    .bind(&sandbox.worker_id)
    .fetch_optional(&mut *db)
    .await?;
    let Some(job) = job else { return Ok(None) };
    if job.kind.runs_user_code() {
        sandboxes::mark_unsaved(db, sandbox).await?;
    }
    if let Work::Run { id, .. } = &job.work {
        runs::begin(db, id).await?;
    }
    Ok(Some(job))
}

pub(crate) async fn requeue(db: &mut PgConnection, job: &Job) -> Result<()> {
    if job.status == JobStatus::Running {
        sqlx::query("UPDATE jobs SET status = 'queued' WHERE id = $1").bind(&job.id).execute(db).await?;
    }
    Ok(())
}

pub async fn get(db: &mut PgConnection, account: &AccountId, id: &JobId) -> Result<Job> {
    let select = "SELECT * FROM jobs WHERE id = $1 AND account_id = $2";
    Ok(sqlx::query_as(select)
        .bind(id)
        .bind(account)
        .fetch_optional(db)
        .await?
        .ok_or(Failure::not_found("job"))?)
}

#[derive(Default)]
pub struct Filter<'a> {
    pub status: Option<JobStatus>,
    pub kind: Option<JobKind>,
    pub owner_id: Option<&'a str>,
}

pub async fn list(
    pool: &PgPool,
    account: &AccountId,
    filter: Filter<'_>,
    window: Window,
) -> Result<Page<Job>> {
    let rows = sqlx::query_as(
        "SELECT * FROM jobs
         WHERE account_id = $1 AND seq < $2 AND ($4::text IS NULL OR status = $4)
             AND ($5::text IS NULL OR kind = $5) AND ($6::text IS NULL OR owner_id = $6)
         ORDER BY seq DESC LIMIT $3",
    )
    .bind(account)
    .bind(window.before)
    .bind(window.rows())
    .bind(filter.status)
    .bind(filter.kind)
    .bind(filter.owner_id)
    // Planned afresh each time, because the best index depends on which filters are set.
    .persistent(false)
    .fetch_all(pool)
    .await?;
    Ok(window.page(rows, |job: &Job| job.seq))
}
