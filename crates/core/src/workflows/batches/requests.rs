//! What clients can do to a batch. After any of these but a deletion, the caller must begin a new round.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use berm_types::batches::{NewBatch, NewTask, TaskStatus};
use berm_types::failure::{Code, Failure};
use berm_types::id::{BatchId, EnvironmentId, JobId};
use sqlx::PgConnection;

use super::ending::lock_if_present;
use super::starting::run_request;
use crate::batches::bases::{self, State};
use crate::batches::tasks::{self, Ending, SelectedTask};
use crate::batches::{self, LockedBatch};
use crate::db::root_key::RootKey;
use crate::engine::checkpoints;
use crate::engine::sandboxes::{self, Sandbox};
use crate::engine::scope::Scope;
use crate::environments::{self, runs::results};
use crate::workflows::account_checks::{self, Demand};
use crate::workflows::work::Work;
use crate::workflows::{cancel, deletion, runs, submit};

pub async fn create(
    db: &mut PgConnection,
    key: &RootKey,
    scope: &Scope,
    id: &BatchId,
    request: &NewBatch,
) -> Result<LockedBatch> {
    let base = sandboxes::find_and_lock(db, scope, request.base.as_str()).await?;
    account_checks::require(db, &base, Demand::Write).await?;
    let recipe = request.recipe.clone().unwrap_or_default();
    let batch = batches::create(db, id, request.name.as_deref(), &base, &recipe).await?;
    if let Some(options) = &request.options {
        batches::set_options(db, key, &batch, options).await?;
    }
    match &request.snapshot_id {
        Some(given) => {
            let checkpoint = checkpoints::source(db, &base.id, given).await?;
            bases::set(db, id, &request.base, &State::Saved(checkpoint.id)).await?
        }
        None => save_base(db, &batch, &base).await?,
    }
    if let Some(tasks) = request.tasks.as_deref().filter(|tasks| !tasks.is_empty()) {
        add_tasks(db, &batch, tasks).await?;
    }
    Ok(batch)
}

/// Adds all of the tasks, or fails with the index of one that cannot run.
pub async fn add_tasks(db: &mut PgConnection, batch: &LockedBatch, tasks: &[NewTask]) -> Result<()> {
    let mut by_base: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (index, task) in tasks.iter().enumerate() {
        by_base.entry(task.base.as_deref().unwrap_or(batch.base_id.as_str())).or_default().push(index);
    }
    let about = |index: usize, cause: Failure| Failure::new(cause.code, format!("`tasks[{index}]`: {cause}"));
    for (environment, indexes) in by_base {
        let environment: EnvironmentId = environment.parse()?;
        let base = lock_if_present(db, batch, &environment).await?;
        // A token that is confined to the batch's Project must reach no other Environment through the batch.
        let base = base.filter(|base| batch.project_id.is_none() || base.spec.project_id == batch.project_id);
        let missing = format!(
            "the base cannot be forked, because the batch's Project or account has no {environment}."
        );
        let base = base.context(about(indexes[0], Failure::new(Code::NotFound, missing)))?;
        let setup = environments::setup(db, &base).await?;
        for index in indexes {
            let request = run_request(batch, &tasks[index], None);
            runs::script_of(&request, setup.clone()).map_err(|cause| about(index, cause))?;
        }
        if matches!(bases::state(db, &batch.id, &environment).await?, None | Some(State::Failed(_))) {
            save_base(db, batch, &base).await?;
        }
    }
    tasks::add(db, batch, tasks).await?;
    batches::reopen(db, batch).await
}

async fn save_base(db: &mut PgConnection, batch: &LockedBatch, base: &Sandbox) -> Result<()> {
    environments::require_usable(db, base).await?;
    let job = JobId::random();
    let work = Work::Checkpoint { name: Some(bases::checkpoint_name(&batch.id)), memory: false };
    submit::submit(db, base, &job, &work).await?;
    bases::set(db, &batch.id, &base.owner_id.parse()?, &State::Saving(job)).await
}

/// A queued task ends at once, and a running task once its Runs are killed. `None` cancels all tasks.
pub async fn cancel(db: &mut PgConnection, batch: &LockedBatch, numbers: Option<&[i32]>) -> Result<()> {
    let selected = tasks::select(db, &batch.id, numbers).await?;
    let queued = numbers_of(selected.iter().filter(|task| task.status == TaskStatus::Queued));
    tasks::end(db, &batch.id, &queued, &Ending::without_run(TaskStatus::Cancelled, None)).await?;
    for task in tasks::running(db, &batch.id).await? {
        let attempt = task.attempt;
        if numbers.is_none_or(|numbers| numbers.contains(&attempt.number)) {
            for run in attempt.check_run_id.iter().chain([&attempt.run_id]) {
                if let Some(job) = results::unfinished_job(db, run).await? {
                    cancel::cancel(db, &batch.scope(), &job).await?;
                }
            }
            // Otherwise an interruption that comes before the kill would start the task again.
            tasks::forbid_automatic_retries(db, &batch.id, attempt.number).await?;
        }
    }
    if selected.is_empty() && numbers.is_none() && !batch.is_finished {
        super::finish(db, batch).await?;
    }
    Ok(())
}

/// Runs tasks that have ended again, and drops their results. `None` retries all that did not pass.
pub async fn retry(db: &mut PgConnection, batch: &LockedBatch, numbers: Option<&[i32]>) -> Result<()> {
    let mut selected = tasks::select(db, &batch.id, numbers).await?;
    selected.retain(|task| match task.status {
        TaskStatus::Queued | TaskStatus::Running => false,
        TaskStatus::Passed => numbers.is_some(),
        _ => true,
    });
    if selected.is_empty() {
        return Ok(());
    }
    for environment in selected.iter().map(|task| task.base_id.as_str()).collect::<BTreeSet<_>>() {
        let environment = environment.parse()?;
        if let Some(State::Failed(_)) = bases::state(db, &batch.id, &environment).await?
            && let Some(base) = lock_if_present(db, batch, &environment).await?
        {
            save_base(db, batch, &base).await?;
        }
    }
    results::release(db, &forks_of(&selected)).await?;
    tasks::requeue(db, &batch.id, &numbers_of(selected.iter()), 0).await?;
    batches::reopen(db, batch).await
}

/// Deletes the batch with its results, its own checkpoints and the forks of its running tasks. Kept forks stay.
pub async fn delete(db: &mut PgConnection, batch: &LockedBatch) -> Result<()> {
    let all_tasks = tasks::select(db, &batch.id, None).await?;
    let mut present_bases = Vec::new();
    for environment in bases::all(db, &batch.id).await? {
        present_bases.extend(lock_if_present(db, batch, &environment).await?);
        if let Some(State::Saving(job)) = bases::state(db, &batch.id, &environment).await? {
            let cancelled = super::catch_refusal(cancel::cancel(db, &batch.scope(), &job).await)?;
            let is_too_late = cancelled.is_err_and(|refusal| refusal.code == Code::NotCancellable);
            ensure!(!is_too_late, Failure::new(Code::InUse, "The batch's base is being saved. Try again."));
        }
    }
    for task in tasks::running(db, &batch.id).await? {
        if let Some(fork) = lock_if_present(db, batch, &task.attempt.environment_id).await? {
            deletion::delete_sandbox(db, &fork).await?;
        }
    }
    results::release(db, &forks_of(&all_tasks)).await?;
    batches::delete(db, batch).await?;
    for base in present_bases {
        checkpoints::discard_named(db, &base, &bases::checkpoint_name(&batch.id)).await?;
    }
    Ok(())
}

fn numbers_of<'a>(tasks: impl Iterator<Item = &'a SelectedTask>) -> Vec<i32> {
    tasks.map(|task| task.number).collect()
}

fn forks_of(tasks: &[SelectedTask]) -> Vec<String> {
    tasks.iter().filter_map(|task| Some(task.environment_id.as_ref()?.to_string())).collect()
}
