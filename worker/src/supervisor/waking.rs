//! Waking: a hibernated sandbox gets a guest from its stored memory.

use std::time::{Instant, SystemTime};

use anyhow::{Result, anyhow};
use berm_core::engine::sandboxes::{Sandbox, StoredMemory};
use berm_core::engine::{jobs, memory};
use berm_core::environments::processes::in_memory;
use berm_core::workflows::recovery::{self, RestartFrom};
use berm_core::workflows::{ending, finish};
use berm_protocol::agent::Resume;
use berm_storage::DataLost;
use berm_types::events::Reason;
use berm_types::jobs::{JobKind, JobStatus};

use super::{Phase, Supervisor, paused, starting};
use crate::agent::profile::hostname_of;
use crate::disk::MemoryFiles;
use crate::errors::is_fenced;
use crate::guest::Guest;
use crate::launch::Disks;

pub(super) async fn wake(
    supervisor: &Supervisor<'_>,
    sandbox: &Sandbox,
    memory: &StoredMemory,
    reason: Reason,
) -> Result<Phase> {
    let Supervisor { host, launcher, .. } = supervisor;
    let began = Instant::now();
    let platform = host.driver.platform().unwrap_or("a driver that loads no memory");
    if memory.platform != platform {
        return restart_cold(
            supervisor,
            anyhow!("it was saved by {}, and this is {platform}", memory.platform),
        )
        .await;
    }
    let fetching =
        async { tokio::join!(launcher.fetch_disks(sandbox), launcher.fetch_memory(sandbox, memory)) };
    let (disks, files) = match host.shutdown.run_until_cancelled(fetching).await {
        None => return Ok(Phase::Stopped),
        Some((Ok(disks), Ok(files))) => (disks, files),
        Some((Ok(_), Err(error))) if error.is::<DataLost>() => return restart_cold(supervisor, error).await,
        Some((Err(error), _) | (_, Err(error))) => return fail_waiting_jobs(supervisor, error).await,
    };
    match load_and_resume(supervisor, disks, &files, reason).await {
        Ok(guest) => {
            metrics::histogram!("berm_wake_seconds").record(began.elapsed());
            Ok(Phase::Running(guest))
        }
        Err(error) if is_fenced(&error) => Err(error),
        Err(error) => restart_cold(supervisor, error).await,
    }
}

/// After any error, the VMM has ended by the time this returns.
async fn load_and_resume(
    supervisor: &Supervisor<'_>,
    disks: Disks,
    files: &MemoryFiles,
    reason: Reason,
) -> Result<Guest> {
    let loaded = supervisor.launcher.load(&supervisor.sandbox, disks, files).await?;
    // Running the same memory twice would repeat its effects, so it is used up before any vCPU runs.
    fenced!(supervisor.db, |db, sandbox| memory::consume(db, sandbox).await?)?;
    let guest = supervisor.launcher.run_loaded(loaded).await?;
    resume_agent(supervisor, &guest).await?;
    paused::resume(supervisor, &guest, reason).await?;
    Ok(guest)
}

/// Tells the agent which sandbox it goes on as, and thaws the volume.
pub(super) async fn resume_agent(supervisor: &Supervisor<'_>, guest: &Guest) -> Result<()> {
    let (processes, queue) = fenced!(supervisor.db, |db, sandbox| {
        (in_memory::ids_by_pid(db, sandbox).await?, jobs::queue(db, &sandbox.id).await?)
    })?;
    let owner = &supervisor.sandbox.owner_id;
    let resume = Resume {
        now: SystemTime::now(),
        entropy: rand::random(),
        hostname: hostname_of(owner),
        owner: owner.clone(),
        processes,
        keeps_parked_command: queue.iter().any(|job| job.kind == JobKind::Run && job.running),
    };
    guest.agent.resume(resume).await
}

/// For a fault that may pass, such as an unreachable store. The memory stays for later jobs.
async fn fail_waiting_jobs(supervisor: &Supervisor<'_>, error: anyhow::Error) -> Result<Phase> {
    let failure = starting::report_failure(error);
    fenced!(supervisor.db, |db, sandbox| {
        ending::interrupt_parked_run(db, sandbox).await?;
        finish::abandon_all(db, sandbox, JobStatus::Failed, &failure).await?
    })?;
    Ok(Phase::Stopped)
}

async fn restart_cold(supervisor: &Supervisor<'_>, cause: anyhow::Error) -> Result<Phase> {
    tracing::warn!("the stored memory cannot be used: {cause:#}");
    let cause = format!("The stored memory cannot be used: {cause:#}.");
    fenced!(supervisor.db, |db, sandbox| {
        recovery::recover_from(db, sandbox, Reason::MemoryImageUnusable, RestartFrom::Checkpoint, &cause)
            .await?
    })?;
    Ok(Phase::Released)
}
