//! A batch, from the requests that change it to the steps that run its tasks.
//!
//! Each step is one transaction, which an apalis task in any API process takes. Starting a task creates its fork
//! and queues its Runs in the transaction that marks it as running, so no task starts twice.

mod ending;
pub mod requests;
mod starting;

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{AccountId, EventId, JobId};
use serde_json::json;
use sqlx::{PgConnection, PgPool};

use super::outcome::Outcome;
use super::reports;
use crate::batches::bases::{self, BeingSaved, State};
use crate::batches::{self, LockedBatch, Round, tasks};
use crate::db::root_key::RootKey;
use crate::engine::account_events::{self, Subject};

/// What the task of a round does after a step.
pub enum Next {
    Step,
    /// Wait for a notification with the batch's id.
    WaitForTasks,
    WaitForJob(AccountId, JobId),
    /// The batch needs no more of this round.
    End,
}

pub async fn take_step(pool: &PgPool, key: &RootKey, round: &Round) -> Result<Next> {
    let mut db = pool.begin().await?;
    let next = match batches::lock_for_round(&mut db, round).await? {
        Some(batch) if !batch.is_finished => advance(&mut db, key, &batch).await?,
        _ => Next::End,
    };
    db.commit().await?;
    Ok(next)
}

/// Ends a round whose batch still has work, and queues the next.
pub async fn continue_in_next_round(pool: &PgPool, round: &Round) -> Result<()> {
    let mut db = pool.begin().await?;
    if let Some(batch) = batches::lock_for_round(&mut db, round).await? {
        batches::begin_round(&mut db, &batch).await?;
    }
    Ok(db.commit().await?)
}

async fn advance(db: &mut PgConnection, key: &RootKey, batch: &LockedBatch) -> Result<Next> {
    let running = tasks::running(db, &batch.id).await?;
    if let Some(task) = running.iter().find(|task| task.have_runs_ended) {
        ending::end_task(db, batch, task).await?;
        return Ok(Next::Step);
    }
    if running.len() >= usize::try_from(batch.parallel)? {
        return Ok(Next::WaitForTasks);
    }
    if let Some(base) = bases::first_being_saved(db, &batch.id).await? {
        return record_checkpoint(db, batch, base).await;
    }
    let queued = tasks::first_queued(db, &batch.id).await?;
    if let Some(task) = queued.as_ref().filter(|_| !batch.paused) {
        let Err(obstacle) = starting::start_task(db, key, batch, task).await? else { return Ok(Next::Step) };
        // While tasks run, the obstacle may be a limit that only their forks exceed.
        if running.is_empty() {
            batches::pause_with_error(db, batch, &obstacle).await?;
        }
    }
    if !running.is_empty() {
        return Ok(Next::WaitForTasks);
    }
    if queued.is_none() && tasks::any_exist(db, &batch.id).await? {
        finish(db, batch).await?;
    }
    Ok(Next::End)
}

async fn record_checkpoint(db: &mut PgConnection, batch: &LockedBatch, base: BeingSaved) -> Result<Next> {
    let job = reports::get(db, &batch.scope(), &base.job_id).await?;
    let state = match (job.outcome, job.error) {
        (Some(Outcome::Checkpoint(checkpoint)), _) => State::Saved(checkpoint.id),
        (_, Some(failure)) => State::Failed(failure),
        _ => return Ok(Next::WaitForJob(batch.account_id.clone(), base.job_id)),
    };
    bases::set(db, &batch.id, &base.environment_id, &state).await?;
    Ok(Next::Step)
}

async fn finish(db: &mut PgConnection, batch: &LockedBatch) -> Result<()> {
    batches::mark_finished(db, batch).await?;
    let data = json!({ "batchId": batch.id });
    account_events::publish(db, &EventId::random(), Subject::Batch(&batch.id), "finished", data).await
}

/// Keeps a [`Failure`] in the inner result, and any other error in the outer.
fn catch_refusal<T>(result: Result<T>) -> Result<Result<T, Failure>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(error) => error.downcast().map(Err),
    }
}
