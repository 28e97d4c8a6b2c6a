//! What the supervisor does when a guest has ended without a stop.

use anyhow::{Result, bail};
use berm_core::engine::sandboxes::State;
use berm_core::workflows::recovery::{self, RestartFrom};
use berm_types::events::Reason;

use super::{Phase, Supervisor};
use crate::disk::VolumeDamaged;
use crate::guest::Guest;
use crate::jobs::commands;

/// An I/O error is blamed on a full disk if less than this is spare. It is above zero because a full XFS
/// takes back the space that it had set aside for growing files.
const FULL_DISK_MIB: i64 = 128;

/// Takes over from whatever an earlier process of this worker has left.
pub(super) async fn first_phase(supervisor: &Supervisor<'_>) -> Result<Phase> {
    let Supervisor { host, sandbox, .. } = supervisor;
    // The worker's driver was changed. A MicroVM's volume must never be mounted on the host.
    if sandbox.spec.isolation != host.driver_choice.isolation() {
        fenced!(supervisor.db, |db, sandbox| {
            recovery::recover(db, sandbox, Reason::WorkerRestarted, RestartFrom::Checkpoint).await?
        })?;
        return Ok(Phase::Released);
    }
    let had_guest = !matches!(sandbox.state, State::Stopped | State::Failed | State::Hibernated);
    if had_guest && !host.shutdown.is_cancelled() {
        recover(supervisor, Reason::WorkerRestarted).await?;
    }
    Ok(Phase::Stopped)
}

pub(super) async fn after_lost_guest(
    supervisor: &Supervisor<'_>,
    guest: Guest,
    error: anyhow::Error,
) -> Result<Phase> {
    let host = supervisor.host;
    // Read before the guest is dropped, which frees some of the disk.
    let disk_was_full = host.volumes.spare_mib() < FULL_DISK_MIB;
    let last_words = guest.machine.console().failure_summary().await;
    drop(guest);
    supervisor.job_state.output.save_run_of_lost_guest(&host.store, &supervisor.db).await?;
    if host.shutdown.is_cancelled() {
        bail!("the sandbox was not saved: {error:#}");
    }
    tracing::warn!(last_words, "restarting the sandbox: {error:#}");
    let reason = match error.is::<VolumeDamaged>() {
        true if disk_was_full => Reason::WorkerDiskFull,
        true => Reason::VolumeDamaged,
        false => Reason::GuestLost,
    };
    recover(supervisor, reason).await?;
    Ok(Phase::Stopped)
}

/// Records the loss of the guest. The sandbox goes on from its volume if that is sound, and otherwise from
/// its last checkpoint.
pub(super) async fn recover(supervisor: &Supervisor<'_>, reason: Reason) -> Result<()> {
    let is_damaged = matches!(reason, Reason::VolumeDamaged | Reason::WorkerDiskFull);
    let restart_from =
        if supervisor.has_volume() && !is_damaged { RestartFrom::Volume } else { RestartFrom::Checkpoint };
    if restart_from == RestartFrom::Checkpoint {
        supervisor.remove_volume();
    }
    let command_output = supervisor.job_state.output.command().take();
    fenced!(supervisor.db, |db, sandbox| {
        if let Some(raw) = &command_output {
            commands::interrupt(db, &supervisor.host.key, sandbox, raw, reason).await?;
        }
        recovery::recover(db, sandbox, reason, restart_from).await?
    })
}
