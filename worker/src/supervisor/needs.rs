//! The jobs of a sandbox that is stopped, paused or hibernated. Those that need no guest do not wake it.

use anyhow::Result;
use berm_core::engine::jobs::{self, order};
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::workflows::work::Work;
use berm_core::workflows::{finish, submit};
use berm_types::events::Reason;
use berm_types::jobs::JobStatus;
use berm_types::sandboxes::Isolation;
use sqlx::PgConnection;

use super::Stop;

pub(super) enum Need {
    /// The queue is empty.
    Nothing,
    Guest(Reason),
    Stop(Stop),
    /// A guest whose memory cannot be saved is stopped instead.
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
        // A job that writes stays `queued` until there is a guest, so that it survives a failed worker.
        if next.kind.writes() {
            return Ok((sandbox, guest));
        }
        let job = finish::begin(db, &sandbox, &next.id).await?;
        let paused = matches!(sandbox.state, State::Paused | State::Hibernated);
        let stop = |reason| Stop { job: Some(job.clone()), reason };
        let work = Work::of(&job)?;
        match &work {
            // The stop is only meant to take the sandbox off this worker.
            Work::Stop { reason } if job.ahead && paused && sandbox.spec.isolation == Isolation::Microvm => {
                return Ok((sandbox, Need::Hibernation(stop(*reason))));
            }
            _ if work.takes_current_memory() && sandbox.state == State::Paused => {
                return Ok((sandbox, Need::Hibernation(stop(Reason::Checkpoint))));
            }
            Work::Fork(fork) if let Err(refusal) = fork.check_current_memory(&sandbox) => {
                finish::abandon(db, &job, JobStatus::Failed, &refusal.downcast()?).await?
            }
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
