//! The `Stopped` phase: the worker holds the sandbox, and starts a guest if one is needed.

use std::time::Instant;

use anyhow::{Result, bail};
use berm_core::engine::placement;
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::workflows::finish;
use berm_core::workflows::recovery::{self, RestartFrom};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::jobs::JobStatus;
use chrono::Utc;
use sqlx::PgConnection;

use super::needs::{self, Need};
use super::recovery::recover;
use super::{Phase, Supervisor, stopping};
use crate::disk::VolumeDamaged;

pub(super) async fn start_when_needed(supervisor: &Supervisor<'_>) -> Result<Phase> {
    let shutdown = &supervisor.host.shutdown;
    loop {
        let has_volume = supervisor.has_volume();
        if shutdown.is_cancelled() {
            return release_for_shutdown(supervisor).await;
        }
        let (sandbox, need) = fenced!(supervisor.db, |db, locked| decide(db, locked, has_volume).await?)?;
        let reason = match need {
            Need::Guest(reason) => reason,
            Need::Stop(stop) | Need::Hibernation(stop) => return stopping::finish(supervisor, stop).await,
            Need::Nothing if sandbox.unsaved && has_volume => return Ok(Phase::LeftOnDisk),
            Need::Nothing => return Ok(Phase::Released),
        };

        let began = Instant::now();
        let Some(started) = shutdown.run_until_cancelled(supervisor.launcher.start(&sandbox)).await else {
            continue;
        };
        match started {
            Ok(guest) => {
                fenced!(supervisor.db, |db, sandbox| {
                    supervisor.network.load_rules(db, sandbox).await?;
                    sandboxes::transition(db, sandbox, State::Running, reason, None).await?
                })?;
                metrics::histogram!("berm_start_seconds").record(began.elapsed());
                return Ok(Phase::Running(guest));
            }
            Err(error) if has_volume && error.is::<VolumeDamaged>() => {
                tracing::warn!("the last checkpoint is used in place of the volume on disk: {error:#}");
                recover(supervisor, Reason::VolumeDamaged).await?;
            }
            Err(error) => {
                let failure = report_start_failure(error);
                fenced!(supervisor.db, |db, sandbox| {
                    sandboxes::transition(db, sandbox, State::Failed, Reason::StartFailed, Some(&failure))
                        .await?;
                    fail_waiting_jobs(db, sandbox, &failure).await?
                })?;
            }
        }
    }
}

/// Marks the sandbox as starting if it needs a guest, and releases it if the worker has no reason to keep it.
async fn decide(db: &mut PgConnection, locked: &Sandbox, has_volume: bool) -> Result<(Sandbox, Need)> {
    let (sandbox, mut need) = needs::next(db, locked).await?;
    let has_unsaved_work = sandbox.unsaved && has_volume;
    let may_retry = sandbox.error.as_ref().is_none_or(|error| error.retry_at <= Utc::now());
    // Only a guest can save the work on the volume, so one is started even if no job asks for it.
    if matches!(need, Need::Nothing) && has_unsaved_work && may_retry {
        need = Need::Guest(Reason::Recovery);
    }
    match need {
        Need::Guest(reason) => sandboxes::transition(db, &sandbox, State::Starting, reason, None).await?,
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

/// Logs and counts a failed start, and returns what clients are told.
pub(super) fn report_start_failure(error: anyhow::Error) -> Failure {
    tracing::warn!("the sandbox did not start: {error:#}");
    metrics::counter!("berm_start_failures_total").increment(1);
    Failure::new(Code::StartFailed, format!("The sandbox did not start: {error:#}"))
}

/// Otherwise each job would fail in turn, after its own attempts to start the sandbox.
pub(super) async fn fail_waiting_jobs(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    failure: &Failure,
) -> Result<()> {
    finish::abandon_all(db, sandbox, JobStatus::Failed, failure).await
}
