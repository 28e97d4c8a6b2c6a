//! The second stage of a memory pause: the guest's memory is on the worker's disk, and its VMM
//! has ended.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berm_core::engine::events::Reason;
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::engine::{jobs, placement, workers};
use berm_core::failure::Failure;
use berm_core::workflows::recovery::{self, Remains};
use tokio::time::timeout;

use super::guest::Guest;
use super::needs::{self, Need};
use super::start::{ATTEMPTS, FIRST_BACKOFF, fail_waiting_jobs, fetch, start_failure};
use super::stop::Stop;
use super::{Phase, Supervisor, is_fenced};
use crate::agent::Agent;
use crate::disk::{MemoryImage, Volume};
use crate::drivers::{Plan, Shape, greet, memory_limit};

/// How often a sandbox that is to wake looks for room.
const ROOM_EVERY: Duration = Duration::from_millis(100);

impl Supervisor<'_> {
    fn memory_image(&self) -> MemoryImage {
        self.host.volumes.memory_image(&self.fenced_db.id, self.fenced_db.epoch)
    }

    /// A guest that cannot be saved is stopped, which loses its processes and none of its files.
    pub(super) async fn hibernate(&self, guest: Guest, stop: Stop) -> Result<Phase> {
        let Some(platform) = self.host.driver.platform() else {
            drop(guest);
            return self.finish_stop(stop).await;
        };
        let (image, began) = (self.memory_image(), Instant::now());
        let (resources, mut room) = (self.sandbox.spec.resources, None);
        let saving = async {
            room = Some(self.host.volumes.room_for_memory_image(resources).await?);
            guest.set_suspended(false).await?;
            guest.agent.detach().await?;
            guest.set_suspended(true).await?;
            image.begin()?;
            guest.machine.save_memory(&image.folder).await?;
            guest.machine.shut_down().await;
            Ok(())
        };
        let limit = memory_limit(self.host.settings.boot(), resources);
        let saved = timeout(limit, saving).await.context("it took too long").flatten();
        drop((guest, room));
        match saved.and_then(|()| image.seal(platform)) {
            Ok(digest) => {
                metrics::histogram!("berm_hibernate_seconds").record(began.elapsed());
                self.record_hibernation(&stop, &digest).await.map(|()| Phase::Hibernated)
            }
            Err(error) => {
                tracing::warn!("the guest's memory was not saved, so the sandbox stops: {error:#}");
                self.finish_stop(Stop { reason: Reason::HibernationFailed, ..stop }).await
            }
        }
    }

    async fn record_hibernation(&self, stop: &Stop, digest: &str) -> Result<()> {
        fenced!(self.fenced_db, |db, sandbox| {
            sandboxes::set_memory_image(db, sandbox, Some(digest)).await?;
            sandboxes::transition(db, sandbox, State::Hibernated, stop.reason, None).await?;
            if let Some(job) = &stop.job {
                jobs::succeed_with_owner(db, sandbox, job).await?;
            }
        })
    }

    /// Answers the jobs that need no guest, until one does and there is room for it.
    pub(super) async fn sleep(&self) -> Result<Phase> {
        let mut woken = self.woken.clone();
        while !self.host.shutdown.is_cancelled() {
            woken.mark_unchanged();
            let (sandbox, need, admitted) = fenced!(self.fenced_db, |db, locked| {
                let (sandbox, need) = needs::next(db, locked).await?;
                let admitted = matches!(need, Need::Guest(_)) && placement::readmit(db, &sandbox).await?;
                (sandbox, need, admitted)
            })?;
            let digest = sandbox.memory_image.as_deref().context("the memory image is not recorded")?;
            match need {
                Need::Nothing => {
                    self.host.shutdown.run_until_cancelled(woken.changed()).await;
                }
                Need::Guest(reason) if admitted => {
                    let parts = match self.fetch_if_usable(&sandbox, digest).await {
                        Ok(Ok(parts)) => parts,
                        Ok(Err(failure)) => {
                            fenced!(self.fenced_db, |db, sandbox| fail_waiting_jobs(db, sandbox, &failure)
                                .await?)?;
                            continue;
                        }
                        Err(error) => return self.restart_cold(error).await,
                    };
                    return match self.wake(parts, reason).await {
                        Ok(guest) => Ok(Phase::Running(guest)),
                        Err(error) if is_fenced(&error) => Err(error),
                        Err(error) => self.restart_cold(error).await,
                    };
                }
                Need::Guest(_) => tokio::time::sleep(ROOM_EVERY).await,
                Need::Stop(stop) => return self.finish_stop(stop).await,
                Need::Hibernation(stop) => self.record_hibernation(&stop, digest).await?,
            }
        }
        // The memory stays for this worker's return, unless a job waits that another could run now.
        let is_wanted = fenced!(self.fenced_db, |db, sandbox| {
            !jobs::queue(db, &sandbox.id).await?.is_empty() && workers::any_live(db, sandbox).await?
        })?;
        if is_wanted {
            self.finish_stop(Stop { job: None, reason: Reason::Shutdown }).await
        } else {
            Ok(Phase::Left)
        }
    }

    /// Fails if the image is unusable. A store that is away fails only the jobs, and keeps the image.
    async fn fetch_if_usable(
        &self,
        sandbox: &Sandbox,
        digest: &str,
    ) -> Result<Result<(Shape, Volume), Failure>> {
        self.memory_image().verify(self.host.driver.platform().unwrap_or("containers"), digest)?;
        let parts = async {
            Ok((
                self.shape().await?,
                fetch(self.host.volumes.provide(&self.host.store, sandbox, None)).await?,
            ))
        };
        Ok(parts.await.map_err(start_failure))
    }

    /// Whatever fails here, its VMM has ended by the time this returns.
    async fn wake(&self, (shape, volume): (Shape, Volume), reason: Reason) -> Result<Guest> {
        let (host, image, began) = (self.host, self.memory_image(), Instant::now());
        let plan = Plan { shape: &shape, volume: &volume.path, sandbox: &self.prepare() };

        // A load that fails or is not answered has run no vCPU, and its VMM is killed and waited
        // for. So the image is still good, and there is never a second guest.
        let mut attempts = 1..ATTEMPTS;
        let machine = loop {
            match host.driver.load(&plan, &image.folder).await {
                Err(error) if let Some(attempt) = attempts.next() => {
                    tracing::info!("the memory image is loaded again: {error:#}");
                    tokio::time::sleep(4 * FIRST_BACKOFF * attempt * attempt).await;
                }
                loaded => break loaded?,
            }
        };
        fenced!(self.fenced_db, |db, sandbox| sandboxes::set_memory_image(db, sandbox, None).await?)?;
        image.remove();

        machine.set_suspended(false).await?;
        let stream = host
            .lease
            .timeout(host.settings.boot(), greet(&*machine))
            .await
            .context("the guest did not answer")??;
        let guest =
            Guest::new(machine, Agent::new(stream, host.lease.clone()), volume, &self.egress).paused();
        self.resume(&guest, reason).await?;
        metrics::histogram!("berm_wake_seconds").record(began.elapsed());
        Ok(guest)
    }

    async fn restart_cold(&self, cause: anyhow::Error) -> Result<Phase> {
        tracing::warn!("the memory image cannot be used: {cause:#}");
        let cause = format!("The memory image cannot be used: {cause:#}.");
        fenced!(self.fenced_db, |db, sandbox| {
            recovery::recover_from(db, sandbox, Reason::MemoryImageUnusable, Remains::Checkpoint, &cause)
                .await?
        })?;
        Ok(Phase::Released)
    }
}
