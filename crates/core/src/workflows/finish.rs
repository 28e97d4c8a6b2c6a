//! The ways in which a job begins and ends.

use anyhow::Result;
use berm_types::apps::Command;
use berm_types::checkpoints::Checkpoint;
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::{CommandId, EventId, JobId, RunId};
use berm_types::jobs::{JobKind, JobStatus};
use berm_types::runs::ExecStatus;
use chrono::{SubsecRound, Utc};
use serde_json::json;
use sqlx::PgConnection;

use super::outcome::Outcome;
use super::work::Work;
use crate::apps::{self, deployments};
use crate::engine::account_events::{self, Subject};
use crate::engine::checkpoints::NewCheckpoint;
use crate::engine::executions::{Execution, Output};
use crate::engine::jobs::{self, Ending, Job};
use crate::engine::sandboxes::{self, Profile, Sandbox, State};
use crate::engine::scope::Scope;
use crate::environments;
use crate::environments::e2b::{self, ForkPurpose};
use crate::environments::forks::{self, Fork};
use crate::environments::processes;
use crate::environments::runs::{self, Changes};
use crate::{batches, builds};

/// Marks a job as running. This must commit before the guest is touched.
pub async fn begin(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId) -> Result<Job> {
    let job = jobs::mark_running(db, sandbox, id).await?;
    if let Work::Run { id, .. } = Work::of(&job)? {
        runs::mark_running(db, &id).await?;
    }
    Ok(job)
}

pub async fn succeed(db: &mut PgConnection, job: &Job, outcome: Outcome) -> Result<()> {
    end(db, job, JobStatus::Succeeded, Some(outcome), None).await
}

/// Ends a job whose outcome is the App, deployment or Environment as it is now. In a build's sandbox, such a job
/// has no outcome.
pub async fn succeed_with_owner(db: &mut PgConnection, sandbox: &Sandbox, job: &Job) -> Result<()> {
    let scope = Scope::of(&sandbox.account_id);
    let owner = &sandbox.owner_id;
    let outcome = match sandbox.spec.profile {
        Profile::App => Outcome::App(apps::get(db, &scope, &owner.parse()?).await?.into()),
        Profile::Production => Outcome::Deployment(deployments::get(db, owner).await?),
        Profile::Environment => {
            Outcome::Environment(environments::get(db, &scope, &owner.parse()?).await?.into())
        }
        Profile::Build => return end(db, job, JobStatus::Succeeded, None, None).await,
    };
    succeed(db, job, outcome).await
}

/// Ends an Environment's first job. `initial` must be recorded already.
pub async fn complete_initialization(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    job: &Job,
    initial: &NewCheckpoint,
) -> Result<()> {
    environments::finish_initialization(db, sandbox, &initial.id).await?;
    succeed_with_owner(db, sandbox, job).await
}

/// Ends an App's command. One that could not be started has only an error, and no outcome.
pub async fn end_command(
    db: &mut PgConnection,
    job: &Job,
    id: &CommandId,
    execution: &Execution,
) -> Result<()> {
    if execution.job_status() == JobStatus::Failed && execution.error.is_some() {
        return end_execution(db, job, execution, None).await;
    }
    let command = Command {
        id: id.clone(),
        app_id: job.owner_id.parse()?,
        status: execution.status,
        exit_code: execution.exit_code,
        output: execution.output.text(),
        truncated: execution.output.truncated,
        error: execution.error.clone(),
        started_at: job.started_at,
        // In microseconds, like the times that come from Postgres.
        finished_at: Utc::now().trunc_subsecs(6),
    };
    end_execution(db, job, execution, Some(Outcome::Command(command))).await
}

/// Ends a Run and its job. Does nothing if they have ended already.
pub async fn end_run(
    db: &mut PgConnection,
    job: &Job,
    id: &RunId,
    execution: &Execution,
    changes: &Changes,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    if runs::finish(db, id, execution, changes, checkpoint).await? {
        end_execution(db, job, execution, Some(Outcome::Run(id.clone()))).await?;
        let data = json!({ "runId": id, "jobId": job.id, "status": execution.status, "exitCode": execution.exit_code });
        account_events::publish(db, &EventId::random(), Subject::RunIn(&job.sandbox_id), "finished", data)
            .await?;
        if let Work::Run { task: Some(task), .. } = Work::of(job)? {
            batches::notify(db, &task.batch).await?;
        }
    }
    Ok(())
}

/// Creates the fork and ends its job. The source must be saved, if the fork needs its current files.
pub async fn complete_fork(db: &mut PgConnection, source: &Sandbox, job: &Job, fork: &Fork) -> Result<()> {
    let start = forks::starting_point(db, source, fork).await?;
    let child = forks::create_child(db, source, fork, &start).await?;
    match &fork.e2b {
        None => {}
        Some(ForkPurpose::Snapshot { name }) => {
            // A snapshot never runs. Its initial checkpoint keeps any memory.
            sandboxes::transition(db, &child, State::Stopped, Reason::Fork, None).await?;
            processes::mark_all_lost(db, &child).await?;
            e2b::snapshots::create(db, source, &child, name.as_deref()).await?
        }
        Some(ForkPurpose::Sandbox { siblings, timeout }) => {
            e2b::inherit(db, source, &child, &job.id, *timeout).await?;
            for id in siblings {
                let sibling_fork = Fork { child: id.clone(), ..fork.clone() };
                let sibling = forks::create_child(db, source, &sibling_fork, &start).await?;
                e2b::inherit(db, source, &sibling, &job.id, *timeout).await?;
            }
        }
    }
    succeed_with_owner(db, &child, job).await
}

/// Ends a job that did not get to its own end, as `failed`, `cancelled` or `interrupted`.
pub async fn abandon(db: &mut PgConnection, job: &Job, status: JobStatus, failure: &Failure) -> Result<()> {
    match Work::of(job)? {
        Work::Command { id, .. } => {
            return end_command(db, job, &id, &abandoned_execution(job, status, failure)).await;
        }
        Work::Run { id, .. } => {
            return end_run(
                db,
                job,
                &id,
                &abandoned_execution(job, status, failure),
                &Changes::default(),
                None,
            )
            .await;
        }
        Work::Spawn { id } => processes::discard(db, &id).await?,
        Work::Deploy(deploy) | Work::Build(deploy) => deployments::fail(db, &deploy.id, failure).await?,
        Work::Initialize => {
            let unusable = environments::fail_initialization(db, &job.sandbox_id, &failure.message).await?;
            for waiting in
                jobs::unfinished(db, &job.sandbox_id).await?.iter().filter(|other| other.id != job.id)
            {
                Box::pin(abandon(db, waiting, JobStatus::Failed, &unusable)).await?;
            }
        }
        _ => {}
    }
    end(db, job, status, None, Some(failure)).await
}

/// Ends a job that belongs to no sandbox, as `cancelled` or `failed`. Does nothing if the job has ended. Call
/// this in a transaction.
pub async fn abandon_without_sandbox(
    db: &mut PgConnection,
    id: &JobId,
    kind: JobKind,
    failure: &Failure,
) -> Result<()> {
    let status = if failure.code == Code::Cancelled { JobStatus::Cancelled } else { JobStatus::Failed };
    jobs::finish(db, id, kind, Ending { status, outcome: None, error: Some(failure) }).await?;
    builds::abandon(db, id, failure).await
}

/// Abandons all unfinished jobs of a sandbox.
pub async fn abandon_all(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    status: JobStatus,
    failure: &Failure,
) -> Result<()> {
    for job in jobs::unfinished(db, &sandbox.id).await? {
        abandon(db, &job, status, failure).await?;
    }
    Ok(())
}

fn abandoned_execution(job: &Job, status: JobStatus, failure: &Failure) -> Execution {
    let status = match status {
        JobStatus::Cancelled => ExecStatus::Cancelled,
        JobStatus::Interrupted => ExecStatus::Interrupted,
        _ => ExecStatus::Failed,
    };
    // A command that had begun may have printed something that nobody kept.
    let output = Output { bytes: Vec::new(), truncated: job.status == JobStatus::Running };
    Execution { status, exit_code: None, output, error: Some(failure.clone()) }
}

/// A job that succeeds has no error, even if a limit killed one of its processes.
async fn end_execution(
    db: &mut PgConnection,
    job: &Job,
    execution: &Execution,
    outcome: Option<Outcome>,
) -> Result<()> {
    let status = execution.job_status();
    let error = execution.error.as_ref().filter(|_| status != JobStatus::Succeeded);
    end(db, job, status, outcome, error).await
}

async fn end(
    db: &mut PgConnection,
    job: &Job,
    status: JobStatus,
    outcome: Option<Outcome>,
    error: Option<&Failure>,
) -> Result<()> {
    let outcome = outcome.as_ref().map(serde_json::to_string).transpose()?;
    if let Ok(Work::Deploy(deploy) | Work::Build(deploy)) = Work::of(job)
        && jobs::is_unfinished(db, &job.id).await?
    {
        let data = json!({ "deploymentId": deploy.id, "jobId": job.id, "status": status });
        account_events::publish(
            db,
            &EventId::random(),
            Subject::DeploymentOf(&job.sandbox_id),
            "finished",
            data,
        )
        .await?;
    }
    jobs::finish(db, &job.id, job.kind, Ending { status, outcome, error }).await
}
