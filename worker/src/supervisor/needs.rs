//! The jobs of a sandbox that is stopped or paused. Those that need no guest do not wake it.

use anyhow::Result;
use berm_core::engine::jobs::{self, order};
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::workflows::work::Work;
use berm_core::workflows::{finish, submit};
use berm_types::events::Reason;
use berm_types::jobs::{JobKind, JobStatus};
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
        let sandbox = sandboxes::reread(db, &locked.id).await?;
        let queue = jobs::queue(db, &sandbox.id).await?;
        let Some(next) = order::first(&queue) else { return Ok((sandbox, Need::Nothing)) };
        let guest = Need::Guest(if next.ahead { Reason::Recovery } else { Reason::Request });
        // A job that writes stays `queued` until there is a guest, so that it survives a failed worker. So
        // does a job that may have to wait for capacity, so that it can still be ended.
        let may_need_none = matches!(
            next.kind,
            JobKind::Stop | JobKind::Pause | JobKind::Fork | JobKind::Checkpoint | JobKind::Rollback
        );
        if next.kind.writes() || (sandbox.memory_image.is_some() && !may_need_none) {
            return Ok((sandbox, guest));
        }
        let job = finish::begin(db, &sandbox, &next.id).await?;
        let paused = matches!(sandbox.state, State::Paused | State::Hibernated);
        let stop = |reason| Stop { job: Some(job.clone()), reason };
        let work = Work::of(&job)?;
        match &work {
            Work::Stop { reason } if !sandbox.unsaved => return Ok((sandbox, Need::Stop(stop(*reason)))),
            Work::Rollback(rollback) if !sandbox.unsaved => match rollback.check(db, &sandbox).await {
                Ok(()) => return Ok((sandbox, Need::Stop(stop(Reason::Rollback)))),
                Err(error) => finish::abandon(db, &job, JobStatus::Failed, &error.downcast()?).await?,
            },
            Work::Pause { reason, to_disk: true } if paused && queue.len() == 1 => {
                return Ok((sandbox, Need::Hibernation(stop(*reason))));
            }
            Work::Pause { .. } => finish::succeed_with_owner(db, &sandbox, &job).await?,
            _ if submit::finish_without_guest(db, &sandbox, &job, &work).await? => {}
            _ => return Ok((sandbox, guest)),
        }
    }
}
