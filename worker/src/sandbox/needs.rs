//! The jobs of a sandbox that is stopped or paused. Those that need no guest do not wake it.

use anyhow::{Context, Result};
use berm_core::checkpoints::{self, CheckpointKind, Label};
use berm_core::events::Reason;
use berm_core::forks;
use berm_core::jobs::{self, Ending, Work, order};
use berm_core::manifest::Stored;
use berm_core::sandboxes::{self, Sandbox, State};
use sqlx::PgConnection;

use super::stop::Stop;

pub enum Need {
    /// The queue is empty.
    Nothing,
    Guest(Reason),
    /// These two are needed only by a paused sandbox.
    Stop(Stop),
    Hibernation(Stop),
}

/// Ends the jobs at the head of the queue that the last checkpoint can answer, and tells what the
/// next one needs. Also returns the sandbox as it is then.
pub async fn next(db: &mut PgConnection, locked: &Sandbox) -> Result<(Sandbox, Need)> {
    loop {
        let sandbox = sandboxes::read(db, &locked.id).await?.context("the locked sandbox is gone")?;
        let queue = jobs::queue(db, &sandbox.id).await?;
        let Some(next) = order::current(&queue) else { return Ok((sandbox, Need::Nothing)) };
        let guest = Need::Guest(if next.recovery { Reason::Recovery } else { Reason::Request });
        // User code stays `queued` until there is a guest, so that it survives a failed worker.
        if next.kind.runs_user_code() {
            return Ok((sandbox, guest));
        }
        let job = jobs::begin(db, &sandbox, &next.id).await?.context("a locked job has ended")?;
        let paused = matches!(sandbox.state, State::Paused | State::Hibernated);
        let stop = |reason: &Reason| Stop { job: Some(job.clone()), reason: *reason };
        match (&job.work, sandbox.manifest.clone().filter(|_| !sandbox.unsaved)) {
            (Work::Stop { reason }, _) if paused => return Ok((sandbox, Need::Stop(stop(reason)))),
            (Work::Pause { reason, to_disk: true }, _) if paused && queue.len() == 1 => {
                return Ok((sandbox, Need::Hibernation(stop(reason))));
            }
            (Work::Pause { .. }, _) => jobs::succeed_with_owner(db, &sandbox, &job).await?,
            (Work::Stop { .. }, _) if !sandbox.unsaved => {
                jobs::succeed_with_owner(db, &sandbox, &job).await?
            }
            (Work::Fork(fork), _) if !fork.needs_checkpoint(&sandbox) => {
                forks::settle(db, &sandbox, &job, fork).await?
            }
            (Work::Checkpoint { name }, Some(manifest)) => {
                let label = Label { name: name.clone(), ..Label::new(CheckpointKind::Manual) };
                let checkpoint =
                    checkpoints::record(db, &sandbox, &label, &Stored::existing(manifest), true).await?;
                jobs::end(db, &job, Ending::success(&sandbox, 201, &checkpoint)?).await?;
            }
            _ => return Ok((sandbox, guest)),
        }
    }
}
