//! The ways in which a job ends.

use anyhow::{Result, bail};
use serde::Serialize;
use sqlx::PgConnection;
use sqlx::types::Json;

use super::{Job, JobKind, JobStatus, Work, get, open};
use crate::accounts::Scope;
use crate::apps::commands::{self, ExecStatus, Execution, Output};
use crate::apps::{self, deployments};
use crate::engine::placement;
use crate::engine::sandboxes::{self, Profile, Sandbox};
use crate::environments::{self, runs};
use crate::failure::{Code, Failure};
use crate::id::JobId;

/// Notified with the id of each job that ends.
pub const ENDED_CHANNEL: &str = "berm_job_ended";

pub struct Ending {
    pub status: JobStatus,
    pub http_status: u16,
    /// The body of the reply, unless that is an error.
    pub result: Option<String>,
    pub error: Option<Failure>,
}

impl Ending {
    /// Puts `body` in the envelope of the sandbox's surface.
    pub fn success(sandbox: &Sandbox, http_status: u16, body: &impl Serialize) -> Result<Self> {
        let result = match sandbox.spec.profile {
            Profile::App | Profile::Production => serde_json::to_string(body)?,
            Profile::Environment => serde_json::json!({ "data": body }).to_string(),
        };
        Ok(Self { status: JobStatus::Succeeded, http_status, result: Some(result), error: None })
    }
}

/// Does nothing to a job that has ended already.
pub async fn end(db: &mut PgConnection, job: &Job, ending: Ending) -> Result<()> {
    sqlx::query(
        "WITH ended AS (
             UPDATE jobs SET status = $2, http_status = $3, result = $4, error = $5, finished_at = now(),
                 work = (work - 'message') #- '{script,command}' #- '{script,env}'
             WHERE id = $1 AND finished_at IS NULL RETURNING id, sandbox_id
         ), active AS (
             UPDATE sandboxes SET active_at = now() WHERE id = (SELECT sandbox_id FROM ended)
         )
         SELECT pg_notify($6, id) FROM ended",
    )
    .bind(&job.id)
    .bind(ending.status)
    .bind(i32::from(ending.http_status))
    .bind(ending.result)
    .bind(ending.error.map(Json))
    .bind(ENDED_CHANNEL)
    .execute(db)
    .await?;
    let (kind, status) = (<&str>::from(job.kind), <&str>::from(ending.status));
    metrics::counter!("berm_jobs_total", "kind" => kind, "status" => status).increment(1);
    Ok(())
}

/// Ends a job whose answer is the App, deployment or Environment as it is now.
pub async fn succeed_with_owner(db: &mut PgConnection, sandbox: &Sandbox, job: &Job) -> Result<()> {
    let (account, owner) = (&Scope::of(&sandbox.account_id), &sandbox.owner_id);
    let ending = match sandbox.spec.profile {
        Profile::App => Ending::success(sandbox, 200, &apps::get(db, account, &owner.parse()?).await?)?,
        Profile::Production => Ending::success(sandbox, 200, &deployments::get(db, owner).await?)?,
        Profile::Environment => {
            let status = if job.kind == JobKind::Initialize { 201 } else { 200 };
            Ending::success(sandbox, status, &environments::get(db, account, &owner.parse()?).await?)?
        }
    };
    end(db, job, ending).await
}

/// Ends a job that has no outcome of its own, as `failed`, `cancelled` or `interrupted`.
pub async fn abandon(db: &mut PgConnection, job: &Job, status: JobStatus, failure: &Failure) -> Result<()> {
    // A command that had begun may have printed what nobody kept.
    let output = Output { bytes: Vec::new(), truncated: job.status == JobStatus::Running };
    let execution = |status| Execution { status, exit_code: None, output, error: Some(failure.clone()) };
    let execution = match status {
        JobStatus::Cancelled => execution(ExecStatus::Cancelled),
        JobStatus::Interrupted => execution(ExecStatus::Interrupted),
        _ => execution(ExecStatus::Failed),
    };
    match &job.work {
        Work::Command { id, .. } => return commands::settle(db, job, id, &execution).await,
        Work::Run { id, .. } => {
            return runs::settle(db, job, id, &execution, &Default::default(), None).await;
        }
        Work::Deploy(deploy) | Work::Build(deploy) => deployments::fail(db, &deploy.id, failure).await?,
        Work::Initialize => {
            environments::fail_initialization(db, &job.sandbox_id, &failure.message).await?;
            let failure = environments::failed(&failure.message);
            for waiting in open(db, &job.sandbox_id).await?.iter().filter(|other| other.id != job.id) {
                Box::pin(abandon(db, waiting, JobStatus::Failed, &failure)).await?;
            }
        }
        _ => {}
    }
    let http_status = failure.code.http_status();
    end(db, job, Ending { status, http_status, result: None, error: Some(failure.clone()) }).await
}

/// For the last moment before a step that cannot be undone. Returns whether the job is over.
pub(crate) async fn yield_to_cancel(db: &mut PgConnection, job: &Job) -> Result<bool> {
    let select = sqlx::query_scalar("SELECT cancel_requested FROM jobs WHERE id = $1").bind(&job.id);
    let cancelled = select.fetch_one(&mut *db).await?;
    if cancelled {
        abandon(db, job, JobStatus::Cancelled, &Failure::new(Code::Cancelled, "The job was cancelled."))
            .await?;
    }
    Ok(cancelled)
}

/// A waiting job ends at once. A running one ends once its worker has killed it.
pub async fn cancel(db: &mut PgConnection, scope: &Scope, id: &JobId) -> Result<()> {
    let sandbox_id = get(db, scope, id).await?.sandbox_id;
    let Some(sandbox) = sandboxes::lock(db, &sandbox_id).await? else { return Ok(()) };
    let job = get(db, scope, id).await?;
    match job.status {
        // A deployment has moved on to its own sandbox meanwhile.
        _ if job.sandbox_id != sandbox_id => Box::pin(cancel(db, scope, id)).await,
        JobStatus::Queued if job.kind == JobKind::Reload => {
            bail!(Failure::new(
                Code::NotCancellable,
                "Without this job, a server would keep its old Secrets."
            ))
        }
        JobStatus::Queued => {
            let failure = Failure::new(Code::Cancelled, "The job was cancelled before it started.");
            abandon(db, &job, JobStatus::Cancelled, &failure).await
        }
        JobStatus::Running if job.kind.can_be_killed() => {
            sqlx::query("UPDATE jobs SET cancel_requested = true WHERE id = $1")
                .bind(id)
                .execute(&mut *db)
                .await?;
            placement::dispatch(db, &sandbox).await
        }
        JobStatus::Running => {
            bail!(Failure::new(
                Code::NotCancellable,
                format!("A {} job runs to its end once started.", job.kind)
            ))
        }
        _ => Ok(()),
    }
}
