//! The `Paused` phase: the guest is halted in memory, and equals its last checkpoint.

use std::time::Instant;

use anyhow::Result;
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::{self, Profile, RequestedState, State};
use berm_types::checkpoints::CheckpointKind;
use berm_types::events::Reason;
use berm_types::jobs::JobKind;

use super::needs::{self, Need};
use super::{Stop, Supervisor, Transition};
use crate::guest::Guest;

/// Freezes a running guest's processes and saves it. Returns false, with everything as it was, if a client
/// is using the guest, something keeps it awake, or a job has arrived meanwhile. None of these prevents a
/// forced pause.
pub(super) async fn prepare(supervisor: &Supervisor<'_>, guest: &Guest, reason: Reason) -> Result<bool> {
    if matches!(reason, Reason::Request | Reason::NoCredit) {
        // Clients would otherwise wait for the frozen processes.
        supervisor.host.rpc.disconnect_guest(&supervisor.sandbox.id);
    }
    let is_unused = !guest.processes.has_keep_awake_process()
        && supervisor.host.rpc.unregister_guest_if_unused(&supervisor.sandbox.id);
    if !is_unused && !is_forced(reason) {
        return Ok(false);
    }
    let paused = save_and_record(supervisor, guest, reason).await;
    if !matches!(paused, Ok(true)) {
        // The checkpoint may have marked the row as saved, and the processes are about to write again.
        let _writer = guest.saves.writer();
        fenced!(supervisor.db, |db, sandbox| sandboxes::mark_unsaved(db, sandbox).await?)?;
        guest.thaw_processes().await?;
        supervisor.register_guest(guest);
    }
    paused
}

fn is_forced(reason: Reason) -> bool {
    let leaves_worker = matches!(reason, Reason::Shutdown | Reason::Drain | Reason::Turn);
    leaves_worker || matches!(reason, Reason::Request | Reason::NoCredit | Reason::Checkpoint)
}

async fn save_and_record(supervisor: &Supervisor<'_>, guest: &Guest, reason: Reason) -> Result<bool> {
    let mut has_processes = guest.processes.may_hold_output();
    // A guest that is saved has no processes to freeze.
    if !guest.is_saved().await? {
        has_processes |= guest.agent.has_running_processes().await?;
        guest.freeze_processes().await?;
        supervisor.job_context(guest).checkpointer().save(CheckpointKind::Auto).await?;
    }
    fenced!(supervisor.db, |db, sandbox| {
        let has_work = jobs::queue(db, &sandbox.id).await?.iter().any(|job| job.kind != JobKind::Pause);
        let is_kept_awake = guest.processes.has_keep_awake_process()
            || sandbox.requested_state == Some(RequestedState::Awake);
        let is_idle = !has_work && !is_kept_awake;
        // The row is already `paused` if this transaction is repeated after a lost answer.
        let pauses = is_idle || is_forced(reason) || sandbox.state == State::Paused;
        if pauses {
            sandboxes::transition(db, sandbox, State::Paused, reason, None).await?;
            let is_environment = sandbox.spec.profile == Profile::Environment;
            sandboxes::set_paused_with_processes(db, sandbox, is_environment && has_processes).await?;
        }
        pauses
    })
}

/// Halts the guest. Then ends the jobs that need no guest, until a job does need it or the pause is over.
pub(super) async fn wait(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<Transition> {
    let shutdown = &supervisor.host.shutdown;
    let mut wakeups = supervisor.wakeups.clone();
    let was_service_starting = guest.processes.is_service_starting();
    guest.set_suspended(true).await?;
    while !shutdown.is_cancelled() {
        wakeups.mark_unchanged();
        let (_, need) = fenced!(supervisor.db, |db, sandbox| needs::next(db, sandbox).await?)?;
        match need {
            Need::Nothing => tokio::select! {
                _ = shutdown.run_until_cancelled(wakeups.changed()) => {}
                error = guest.agent.closed() => return Err(error),
            },
            Need::Guest(reason) => {
                guest.set_suspended(false).await?;
                resume(supervisor, guest, reason).await?;
                if was_service_starting {
                    guest.processes.note_service_start();
                }
                return Ok(Transition::Resume);
            }
            Need::Stop(stop) => return Ok(Transition::Stop(stop)),
            Need::Hibernation(stop) => return Ok(Transition::Hibernate(stop)),
        }
    }
    Ok(Transition::Hibernate(Stop { job: None, reason: Reason::Shutdown }))
}

/// Thaws the processes of a guest that runs again. The row is marked unsaved only after the guest has
/// answered, so that waiting jobs survive a guest that fails to resume.
pub(super) async fn resume(supervisor: &Supervisor<'_>, guest: &Guest, reason: Reason) -> Result<()> {
    let began = Instant::now();
    guest.agent.refresh().await?;
    fenced!(supervisor.db, |db, sandbox| {
        supervisor.network.load_rules(db, sandbox).await?;
        sandboxes::transition(db, sandbox, State::Running, reason, None).await?;
        sandboxes::mark_unsaved(db, sandbox).await?
    })?;
    guest.thaw_processes().await?;
    metrics::histogram!("berm_resume_seconds").record(began.elapsed());
    Ok(())
}
