//! The `Stopped` phase: the worker holds the sandbox, and starts or wakes a guest if one is needed.

use anyhow::{Result, bail};
use berm_core::engine::placement;
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::workflows::ending;
use berm_core::workflows::recovery::{self, RestartFrom};
use berm_types::events::Reason;
use chrono::Utc;
use sqlx::PgConnection;

use super::needs::{self, Need};
use super::{Phase, Supervisor, starting, stopping, waking};

pub(super) async fn start_if_needed(supervisor: &Supervisor<'_>) -> Result<Phase> {
    if supervisor.host.shutdown.is_cancelled() {
        return release_for_shutdown(supervisor).await;
    }
    let has_volume = supervisor.has_volume();
    let (sandbox, need) = fenced!(supervisor.db, |db, locked| decide(db, locked, has_volume).await?)?;
    match (need, sandbox.hibernated_memory()) {
        (Need::Guest(reason), Some(memory)) => waking::wake(supervisor, &sandbox, memory, reason).await,
        (Need::Guest(reason), None) => starting::start(supervisor, &sandbox, reason).await,
        (Need::Hibernation(stop), Some(_)) => {
            fenced!(supervisor.db, |db, sandbox| ending::release_hibernated(db, sandbox, stop.job.as_ref())
                .await?)?;
            Ok(Phase::Released)
        }
        (Need::Stop(stop) | Need::Hibernation(stop), _) => stopping::finish(supervisor, stop).await,
        (Need::Nothing, _) if sandbox.unsaved && has_volume => Ok(Phase::LeftOnDisk),
        (Need::Nothing, _) => Ok(Phase::Released),
    }
}

/// Marks the sandbox as starting if it needs a new guest, and releases it if the worker has no reason to keep it.
async fn decide(db: &mut PgConnection, locked: &Sandbox, has_volume: bool) -> Result<(Sandbox, Need)> {
    let (sandbox, mut need) = needs::next(db, locked).await?;
    let has_unsaved_work = sandbox.unsaved && has_volume;
    let may_retry = sandbox.error.as_ref().is_none_or(|error| error.retry_at <= Utc::now());
    // Only a guest can save the work on the volume, so one is started even if no job asks for it.
    if matches!(need, Need::Nothing) && has_unsaved_work && may_retry {
        need = Need::Guest(Reason::Recovery);
    }
    match need {
        Need::Guest(reason) if sandbox.state != State::Hibernated => {
            sandboxes::transition(db, &sandbox, State::Starting, reason, None).await?
        }
        Need::Nothing if !has_unsaved_work => placement::release(db, &sandbox).await?,
        _ => {}
    }
    Ok((sandbox, need))
}

/// Leaves the jobs to another worker, unless this worker's disk has work that no checkpoint has.
async fn release_for_shutdown(supervisor: &Supervisor<'_>) -> Result<Phase> {
    fenced!(supervisor.db, |db, sandbox| {
        if sandbox.unsaved && supervisor.has_volume() {
            bail!("the sandbox was not saved, because it is not running");
        }
        recovery::recover(db, sandbox, Reason::Shutdown, RestartFrom::Checkpoint).await?
    })?;
    Ok(Phase::Released)
}
