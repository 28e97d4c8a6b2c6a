//! The state machine of one sandbox on this worker, from its placement until its epoch ends.
//!
//! ```text
//!          start or wake          pause
//! Stopped ──────────────> Running <─────> Paused
//!  ^  ^                     │     resume    │
//!  │  └─── guest is lost ───┘               │
//!  └──── hibernate for a checkpoint ────────┘
//! ```
//!
//! A stop leads from any of these phases to `Released`, and so does any other hibernation. Each phase has a file,
//! as do the longer steps between them. What a job does inside a running guest is in [`crate::jobs`].

mod hibernating;
mod lanes;
mod needs;
mod network;
mod paused;
mod recovery;
mod running;
mod starting;
mod stopped;
mod stopping;
mod waking;

use anyhow::Result;
use berm_core::engine::jobs::Job;
use berm_core::engine::sandboxes::{self, Profile, Sandbox};
use berm_types::events::Reason;
use berm_types::id::SandboxId;
use tokio::sync::watch;

use self::lanes::Lanes;
use self::network::Network;
use crate::egress::{CertificateAuthority, Egress};
use crate::errors::is_fenced;
use crate::fenced_db::{FencedDb, wait_if_transient};
use crate::guest::Guest;
use crate::host::Host;
use crate::jobs::{JobContext, JobState};
use crate::launch::Launcher;
use crate::rpc::GuestHandle;

struct Supervisor<'a> {
    host: &'a Host,
    db: FencedDb,
    /// The row as it was when this worker took the sandbox.
    sandbox: Sandbox,
    /// Signals whenever the sandbox's rows may have changed.
    wakeups: watch::Receiver<()>,
    launcher: Launcher<'a>,
    network: Network<'a>,
    lanes: Lanes,
    job_state: JobState,
}

enum Phase {
    /// The worker holds the sandbox, and has no guest for it. The sandbox may be hibernated.
    Stopped,
    Running(Guest),
    /// The guest is halted in memory, and equals its last checkpoint.
    Paused(Guest),
    /// Final: the sandbox is no longer this worker's.
    Released,
    /// Final: the worker still holds the sandbox, and keeps its volume for a later supervisor.
    LeftOnDisk,
}

/// How a guest leaves `Running` or `Paused`. For all but `Resume`, it is already saved.
enum Transition {
    Pause,
    Resume,
    Hibernate(Stop),
    Stop(Stop),
}

/// Why a saved guest ends, and the job that asked for that.
struct Stop {
    job: Option<Job>,
    reason: Reason,
}

/// Returns once this worker no longer holds the sandbox under the epoch that it has now.
pub async fn supervise(host: &Host, id: &SandboxId, wakeups: &watch::Receiver<()>) -> Result<()> {
    let Some(sandbox) = read_if_held(host, id).await? else { return Ok(()) };
    let db = FencedDb {
        pool: host.pool.clone(),
        sandbox_id: id.clone(),
        epoch: sandbox.epoch,
        home: host.home.clone(),
    };
    let authority = CertificateAuthority::of(&sandbox.account_id, &host.key)?;
    let certificate = (sandbox.spec.profile == Profile::Environment).then(|| authority.certificate());
    let (egress, refusals) = Egress::new(host.settings.egress.address_guard(), authority);
    let supervisor = Supervisor {
        host,
        db,
        wakeups: wakeups.clone(),
        network: Network::new(egress.clone(), &host.key),
        launcher: Launcher { host, egress, certificate },
        lanes: Lanes::default(),
        job_state: JobState::new(&sandbox),
        sandbox,
    };

    let result = tokio::select! {
        // The watcher is polled first, so that it sees an idle guest before the same wake-up makes the guest
        // busy.
        biased;
        error = supervisor.watch_for_urgent_requests() => Err(error),
        Err(error) = network::record_refusals(&supervisor.db, refusals) => Err(error),
        result = Box::pin(supervisor.run_phases()) => result,
    };
    match result {
        Ok(Phase::LeftOnDisk) => Ok(()),
        Err(error) if !is_fenced(&error) => Err(error),
        _ => {
            supervisor.remove_volume();
            Ok(())
        }
    }
}

async fn read_if_held(host: &Host, id: &SandboxId) -> Result<Option<Sandbox>> {
    loop {
        let reading = async {
            let sandbox = sandboxes::read(&mut *host.pool.acquire().await?, id).await?;
            // Loading the key now lets the sandbox's data be stored while Postgres is away.
            host.store.key(sandbox.as_ref().map(|sandbox| &sandbox.account_id)).await?;
            anyhow::Ok(sandbox)
        };
        match reading.await {
            Err(error) if wait_if_transient(&error).await => {}
            result => return Ok(result?.filter(|sandbox| sandbox.worker_id.as_ref() == Some(&host.id))),
        }
    }
}

impl Supervisor<'_> {
    async fn run_phases(&self) -> Result<Phase> {
        let mut phase = recovery::first_phase(self).await?;
        loop {
            phase = match phase {
                Phase::Stopped => stopped::start_if_needed(self).await?,
                Phase::Running(guest) => self.next_phase(running::run(self, &guest).await, guest).await?,
                Phase::Paused(guest) => self.next_phase(paused::wait(self, &guest).await, guest).await?,
                Phase::Released | Phase::LeftOnDisk => return Ok(phase),
            };
        }
    }

    async fn next_phase(&self, transition: Result<Transition>, guest: Guest) -> Result<Phase> {
        match transition {
            Ok(Transition::Pause) => Ok(Phase::Paused(guest)),
            Ok(Transition::Resume) => Ok(Phase::Running(guest)),
            Ok(Transition::Hibernate(stop)) => hibernating::hibernate(self, guest, stop).await,
            Ok(Transition::Stop(stop)) => {
                guest.machine.shut_down().await;
                drop(guest);
                stopping::finish(self, stop).await
            }
            Err(error) if is_fenced(&error) => Err(error),
            Err(error) => recovery::after_lost_guest(self, guest, error).await,
        }
    }

    /// Passes on cancellations, immediate jobs and new network rules, none of which may wait for the running
    /// job. Returns when the epoch has ended.
    async fn watch_for_urgent_requests(&self) -> anyhow::Error {
        let mut wakeups = self.wakeups.clone();
        loop {
            wakeups.changed().await.ok();
            // An idle job loop is woken too, and finds all of these by itself.
            if self.lanes.are_idle() {
                continue;
            }
            let requests = match self.db.urgent_requests().await {
                Ok(requests) => requests,
                Err(error) if is_fenced(&error) => return error,
                // The registry's poll brings another wake-up.
                Err(_) => continue,
            };
            self.job_state.kill_switch.update(&requests);
            if requests.has_immediate_job {
                self.lanes.immediate.notify_one();
            }
            if requests.rules_changed
                && let Err(error) =
                    fenced!(self.db, |db, sandbox| self.network.load_rules(db, sandbox).await?)
            {
                return error;
            }
        }
    }

    fn job_context<'a>(&'a self, guest: &'a Guest) -> JobContext<'a> {
        JobContext {
            host: self.host,
            db: &self.db,
            sandbox: &self.sandbox,
            guest,
            state: &self.job_state,
            launcher: &self.launcher,
        }
    }

    /// Lets the API's calls reach the guest.
    fn register_guest(&self, guest: &Guest) {
        let new_handle = || GuestHandle::new(guest, self.db.clone(), &self.sandbox.owner_id);
        self.host.rpc.register_guest(&self.sandbox.id, new_handle);
    }

    fn has_volume(&self) -> bool {
        self.host.volumes.has(&self.sandbox.id, self.sandbox.epoch)
    }

    fn remove_volume(&self) {
        self.host.volumes.remove(&self.sandbox.id, self.sandbox.epoch);
    }
}
