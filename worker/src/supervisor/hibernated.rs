//! The `Hibernated` phase: the guest's memory is on the worker's disk, and its VMM has ended.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::engine::{jobs, placement, workers};
use berm_core::workflows::finish;
use berm_core::workflows::recovery::{self, RestartFrom};
use berm_types::events::Reason;
use tokio::time::sleep;

use super::needs::{self, Need};
use super::{Phase, Stop, Supervisor, paused, stopped, stopping};
use crate::disk::MemoryImage;
use crate::errors::is_fenced;
use crate::fenced_db::FencedDb;
use crate::guest::Guest;
use crate::launch::{self, Disks};

/// How often a sandbox that has to wake checks whether its worker has memory for it.
const READMIT_EVERY: Duration = Duration::from_millis(100);

/// A guest whose memory cannot be saved is stopped instead. That ends its processes, and loses no file.
pub(super) async fn enter(supervisor: &Supervisor<'_>, guest: Guest, stop: Stop) -> Result<Phase> {
    let Supervisor { host, sandbox, .. } = supervisor;
    let Some(platform) = host.driver.platform() else {
        drop(guest);
        return stopping::finish(supervisor, stop).await;
    };
    let began = Instant::now();
    let image = memory_image(supervisor);
    let saved = launch::save_memory_and_end(host, guest, sandbox.spec.resources, &image).await;
    match saved.and_then(|()| image.seal(platform)) {
        Ok(digest) => {
            metrics::histogram!("berm_hibernate_seconds").record(began.elapsed());
            record(&supervisor.db, &stop, &digest).await?;
            Ok(Phase::Hibernated)
        }
        Err(error) => {
            tracing::warn!("the guest's memory was not saved, so the sandbox stops: {error:#}");
            stopping::finish(supervisor, Stop { reason: Reason::HibernationFailed, ..stop }).await
        }
    }
}

async fn record(fenced_db: &FencedDb, stop: &Stop, digest: &str) -> Result<()> {
    fenced!(fenced_db, |db, sandbox| {
        sandboxes::set_memory_image(db, sandbox, Some(digest)).await?;
        sandboxes::transition(db, sandbox, State::Hibernated, stop.reason, None).await?;
        if let Some(job) = &stop.job {
            finish::succeed_with_owner(db, sandbox, job).await?;
        }
    })
}

/// Ends the jobs that need no guest, until a job does need one and the worker has memory for it.
pub(super) async fn wait(supervisor: &Supervisor<'_>) -> Result<Phase> {
    let shutdown = &supervisor.host.shutdown;
    let mut wakeups = supervisor.wakeups.clone();
    while !shutdown.is_cancelled() {
        wakeups.mark_unchanged();
        let (sandbox, need, is_admitted) = fenced!(supervisor.db, |db, locked| {
            let (sandbox, need) = needs::next(db, locked).await?;
            let is_admitted = matches!(need, Need::Guest(_)) && placement::readmit(db, &sandbox).await?;
            (sandbox, need, is_admitted)
        })?;
        let digest = sandbox.memory_image.as_deref().context("the memory image is not recorded")?;
        match need {
            Need::Nothing => {
                shutdown.run_until_cancelled(wakeups.changed()).await;
            }
            Need::Guest(reason) if is_admitted => return wake(supervisor, &sandbox, digest, reason).await,
            Need::Guest(_) => sleep(READMIT_EVERY).await,
            Need::Stop(stop) => return stopping::finish(supervisor, stop).await,
            Need::Hibernation(stop) => record(&supervisor.db, &stop, digest).await?,
        }
    }

    // The memory image stays for this worker's return, unless a job waits that another worker could run.
    let is_wanted_elsewhere = fenced!(supervisor.db, |db, sandbox| {
        let has_jobs = !jobs::queue(db, &sandbox.id).await?.is_empty();
        has_jobs && workers::any_live(db, sandbox).await?
    })?;
    if is_wanted_elsewhere {
        stopping::finish(supervisor, Stop { job: None, reason: Reason::Shutdown }).await
    } else {
        Ok(Phase::LeftOnDisk)
    }
}

async fn wake(supervisor: &Supervisor<'_>, sandbox: &Sandbox, digest: &str, reason: Reason) -> Result<Phase> {
    let platform = supervisor.host.driver.platform().unwrap_or("containers");
    if let Err(error) = memory_image(supervisor).verify(platform, digest) {
        return restart_cold(supervisor, error).await;
    }
    let disks = match supervisor.launcher.fetch_disks(sandbox).await {
        Ok(disks) => disks,
        // An unreachable store fails the waiting jobs, and the memory image stays for later jobs.
        Err(error) => {
            let failure = stopped::report_start_failure(error);
            fenced!(supervisor.db, |db, sandbox| stopped::fail_waiting_jobs(db, sandbox, &failure).await?)?;
            return Ok(Phase::Hibernated);
        }
    };
    match load_and_resume(supervisor, disks, reason).await {
        Ok(guest) => Ok(Phase::Running(guest)),
        Err(error) if is_fenced(&error) => Err(error),
        Err(error) => restart_cold(supervisor, error).await,
    }
}

/// After any error, the VMM has ended by the time this returns.
async fn load_and_resume(supervisor: &Supervisor<'_>, disks: Disks, reason: Reason) -> Result<Guest> {
    let began = Instant::now();
    let image = memory_image(supervisor);
    let loaded = supervisor.launcher.load(&supervisor.sandbox, disks, &image).await?;

    // Running the same memory twice would repeat its effects, so the image is void before any vCPU runs.
    fenced!(supervisor.db, |db, sandbox| sandboxes::set_memory_image(db, sandbox, None).await?)?;
    image.remove();

    let guest = supervisor.launcher.run_loaded(loaded).await?;
    paused::resume(supervisor, &guest, reason).await?;
    metrics::histogram!("berm_wake_seconds").record(began.elapsed());
    Ok(guest)
}

async fn restart_cold(supervisor: &Supervisor<'_>, cause: anyhow::Error) -> Result<Phase> {
    tracing::warn!("the memory image cannot be used: {cause:#}");
    let cause = format!("The memory image cannot be used: {cause:#}.");
    fenced!(supervisor.db, |db, sandbox| {
        recovery::recover_from(db, sandbox, Reason::MemoryImageUnusable, RestartFrom::Checkpoint, &cause)
            .await?
    })?;
    Ok(Phase::Released)
}

fn memory_image(supervisor: &Supervisor<'_>) -> MemoryImage {
    supervisor.host.volumes.memory_image(&supervisor.sandbox.id, supervisor.sandbox.epoch)
}
