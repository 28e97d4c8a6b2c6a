//! The job handlers. Each is a function over a [`JobContext`], and [`perform`] picks the one for a job.
//!
//! A handler ends its job in the transaction that records the job's effect. If it returns an error
//! instead, the supervisor fails the job, or restarts the guest if the error is fatal.

mod builds;
mod checkpoints;
pub mod commands;
pub mod commits;
mod context;
mod deployments;
mod diffs;
mod earlier_guest;
mod exec;
mod files;
mod handover;
mod initialization;
mod kill_switch;
mod live_output;
pub mod processes;
mod runs;
pub mod sampling;
pub mod servers;

use anyhow::{Result, bail};
use berm_core::engine::jobs::Job;
use berm_core::workflows::work::Work;
use berm_protocol::files::Edit;
use berm_types::events::Reason;

pub use self::context::{JobContext, JobState};
use crate::guest::save_state::Writer;

/// What the supervisor has to do after a handler has returned.
pub enum Handled {
    /// Nothing: the handler has dealt with the job.
    Done,
    /// Stop the guest, and then end the job.
    Stop(Reason),
    /// Pause the guest, unless the reason is that it was idle and it no longer is. The job goes on from there.
    Pause(Reason),
    /// Move the guest to another worker, where the job goes on.
    Parked,
}

/// `writer` is set for a job that may write. A handler that ends with a checkpoint drops it before that.
pub async fn perform(cx: &JobContext<'_>, job: &Job, writer: Option<Writer>) -> Result<Handled> {
    match &Work::of(job)? {
        Work::Command { id, script } => commands::run(cx, job, id, script).await?,
        Work::Run { id, script, task } => return runs::run(cx, job, id, script, task.as_ref(), writer).await,
        Work::Diff { snapshot_id } => diffs::diff_from(cx, job, snapshot_id).await?,
        Work::Write { file, sha256 } => files::write(cx, job, file, sha256).await?,
        Work::DeleteFile { file } => files::delete(cx, job, file).await?,
        Work::ChangePaths { user, change } => files::change_paths(cx, job, user, change).await?,
        Work::Spawn { id } => processes::spawn(cx, job, id).await?,
        &Work::Import { replace, touch, absolute } => {
            files::import(cx, job, Edit::Import { replace, touch, absolute }).await?
        }
        Work::Commit { message, created_by } => commits::commit(cx, job, message, created_by).await?,
        Work::Restore { commit_id } => commits::restore(cx, job, commit_id, writer).await?,
        Work::Serve(serve) => servers::serve(cx, job, serve).await?,
        Work::Reload => servers::reload(cx, job).await?,
        Work::Deploy(deploy) => deployments::export(cx, job, deploy, writer).await?,
        Work::Build(deploy) => deployments::build(cx, job, deploy).await?,
        Work::Handover(request) => handover::give(cx, job, request).await?,
        Work::BuildStep { step } => builds::perform(cx, job, step, writer).await?,
        Work::Initialize => initialization::initialize(cx, job).await?,
        work if work.takes_current_memory() => return checkpoints::prepare_for_memory(cx, job).await,
        Work::Checkpoint { name, .. } => checkpoints::checkpoint(cx, job, name.as_deref()).await?,
        Work::Fork(fork) => checkpoints::fork(cx, job, fork).await?,
        Work::Rollback(rollback) => {
            fenced!(cx.db, |db, sandbox| rollback.check(db, sandbox).await?)?;
            return Ok(Handled::Stop(Reason::Rollback));
        }
        Work::Stop { reason } if job.ahead && cx.moves_with_memory() => {
            servers::drain_requests(cx).await;
            return Ok(Handled::Pause(*reason));
        }
        Work::Stop { reason } => {
            // A stop for idleness gives way to a client that is reading files or is connected.
            let must_stop = *reason == Reason::Request || job.ahead;
            if must_stop || cx.host.rpc.unregister_guest_if_unused(&cx.sandbox.id) {
                return Ok(Handled::Stop(*reason));
            }
            cx.succeed_with_owner(job).await?
        }
        Work::Pause { reason, .. } => return Ok(Handled::Pause(*reason)),
        Work::Start { .. } => cx.succeed_with_owner(job).await?,
        Work::Delete => bail!("a delete is never queued"),
    }
    Ok(Handled::Done)
}
