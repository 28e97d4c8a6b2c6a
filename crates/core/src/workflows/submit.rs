//! Accepting a sandbox's job.

use anyhow::{Result, ensure};
use berm_types::checkpoints::CheckpointKind;
use berm_types::envelopes::Deleted;
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use berm_types::jobs::JobKind;
use sqlx::PgConnection;

use super::outcome::Outcome;
use super::work::Work;
use super::{deletion, ending, finish};
use crate::apps::{commits, deployments};
use crate::engine::checkpoints::{self, NewCheckpoint};
use crate::engine::jobs::order::QueuedJob;
use crate::engine::jobs::{self, Job};
use crate::engine::placement;
use crate::engine::sandboxes::{Sandbox, State};
use crate::environments::{self, forks, memory_checkpoints};

/// How many jobs may wait on one sandbox.
const MAX_QUEUED_JOBS: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum Submitted {
    /// The job needed no guest and had nothing to wait for, so it has ended in this transaction.
    Finished,
    /// A worker will run it.
    Queued,
}

/// Records a job and tells a worker of it. Fails, and records nothing, if the job cannot be accepted.
pub async fn submit(db: &mut PgConnection, sandbox: &Sandbox, id: &JobId, work: &Work) -> Result<Submitted> {
    if let Work::Delete = work {
        deletion::delete_sandbox(db, sandbox).await?;
        let job = jobs::insert(db, sandbox, work.as_job(id)?).await?;
        finish::succeed(db, &job, Outcome::Deleted(Deleted::of(&sandbox.owner_id))).await?;
        return Ok(Submitted::Finished);
    }
    let queue = jobs::queue(db, &sandbox.id).await?;
    admit(db, sandbox, &queue, work).await?;
    let job = jobs::insert(db, sandbox, work.as_job(id)?).await?;
    if queue.is_empty() && finish_without_guest(db, sandbox, &job, work).await? {
        return Ok(Submitted::Finished);
    }
    placement::dispatch(db, sandbox).await?;
    Ok(Submitted::Queued)
}

/// Submits a job that berm itself needs, and that no client waits for.
pub async fn submit_internal(db: &mut PgConnection, sandbox: &Sandbox, work: &Work) -> Result<()> {
    submit(db, sandbox, &JobId::random(), work).await?;
    Ok(())
}

/// Queues a start ahead of the sandbox's other jobs. The caller must then dispatch the sandbox.
pub async fn queue_restart(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    jobs::insert(db, sandbox, Work::Start { reason: Reason::Recovery }.as_job(&JobId::random())?).await?;
    Ok(())
}

async fn admit(db: &mut PgConnection, sandbox: &Sandbox, queue: &[QueuedJob], work: &Work) -> Result<()> {
    match work {
        Work::Fork(fork) => forks::admit(db, sandbox, queue, fork).await?,
        Work::Rollback(rollback) if queue.is_empty() => rollback.check(db, sandbox).await?,
        // Earlier jobs may still produce the expected revision, so only the checkpoint is checked here.
        Work::Rollback(rollback) => rollback.check_target(db, sandbox).await?,
        Work::Checkpoint { memory: true, .. } => memory_checkpoints::require_microvm(sandbox)?,
        Work::Deploy(deploy) => deployments::create(db, sandbox, deploy).await?,
        Work::Diff { snapshot_id } => {
            checkpoints::source(db, &sandbox.id, snapshot_id).await?;
        }
        Work::Restore { commit_id } => {
            commits::get(db, &sandbox.owner_id, commit_id).await?;
        }
        _ => {}
    }
    let waiting = queue.iter().filter(|job| !job.running).count();
    ensure!(
        waiting < MAX_QUEUED_JOBS || work.goes_ahead(),
        Failure::new(
            Code::TooManyJobs,
            format!("{MAX_QUEUED_JOBS} jobs are already waiting on this sandbox.")
        )
    );
    Ok(())
}

/// Finishes the job at the front of the queue if the database and the last checkpoint suffice, and returns
/// whether it did. This is why forking a saved Environment wakes no guest.
pub async fn finish_without_guest(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    job: &Job,
    work: &Work,
) -> Result<bool> {
    let saved_manifest = sandbox.manifest.clone().filter(|_| !sandbox.unsaved);
    let has_worker = sandbox.worker_id.is_some();
    let is_hibernated = sandbox.state == State::Hibernated;
    match (work, saved_manifest) {
        (Work::Stop { reason }, _) if is_hibernated && !has_worker => {
            ending::stop(db, sandbox, Some(job), *reason).await?
        }
        (Work::Rollback(_), _) if is_hibernated && !has_worker => {
            ending::stop(db, sandbox, Some(job), Reason::Rollback).await?
        }
        (Work::Stop { .. } | Work::Pause { .. }, _) if !has_worker => {
            finish::succeed_with_owner(db, sandbox, job).await?
        }
        (Work::Reload, _) if sandbox.server_host.is_none() => {
            finish::succeed_with_owner(db, sandbox, job).await?
        }
        (Work::Fork(fork), _) if !fork.needs_guest(sandbox) => {
            finish::complete_fork(db, sandbox, job, fork).await?
        }
        (Work::Checkpoint { name, memory }, Some(manifest)) if is_hibernated || !memory => {
            let new_checkpoint =
                NewCheckpoint { name: name.clone(), ..NewCheckpoint::new(CheckpointKind::Manual) };
            let checkpoint = match memory {
                true => memory_checkpoints::record(db, sandbox, new_checkpoint).await?,
                false => checkpoints::record_existing(db, sandbox, &new_checkpoint, manifest).await?,
            };
            finish::succeed(db, job, Outcome::Checkpoint(checkpoint)).await?;
        }
        // The sandbox has a manifest at this point only if its image was built.
        (Work::Initialize, Some(manifest))
            if !environments::needs_guest_to_initialize(db, sandbox).await? =>
        {
            let initial = NewCheckpoint::new(CheckpointKind::Initial);
            checkpoints::record_existing(db, sandbox, &initial, manifest).await?;
            finish::complete_initialization(db, sandbox, job, &initial).await?;
        }
        (Work::Rollback(rollback), Some(_)) if !has_worker => {
            rollback.apply(db, sandbox).await?;
            finish::succeed_with_owner(db, sandbox, job).await?;
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Queues a restart for each of the App's servers that has already been given its Secrets.
pub async fn reload_servers(db: &mut PgConnection, app: &Sandbox) -> Result<()> {
    let deployed = deployments::lock_current_sandboxes(db, app).await?;
    for sandbox in deployed.iter().chain([app]).filter(|sandbox| sandbox.server_host.is_some()) {
        let queue = jobs::queue(db, &sandbox.id).await?;
        let has_reload_waiting = queue.iter().any(|job| job.kind == JobKind::Reload && !job.running);
        if !has_reload_waiting {
            submit_internal(db, sandbox, &Work::Reload).await?;
        }
    }
    Ok(())
}
