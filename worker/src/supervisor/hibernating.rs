//! Hibernating: a paused guest's memory goes to the store, and the guest ends.

use anyhow::Result;
use berm_core::engine::checkpoints::{self, NewCheckpoint};
use berm_core::engine::memory;
use berm_core::engine::sandboxes::State;
use berm_core::workflows::{ending, finish};
use berm_types::checkpoints::CheckpointKind;
use berm_types::events::Reason;
use berm_types::jobs::JobStatus;

use super::{Phase, Stop, Supervisor, stopping, waking};
use crate::errors::{is_fatal, is_fenced};
use crate::guest::Guest;

pub(super) async fn hibernate(supervisor: &Supervisor<'_>, guest: Guest, stop: Stop) -> Result<Phase> {
    let is_asked_by_client = matches!(stop.reason, Reason::Request | Reason::Checkpoint);
    if supervisor.host.driver.platform().is_none() && !is_asked_by_client {
        drop(guest);
        return stopping::finish(supervisor, stop).await;
    }
    match store_and_record(supervisor, &guest, &stop).await {
        Ok(()) => {
            guest.machine.shut_down().await;
            drop(guest);
            supervisor.remove_volume();
            Ok(if keeps_worker(&stop) { Phase::Stopped } else { Phase::Released })
        }
        Err(error) if is_fenced(&error) => Err(error),
        Err(error) => after_failure(supervisor, guest, stop, error).await,
    }
}

/// A sandbox that hibernates only for a checkpoint or a fork resumes on the same worker.
fn keeps_worker(stop: &Stop) -> bool {
    stop.reason == Reason::Checkpoint
}

async fn store_and_record(supervisor: &Supervisor<'_>, guest: &Guest, stop: &Stop) -> Result<()> {
    let (checkpoint, new_memory) =
        supervisor.job_context(guest).checkpointer().store_volume_and_memory().await?;
    let new_checkpoint = NewCheckpoint::new(CheckpointKind::Auto);
    fenced!(supervisor.db, |db, sandbox| {
        // The sandbox has hibernated already if this transaction is repeated after a lost answer.
        if sandbox.state != State::Hibernated {
            checkpoint.record_if_new(db, sandbox, &new_checkpoint).await?;
            memory::record(db, sandbox, &new_memory, stop.reason).await?;
            // The guest never runs again, so the checkpoint has all that it wrote.
            checkpoints::mark_saved(db, sandbox).await?;
        }
        if !keeps_worker(stop) {
            ending::release_hibernated(db, sandbox, stop.job.as_ref()).await?;
        }
    })?;
    checkpoint.committed();
    Ok(())
}

/// The guest stays paused, unless it has to leave its worker or is broken. It is then stopped. That ends its
/// processes, and loses no file, because the pause has saved them.
async fn after_failure(
    supervisor: &Supervisor<'_>,
    guest: Guest,
    mut stop: Stop,
    error: anyhow::Error,
) -> Result<Phase> {
    let failure = supervisor.job_context(&guest).checkpointer().report(&error);
    if stop.reason == Reason::Checkpoint
        && let Some(job) = stop.job.take()
    {
        fenced!(supervisor.db, |db, _sandbox| finish::abandon(db, &job, JobStatus::Failed, &failure)
            .await?)?;
    }

    let may_stay = matches!(stop.reason, Reason::Request | Reason::Checkpoint | Reason::Idle);
    if may_stay && !is_fatal(&error) {
        match reconnect(supervisor, guest).await {
            Ok(guest) => {
                if let Some(pause) = &stop.job {
                    supervisor.job_context(&guest).succeed_with_owner(pause).await?;
                }
                return Ok(Phase::Paused(guest));
            }
            Err(error) if is_fenced(&error) => return Err(error),
            Err(error) => tracing::warn!("the guest did not go on: {error:#}"),
        }
    } else {
        drop(guest);
    }
    stopping::finish(supervisor, Stop { reason: Reason::HibernationFailed, ..stop }).await
}

async fn reconnect(supervisor: &Supervisor<'_>, guest: Guest) -> Result<Guest> {
    let guest = supervisor.launcher.reconnect(guest).await?;
    waking::resume_agent(supervisor, &guest).await?;
    Ok(guest)
}
