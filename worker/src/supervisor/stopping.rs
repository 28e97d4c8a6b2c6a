//! A stop: end the processes, save, end the guest, and give up the sandbox.

use anyhow::Result;
use berm_core::engine::jobs::Job;
use berm_core::engine::sandboxes::{self, Profile, State};
use berm_core::environments::processes::mark_all_lost;
use berm_core::workflows::ending;
use berm_types::checkpoints::CheckpointKind;
use berm_types::events::Reason;
use berm_types::failure::Code;

use super::{Phase, Stop, Supervisor};
use crate::errors::catch_failure;
use crate::guest::Guest;
use crate::jobs::{JobContext, commits, processes, servers};

/// Ends a running guest's processes and saves it. If the checkpoint fails, the sandbox keeps running.
pub(super) async fn prepare(
    supervisor: &Supervisor<'_>,
    guest: &Guest,
    job: Option<&Job>,
    reason: Reason,
) -> Result<Stop> {
    let cx = supervisor.job_context(guest);
    // The scheduler repeats these stops every few seconds. If the store is down, they must fail before they
    // have killed anything.
    if matches!(reason, Reason::Drain | Reason::Turn) && guest.processes.has_running() {
        cx.checkpointer().save(CheckpointKind::Auto).await?;
    }
    fenced!(cx.db, |db, sandbox| {
        sandboxes::transition(db, sandbox, State::Stopping, reason, None).await?;
        // Before the processes are killed, so that a service does not count as having exited.
        mark_all_lost(db, sandbox).await?
    })?;
    guest.processes.remove_all();
    servers::drain_requests(&cx).await;
    cx.host.rpc.unregister_guest(&cx.sandbox.id);

    if let Err(failure) = catch_failure(Code::CheckpointFailed, end_processes_and_save(&cx, reason).await)? {
        fenced!(cx.db, |db, sandbox| {
            sandboxes::transition(db, sandbox, State::Running, Reason::CheckpointFailed, Some(&failure))
                .await?
        })?;
        processes::load_and_start_services(&cx).await?;
        supervisor.register_guest(guest);
        return Err(failure.into());
    }
    Ok(Stop { job: job.cloned(), reason })
}

async fn end_processes_and_save(cx: &JobContext<'_>, reason: Reason) -> Result<()> {
    cx.guest.agent.end_processes().await?;
    match cx.sandbox.spec.profile {
        Profile::App => commits::back_up_before_stop(cx, reason).await,
        Profile::Production | Profile::Environment | Profile::Build => {
            cx.checkpointer().save(CheckpointKind::Auto).await
        }
    }
}

/// Call once the guest has ended.
pub(super) async fn finish(supervisor: &Supervisor<'_>, stop: Stop) -> Result<Phase> {
    supervisor.remove_volume();
    fenced!(supervisor.db, |db, sandbox| ending::stop(db, sandbox, stop.job.as_ref(), stop.reason).await?)?;
    Ok(Phase::Released)
}
