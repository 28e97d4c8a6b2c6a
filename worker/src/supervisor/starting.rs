//! Starting: a sandbox that has no stored memory gets a guest from its files.

use std::time::Instant;

use anyhow::Result;
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::workflows::finish;
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::jobs::JobStatus;

use super::recovery::recover;
use super::{Phase, Supervisor};
use crate::disk::VolumeDamaged;

pub(super) async fn start(supervisor: &Supervisor<'_>, sandbox: &Sandbox, reason: Reason) -> Result<Phase> {
    let had_volume = supervisor.has_volume();
    let began = Instant::now();
    match supervisor.host.shutdown.run_until_cancelled(supervisor.launcher.start(sandbox)).await {
        None => {}
        Some(Ok(guest)) => {
            fenced!(supervisor.db, |db, sandbox| {
                supervisor.network.load_rules(db, sandbox).await?;
                sandboxes::transition(db, sandbox, State::Running, reason, None).await?
            })?;
            metrics::histogram!("berm_start_seconds").record(began.elapsed());
            return Ok(Phase::Running(guest));
        }
        Some(Err(error)) if had_volume && error.is::<VolumeDamaged>() => {
            tracing::warn!("the last checkpoint is used in place of the volume on disk: {error:#}");
            recover(supervisor, Reason::VolumeDamaged).await?;
        }
        Some(Err(error)) => {
            let failure = report_failure(error);
            fenced!(supervisor.db, |db, sandbox| {
                sandboxes::transition(db, sandbox, State::Failed, Reason::StartFailed, Some(&failure))
                    .await?;
                // Otherwise each job would fail in turn, after its own attempts to start the sandbox.
                finish::abandon_all(db, sandbox, JobStatus::Failed, &failure).await?
            })?;
        }
    }
    Ok(Phase::Stopped)
}

/// Logs and counts a failed start, and returns what clients are told.
pub(super) fn report_failure(error: anyhow::Error) -> Failure {
    tracing::warn!("the sandbox did not start: {error:#}");
    metrics::counter!("berm_start_failures_total").increment(1);
    Failure::new(Code::StartFailed, format!("The sandbox did not start: {error:#}"))
}
