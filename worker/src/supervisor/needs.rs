//! The jobs of a sandbox that is stopped or paused. Those that need no guest do not wake it.

use anyhow::{Context, Result};
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, JobKind, JobStatus, Work, order};
use berm_core::engine::sandboxes::{self, Sandbox, State};
use sqlx::PgConnection;

use super::Stop;

pub(super) enum Need {
    /// The queue is empty.
    Nothing,
    Guest(Reason),
    Stop(Stop),
    Hibernation(Stop),
}

/// Ends the jobs at the head of the queue that the last checkpoint can answer, and tells what the
/// next one needs. Also returns the sandbox as it is then.
pub(super) async fn next(db: &mut PgConnection, locked: &Sandbox) -> Result<(Sandbox, Need)> {
    loop {
        let sandbox = sandboxes::read(db, &locked.id).await?.context("the locked sandbox is gone")?;
        let queue = jobs::queue(db, &sandbox.id).await?;
        let Some(next) = order::first(&queue) else { return Ok((sandbox, Need::Nothing)) };
        let guest = Need::Guest(if next.ahead { Reason::Recovery } else { Reason::Request });
        // A job that writes stays `queued` until there is a guest, so that it survives a failed
        // worker. One that may have to wait for room does too, so that it can still be ended.
        let may_need_none = matches!(
            next.kind,
            JobKind::Stop | JobKind::Pause | JobKind::Fork | JobKind::Checkpoint | JobKind::Rollback
        );
        if next.kind.writes() || (sandbox.memory_image.is_some() && !may_need_none) {
            return Ok((sandbox, guest));
        }
        let job = jobs::begin(db, &sandbox, &next.id).await?;
        let paused = matches!(sandbox.state, State::Paused | State::Hibernated);
        let stop = |reason| Stop { job: Some(job.clone()), reason };
        match &job.work {
            Work::Stop { reason } if !sandbox.unsaved => return Ok((sandbox, Need::Stop(stop(*reason)))),
            Work::Rollback(rollback) if !sandbox.unsaved => match rollback.check(db, &sandbox).await {
                Ok(_) => return Ok((sandbox, Need::Stop(stop(Reason::Rollback)))),
                Err(error) => jobs::abandon(db, &job, JobStatus::Failed, &error.downcast()?).await?,
            },
            Work::Pause { reason, to_disk: true } if paused && queue.len() == 1 => {
                return Ok((sandbox, Need::Hibernation(stop(*reason))));
            }
            Work::Pause { .. } => jobs::succeed_with_owner(db, &sandbox, &job).await?,
            _ if jobs::settle_without_guest(db, &sandbox, &job).await? => {}
            _ => return Ok((sandbox, guest)),
        }
    }
}
