//! Starts a task: forks its base, and queues the task and its check there as Runs.

use anyhow::{Result, bail};
use berm_types::batches::{NewTask, TaskStatus};
use berm_types::environments::Labels;
use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, JobId, RunId};
use berm_types::runs::NewRun;
use sqlx::PgConnection;

use super::catch_refusal;
use crate::batches::LockedBatch;
use crate::batches::bases::{self, State};
use crate::batches::tasks::{self, Attempt, Ending, QueuedTask};
use crate::db::root_key::{RootKey, SecretValues};
use crate::engine::checkpoints::{self, Source};
use crate::engine::sandboxes::{self, Sandbox};
use crate::environments::forks::{self, Fork};
use crate::environments::{self, connections};
use crate::workflows::account_checks::{self, Demand};
use crate::workflows::work::TaskRun;
use crate::workflows::{runs, submit};

/// A task that cannot run ends with an error. The inner error is an obstacle that every other task would meet too.
pub async fn start_task(
    db: &mut PgConnection,
    key: &RootKey,
    batch: &LockedBatch,
    task: &QueuedTask,
) -> Result<Result<(), Failure>> {
    let request = match catch_refusal(batch.secret_env(key))? {
        Ok(secret_env) => run_request(batch, &task.spec, secret_env),
        Err(obstacle) => return Ok(Err(obstacle)),
    };
    let (base, checkpoint) = match catch_refusal(lock_base(db, batch, task, &request).await)? {
        Ok(found) => found,
        Err(cause) => {
            let failure = Failure::new(cause.code, format!("The base cannot be forked. {cause}"));
            let ending = Ending::without_run(TaskStatus::Error, Some(failure));
            return tasks::end(db, &batch.id, &[task.number], &ending).await.map(Ok);
        }
    };
    let allowed = account_checks::require(db, &base, Demand::Create { new_sandboxes: 1 }).await;
    if let Err(obstacle) = catch_refusal(allowed)? {
        return Ok(Err(obstacle));
    }

    let fork = create_fork(db, batch, task.number, &base, &checkpoint).await?;
    let attempt = queue_runs(db, key, batch, task.number, &fork, request).await?;
    tasks::mark_running(db, &batch.id, &attempt).await.map(Ok)
}

pub fn run_request(batch: &LockedBatch, task: &NewTask, secret_env: Option<SecretValues>) -> NewRun {
    let mut env = batch.recipe.env.clone();
    env.extend(task.id.clone().map(|id| ("BERM_TASK_ID".into(), id)));
    env.extend(task.env.clone().unwrap_or_default());
    let default_command = batch.recipe.command.clone().filter(|_| task.prompt.is_none());
    NewRun {
        command: task.command.clone().or(default_command),
        prompt: task.prompt.clone(),
        env: Some(env),
        secret_env,
        cwd: batch.recipe.cwd.clone(),
        timeout_seconds: Some(task.timeout_seconds.unwrap_or(batch.timeout_seconds).into()),
        ..NewRun::default()
    }
}

/// Fails if the base cannot be forked, or cannot take the request.
async fn lock_base(
    db: &mut PgConnection,
    batch: &LockedBatch,
    task: &QueuedTask,
    request: &NewRun,
) -> Result<(Sandbox, Source)> {
    let checkpoint = match bases::state(db, &batch.id, &task.base_id).await? {
        Some(State::Saved(checkpoint)) => checkpoint,
        Some(State::Failed(failure)) => bail!(failure),
        Some(State::Saving(_)) | None => bail!(Failure::new(Code::InternalError, "It has no checkpoint.")),
    };
    let base = sandboxes::find_and_lock(db, &batch.scope(), task.base_id.as_str()).await?;
    if request.prompt.is_some() {
        runs::script_of(request, environments::setup(db, &base).await?)?;
    }
    let checkpoint = checkpoints::source(db, &base.id, checkpoint.as_str()).await?;
    Ok((base, checkpoint))
}

async fn create_fork(
    db: &mut PgConnection,
    batch: &LockedBatch,
    number: i32,
    base: &Sandbox,
    checkpoint: &Source,
) -> Result<Sandbox> {
    let fork = Fork {
        child: EnvironmentId::random(),
        name: format!("batch-{}-{number}", batch.id),
        labels: Labels::from([("batch".into(), batch.id.to_string()), ("task".into(), number.to_string())]),
        snapshot_id: Some(checkpoint.id.to_string()),
        memory: false,
        e2b: None,
    };
    let child = forks::create_child(db, base, &fork, checkpoint).await?;
    if batch.lend_credentials {
        connections::set_lender(db, &child, Some(base)).await?;
    }
    Ok(child)
}

async fn queue_runs(
    db: &mut PgConnection,
    key: &RootKey,
    batch: &LockedBatch,
    number: i32,
    fork: &Sandbox,
    request: NewRun,
) -> Result<Attempt> {
    let recipe = &batch.recipe;
    let last_run = TaskRun {
        batch: batch.id.clone(),
        is_check: recipe.check.is_some(),
        keeps_fork: batch.keep,
        collect: recipe.collect.clone(),
        exclude: recipe.exclude.clone(),
    };
    let environment_id = fork.owner_id.parse()?;
    let Some(check) = &recipe.check else {
        let run_id = queue_run(db, key, fork, &request, last_run).await?;
        return Ok(Attempt { number, environment_id, run_id, check_run_id: None });
    };
    let first_run = TaskRun { is_check: false, collect: Vec::new(), ..last_run.clone() };
    let run_id = queue_run(db, key, fork, &request, first_run).await?;
    // The first Run may have placed the fork on a worker.
    let fork = sandboxes::reread(db, &fork.id).await?;
    let check_request = NewRun { command: Some(check.clone()), prompt: None, ..request };
    let check_run_id = queue_run(db, key, &fork, &check_request, last_run).await?;
    Ok(Attempt { number, environment_id, run_id, check_run_id: Some(check_run_id) })
}

async fn queue_run(
    db: &mut PgConnection,
    key: &RootKey,
    fork: &Sandbox,
    request: &NewRun,
    task: TaskRun,
) -> Result<RunId> {
    let id = RunId::random();
    let job = JobId::random();
    let work = runs::record(db, key, fork, &id, &job, request, Some(task)).await?;
    submit::submit(db, fork, &job, &work).await?;
    Ok(id)
}
