//! Jobs: the record of every mutation of a sandbox. This table is the truth; the queue only tells
//! workers where to look.

mod ending;
pub mod order;
mod work;

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};

pub(crate) use self::ending::yield_to_cancel;
pub use self::ending::{ENDED_CHANNEL, Ending, abandon, cancel, end, succeed_with_owner};
pub use self::work::{FileEdit, JobKind, Script, Work};
use super::checkpoints::{self, CheckpointKind, Label};
use super::placement;
use super::sandboxes::{self, Sandbox};
use crate::accounts::Scope;
use crate::apps::{commits, deployments};
use crate::db::page::{Page, Window};
use crate::environments::{forks, runs};
use crate::failure::{Code, Failure};
use crate::id::{JobId, SandboxId, WorkerId};
use crate::manifest::Stored;

const WAITING_LIMIT: usize = 1000;

names! {
    JobStatus { Queued, Running, Succeeded, Failed, Cancelled, Interrupted }
}

#[derive(Debug, Clone, FromRow)]
pub struct Job {
    pub id: JobId,
    pub seq: i64,
    pub sandbox_id: SandboxId,
    /// The App or Environment. For a deployment's sandbox, that is its App.
    pub owner_id: String,
    pub kind: JobKind,
    #[sqlx(json)]
    pub work: Work,
    pub ahead: bool,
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

/// The columns of the [`Job`] `j`.
macro_rules! columns {
    () => {
        "j.id, j.seq, j.sandbox_id, j.owner_id, j.kind, j.work, j.ahead, j.status, j.cancel_requested, j.worker_id,
         j.attempts, j.http_status, j.result, j.error, j.created_at, j.started_at, j.finished_at"
    };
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
    match work {
        Work::Fork(fork) => forks::admit(db, sandbox, &queue, fork).await?,
        // Jobs that are ahead may yet lead to the expected revision.
        Work::Rollback(rollback) if queue.is_empty() => _ = rollback.check(db, sandbox).await?,
        Work::Rollback(rollback) => _ = checkpoints::get(db, &sandbox.id, &rollback.snapshot_id).await?,
        Work::Deploy(deploy) => deployments::admit(db, sandbox, deploy).await?,
        Work::Restore { commit_id } => _ = commits::get(db, &sandbox.owner_id, commit_id).await?,
        _ => {}
    }
    if queue.iter().filter(|job| !job.running).count() >= WAITING_LIMIT && !work.goes_ahead() {
        bail!(Failure::new(
            Code::TooManyJobs,
            format!("{WAITING_LIMIT} jobs are already waiting on this sandbox.")
        ));
    }
    let job = insert(db, sandbox, id, work).await?;
    if queue.is_empty() && settle_without_guest(db, sandbox, &job).await? {
        return Ok(true);
    }
    placement::dispatch(db, sandbox).await.map(|()| false)
}

/// Ends the job whose turn it is, if the last checkpoint can answer it. Returns whether it did.
pub async fn settle_without_guest(db: &mut PgConnection, sandbox: &Sandbox, job: &Job) -> Result<bool> {
    let saved = sandbox.manifest.clone().filter(|_| !sandbox.unsaved);
    match (&job.work, saved) {
        (Work::Stop { .. }, _) if sandbox.worker_id.is_none() => succeed_with_owner(db, sandbox, job).await?,
        (Work::Reload, _) if sandbox.server_host.is_none() => succeed_with_owner(db, sandbox, job).await?,
        (Work::Fork(fork), _) if !fork.needs_checkpoint(sandbox) => {
            forks::settle(db, sandbox, job, fork).await?
        }
        (Work::Checkpoint { name }, Some(manifest)) => {
            let label = Label { name: name.clone(), ..Label::new(CheckpointKind::Manual) };
            let checkpoint =
                checkpoints::record(db, sandbox, &label, &Stored::existing(manifest), true).await?;
            end(db, job, Ending::success(sandbox, 201, &checkpoint)?).await?;
        }
        (Work::Rollback(rollback), Some(_)) if sandbox.worker_id.is_none() => {
            rollback.apply(db, sandbox).await?;
            succeed_with_owner(db, sandbox, job).await?;
        }
        _ => return Ok(false),
    }
    Ok(true)
}

pub(crate) async fn insert(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId, work: &Work) -> Result<Job> {
    Ok(sqlx::query_as(concat!(
        "INSERT INTO jobs AS j (id, sandbox_id, account_id, owner_id, kind, work, ahead, immediate)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8) RETURNING ",
        columns!()
    ))
    .bind(id)
    .bind(&sandbox.id)
    .bind(&sandbox.account_id)
    .bind(sandbox.client_id())
    .bind(work.kind())
    .bind(Json(work))
    .bind(work.goes_ahead())
    .bind(work.is_immediate())
    .fetch_one(db)
    .await?)
}

/// The sandbox's unfinished jobs, for [`order::current`].
pub async fn queue(db: &mut PgConnection, sandbox: &SandboxId) -> Result<Vec<order::Place>> {
    let select = "SELECT id, kind, seq, status = 'running' AS running, ahead, immediate
                  FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL";
    Ok(sqlx::query_as(select).bind(sandbox).fetch_all(db).await?)
}

/// The same jobs in full, as accepted.
pub async fn open(db: &mut PgConnection, sandbox: &SandboxId) -> Result<Vec<Job>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM jobs j WHERE sandbox_id = $1 AND finished_at IS NULL ORDER BY seq"
    );
    Ok(sqlx::query_as(select).bind(sandbox).fetch_all(db).await?)
}

/// Marks a job `running`, which must commit before the guest is touched.
/// The holder of the epoch may repeat this if it missed the first answer.
pub async fn begin(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId) -> Result<Job> {
    let job: Job = sqlx::query_as(
        concat!("UPDATE jobs j SET status = 'running', worker_id = $2, attempts = attempts + (status = 'queued')::int,
             started_at = coalesce(started_at, now())
         WHERE id = $1 AND finished_at IS NULL RETURNING ", columns!()),
    )
    .bind(id)
    .bind(&sandbox.worker_id)
    .fetch_one(&mut *db)
    .await?;
    if job.kind.writes() {
        sandboxes::mark_unsaved(db, sandbox).await?;
    }
    if let Work::Run { id, .. } = &job.work {
        runs::begin(db, id).await?;
    }
    Ok(job)
}

/// For a step that must not be repeated if the answer to its commit was lost.
pub async fn is_open(db: &mut PgConnection, job: &Job) -> Result<bool> {
    Ok(sqlx::query_scalar("SELECT finished_at IS NULL FROM jobs WHERE id = $1")
        .bind(&job.id)
        .fetch_one(db)
        .await?)
}

pub(crate) async fn requeue(db: &mut PgConnection, job: &Job) -> Result<()> {
    if job.status == JobStatus::Running {
        sqlx::query("UPDATE jobs SET status = 'queued' WHERE id = $1").bind(&job.id).execute(db).await?;
    }
    Ok(())
}

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &JobId) -> Result<Job> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id WHERE j.id = $1 AND",
        in_scope!(2, 3)
    );
    let job = sqlx::query_as(select)
        .bind(id)
        .bind(&scope.account_id)
        .bind(&scope.within)
        .fetch_optional(db)
        .await?;
    Ok(job.ok_or(Failure::not_found("job"))?)
}

#[derive(Default)]
pub struct Filter<'a> {
    pub status: Option<JobStatus>,
    pub kind: Option<JobKind>,
    pub owner_id: Option<&'a str>,
}

pub async fn list(pool: &PgPool, scope: &Scope, filter: Filter<'_>, window: Window) -> Result<Page<Job>> {
    macro_rules! fetch {
        ($window:expr, $columns:expr) => {
            $window
                .query(concat!(
                    "SELECT ",
                    $columns,
                    " FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id WHERE j.seq < $1 AND j.account_id = $3 AND",
                    in_scope!(3, 4),
                    "AND ($5::text IS NULL OR j.status = $5) AND ($6::text IS NULL OR j.kind = $6)
                     AND ($7::text IS NULL OR j.owner_id = $7) ORDER BY j.seq DESC LIMIT $2",
                ))
                .bind(&scope.account_id)
                .bind(&scope.within)
                .bind(filter.status)
                .bind(filter.kind)
                .bind(filter.owner_id)
                // Planned afresh each time, because the best index depends on which filters are set.
                .persistent(false)
                .fetch_all(pool)
        };
    }
    let sizes =
        fetch!(window, "coalesce(octet_length(j.result), octet_length(j.error::text), 0)::bigint").await?;
    let window = window.fit(&sizes);
    Ok(window.page(fetch!(window, columns!()).await?, |job: &Job| job.seq))
}
