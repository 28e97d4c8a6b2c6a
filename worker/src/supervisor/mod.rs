//! The life of one sandbox on this worker, from its placement until its epoch ends.

#[macro_use]
mod fenced_db;

mod activity;
mod commands;
mod commits;
mod deploying;
mod edits;
mod git;
mod guest;
mod guest_handle;
mod hibernation;
mod initialization;
mod jobs;
mod journal;
mod needs;
mod network;
mod output;
mod pause;
pub mod profile;
mod recipe;
mod runs;
mod saving;
mod serving;
mod start;
mod stop;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail};
use berm_core::engine::events::Reason;
use berm_core::engine::sandboxes::{self, Profile, Sandbox, State};
use berm_core::failure::{Code, Failure};
use berm_core::id::{JobId, SandboxId};
use berm_core::workflows::recovery::{self, Remains};
use tokio::sync::watch;

use self::fenced_db::{Fenced, FencedDb, wait_out};
use self::guest::Guest;
pub use self::guest_handle::GuestHandle;
use self::jobs::Lanes;
use self::output::LiveOutput;
use self::serving::Server;
use self::stop::Stop;
use crate::agent::GuestLost;
use crate::disk::VolumeDamaged;
use crate::egress::{Authority, Egress};
use crate::host::Host;

/// One placement of a sandbox.
struct Supervisor<'a> {
    host: &'a Host,
    fenced_db: FencedDb,
    /// As it was placed. Only the parts that never change are read from here.
    sandbox: Sandbox,
    woken: watch::Receiver<()>,
    /// The job to kill, and whether that is for the deadline of a drain.
    cancelled: watch::Sender<(Option<JobId>, bool)>,
    lanes: Lanes,
    egress: Arc<Egress>,
    has_rules: AtomicBool,
    /// The certificate that an Environment trusts.
    authority: Option<String>,
    server: Server,
    output: LiveOutput,
}

enum Phase {
    /// Held, with no guest.
    Stopped,
    Running(Guest),
    Paused(Guest),
    Hibernated,
    /// No longer this worker's.
    Released,
    /// VolumeSnapshot held, with its volume on disk, for a later task or process to take up.
    Left,
}

/// Why a guest leaves its phase. It is saved, unless it is to resume.
enum Turn {
    Pause,
    Resume,
    Hibernate(Stop),
    Stop(Stop),
}

/// Returns once this worker no longer holds the sandbox under the epoch that it has now.
pub async fn serve(host: &Host, id: &SandboxId, woken: &watch::Receiver<()>) -> Result<()> {
    let sandbox = loop {
        match async { sandboxes::read(&mut *host.pool.acquire().await?, id).await }.await {
            Err(error) if wait_out(&error).await => {}
            result => break result?,
        }
    };
    let Some(sandbox) = sandbox.filter(|sandbox| sandbox.worker_id.as_ref() == Some(&host.id)) else {
        return Ok(());
    };
    let fenced_db =
        FencedDb { pool: host.pool.clone(), id: id.clone(), epoch: sandbox.epoch, home: host.home.clone() };
    let authority = Authority::of(&sandbox.account_id, &host.key)?;
    let certificate = (sandbox.spec.profile == Profile::Environment).then(|| authority.certificate());
    let (egress, refusals) = Egress::new(host.settings.outlet(), authority);
    let supervisor = Supervisor {
        host,
        egress,
        has_rules: false.into(),
        authority: certificate,
        server: Server::new(sandbox.server_host.is_some()),
        fenced_db,
        sandbox,
        woken: woken.clone(),
        cancelled: watch::Sender::default(),
        lanes: Lanes::default(),
        output: LiveOutput::default(),
    };
    let result = tokio::select! {
        // So that `watch` sees an idle guest before the same wake-up makes it busy.
        biased;
        error = supervisor.watch() => Err(error),
        Err(error) = supervisor.record_refusals(refusals) => Err(error),
        result = Box::pin(supervisor.hold()) => result,
    };
    match result {
        Ok(Phase::Left) => Ok(()),
        Err(error) if !is_fenced(&error) => Err(error),
        _ => {
            host.volumes.remove(id, supervisor.fenced_db.epoch);
            Ok(())
        }
    }
}

fn is_fenced(error: &anyhow::Error) -> bool {
    error.is::<Fenced>()
}

/// Whether an error ends the guest, and not just the job that met it.
fn is_fatal(error: &anyhow::Error) -> bool {
    is_fenced(error) || error.is::<GuestLost>() || error.is::<VolumeDamaged>()
}

/// Parts the errors that end the guest from those that a client is told of.
fn as_failure<T>(code: Code, result: Result<T>) -> Result<Result<T, Failure>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(error) if is_fatal(&error) => Err(error),
        Err(error) => Ok(Err(error.downcast().unwrap_or_else(|error| Failure::new(code, error)))),
    }
}

impl Supervisor<'_> {
    /// Passes on cancellations, immediate jobs and new rules, and ends with the epoch. None of these
    /// waits for the job in hand.
    async fn watch(&self) -> anyhow::Error {
        let mut woken = self.woken.clone();
        loop {
            woken.changed().await.ok();
            // Looking for the next job finds all of these as well.
            if self.lanes.are_idle() {
                continue;
            }
            match self.fenced_db.urgent().await {
                Ok((cancelled, overdue, any_immediate, rules_changed)) => {
                    self.cancelled.send_replace((cancelled, overdue));
                    if any_immediate {
                        self.lanes.immediate.notify_one();
                    }
                    if rules_changed
                        && let Err(error) =
                            fenced!(self.fenced_db, |db, sandbox| self.take_rules(db, sandbox).await?)
                    {
                        return error;
                    }
                }
                Err(error) if is_fenced(&error) => return error,
                // The registry's poll wakes this again.
                Err(_) => {}
            }
        }
    }

    async fn hold(&self) -> Result<Phase> {
        let mut phase = if self.sandbox.memory_image.is_some() { Phase::Hibernated } else { Phase::Stopped };
        let had_guest = !matches!(self.sandbox.state, State::Stopped | State::Failed);
        // After a change of driver, the volume must not be mounted here.
        let is_foreign = self.sandbox.spec.isolation != self.host.choice.isolation();
        if is_foreign && self.sandbox.memory_image.is_none() {
            fenced!(self.fenced_db, |db, sandbox| recovery::recover(
                db,
                sandbox,
                Reason::WorkerRestarted,
                Remains::Checkpoint
            )
            .await?)?;
            return Ok(Phase::Released);
        }
        if had_guest && self.sandbox.memory_image.is_none() && !self.host.shutdown.is_cancelled() {
            self.recover(Reason::WorkerRestarted).await?;
        }
        loop {
            phase = match phase {
                Phase::Stopped => self.start_if_needed().await?,
                Phase::Running(guest) => self.follow(self.run(&guest).await, guest).await?,
                Phase::Paused(guest) => self.follow(self.rest(&guest).await, guest).await?,
                Phase::Hibernated => self.sleep().await?,
                Phase::Released | Phase::Left => return Ok(phase),
            };
        }
    }

    async fn follow(&self, turn: Result<Turn>, guest: Guest) -> Result<Phase> {
        match turn {
            Ok(Turn::Pause) => Ok(Phase::Paused(guest)),
            Ok(Turn::Resume) => Ok(Phase::Running(guest)),
            Ok(Turn::Hibernate(stop)) => self.hibernate(guest, stop).await,
            Ok(Turn::Stop(stop)) => {
                guest.machine.shut_down().await;
                drop(guest);
                self.finish_stop(stop).await
            }
            Err(error) if is_fenced(&error) => Err(error),
            Err(error) => {
                let last_words = guest.machine.console().last_words().await;
                drop(guest);
                self.save_output_of_lost_guest().await?;
                if self.host.shutdown.is_cancelled() {
                    bail!("the sandbox was not saved: {error:#}");
                }
                tracing::warn!(last_words, "restarting the sandbox: {error:#}");
                let reason = match error.is::<VolumeDamaged>() {
                    true if self.host.volumes.spare_mib() == 0 => Reason::WorkerDiskFull,
                    true => Reason::VolumeDamaged,
                    false => Reason::GuestLost,
                };
                self.recover(reason).await.map(|()| Phase::Stopped)
            }
        }
    }

    /// Keeps the guest working until it is saved and ready to pause or end.
    async fn run(&self, guest: &Guest) -> Result<Turn> {
        let _doorstop = self.host.visits.doorstop(&self.sandbox.id);
        self.open_door(guest);
        tokio::select! {
            Err(error) = self.work_immediately(guest) => Err(error),
            turn = self.work(guest) => turn,
            Err(error) = self.save_regularly(guest) => Err(error),
            Err(error) = self.keep_log(guest) => Err(error),
            Err(error) = self.follow_lease(guest) => Err(error),
            error = guest.agent.closed() => Err(error),
        }
    }

    async fn follow_lease(&self, guest: &Guest) -> Result<std::convert::Infallible> {
        loop {
            self.host.lease.until_held_is(false).await;
            guest.set_suspended(true).await?;
            self.host.lease.until_held_is(true).await;
            fenced!(self.fenced_db, |_db, _sandbox| ())?;
            guest.set_suspended(false).await?;
            guest.agent.refresh().await?;
        }
    }

    fn has_volume(&self) -> bool {
        self.host.volumes.has(&self.fenced_db.id, self.fenced_db.epoch)
    }

    async fn recover(&self, reason: Reason) -> Result<()> {
        let usable = !matches!(reason, Reason::VolumeDamaged | Reason::WorkerDiskFull) && self.has_volume();
        let remains = if usable { Remains::Volume } else { Remains::Checkpoint };
        if !usable {
            self.host.volumes.remove(&self.fenced_db.id, self.fenced_db.epoch);
        }
        let command_output = self.output.command().take();
        fenced!(self.fenced_db, |db, sandbox| {
            if let Some(raw) = &command_output {
                self.interrupt_command(db, sandbox, raw, reason).await?;
            }
            recovery::recover(db, sandbox, reason, remains).await?
        })
    }
}
