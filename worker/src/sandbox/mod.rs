//! The life of one sandbox on this worker, from its placement until its epoch ends.

#[macro_use]
mod ledger;

mod exec;
mod git;
mod guest;
mod jobs;
mod profile;
mod saving;
mod start;
mod stop;

use anyhow::{Result, bail};
use berm_core::events::Reason;
use berm_core::id::{JobId, SandboxId};
use berm_core::recovery::{self, Remains};
use berm_core::sandboxes::{self, Sandbox, State};
use tokio::sync::watch;

use self::guest::Guest;
use self::ledger::{Fenced, Ledger, wait_out};
use self::saving::VolumeDamaged;
use self::stop::Stop;
use crate::agent::GuestLost;
use crate::host::Host;

/// One placement of a sandbox.
struct Tenancy<'a> {
    host: &'a Host,
    ledger: Ledger,
    /// As it was placed. Only the parts that never change are read from here.
    sandbox: Sandbox,
    woken: watch::Receiver<()>,
    cancelled: watch::Sender<Option<JobId>>,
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
    let ledger = Ledger { pool: host.pool.clone(), id: id.clone(), epoch: sandbox.epoch };
    let tenancy =
        Tenancy { host, ledger, sandbox, woken: woken.clone(), cancelled: watch::Sender::new(None) };
    let result = tokio::select! {
        result = Box::pin(tenancy.hold()) => result,
        error = tenancy.watch() => Err(error),
    };
    match result {
        Err(error) if !error.is::<Fenced>() => Err(error),
        _ => {
            host.volumes.remove(id, tenancy.ledger.epoch);
            Ok(())
        }
    }
}

/// Whether an error ends the guest, and not just the job that met it.
fn is_fatal(error: &anyhow::Error) -> bool {
    error.is::<Fenced>() || error.is::<GuestLost>() || error.is::<VolumeDamaged>()
}

impl Tenancy<'_> {
    /// Passes on cancellations, and ends with the epoch. Neither waits for the job in hand.
    async fn watch(&self) -> anyhow::Error {
        let mut woken = self.woken.clone();
        loop {
            woken.changed().await.ok();
            match self.ledger.cancelled_job().await {
                Ok(job) => drop(self.cancelled.send_replace(job)),
                Err(error) if error.is::<Fenced>() => return error,
                // The roster's poll wakes this again.
                Err(_) => {}
            }
        }
    }

    async fn hold(&self) -> Result<()> {
        if matches!(self.sandbox.state, State::Starting | State::Running | State::Stopping)
            && !self.host.shutdown.is_cancelled()
        {
            self.recover(Reason::WorkerRestarted).await?;
        }
        while let Some(guest) = self.start_if_needed().await? {
            let outcome = self.run(&guest).await;
            let last_words = match &outcome {
                Err(error) if error.is::<GuestLost>() => guest.machine.last_words().await,
                _ => String::new(),
            };
            drop(guest);
            match outcome {
                Ok(stop) => return self.finish_stop(stop).await,
                Err(error) if error.is::<Fenced>() => return Err(error),
                Err(error) if self.host.shutdown.is_cancelled() => {
                    bail!("the sandbox was not saved: {error:#}")
                }
                Err(error) => {
                    tracing::warn!(last_words, "restarting the sandbox: {error:#}");
                    let damaged = error.is::<VolumeDamaged>();
                    self.recover(if damaged { Reason::VolumeDamaged } else { Reason::GuestLost }).await?;
                }
            }
        }
        Ok(())
    }

    /// Keeps the guest working until it is saved and ready to end.
    async fn run(&self, guest: &Guest) -> Result<Stop> {
        tokio::select! {
            stop = self.work(guest) => stop,
            Err(error) = self.save_regularly(guest) => Err(error),
            Err(error) = self.follow_lease(guest) => Err(error),
            error = guest.agent.closed() => Err(error),
        }
    }

    async fn follow_lease(&self, guest: &Guest) -> Result<std::convert::Infallible> {
        loop {
            self.host.lease.until_held_is(false).await;
            guest.machine.set_suspended(true).await?;
            self.host.lease.until_held_is(true).await;
            fenced!(self.ledger, |_db, _sandbox| ())?;
            guest.machine.set_suspended(false).await?;
            guest.agent.set_clock().await?;
        }
    }

    fn has_volume(&self) -> bool {
        self.host.volumes.has(&self.ledger.id, self.ledger.epoch)
    }

    async fn recover(&self, reason: Reason) -> Result<()> {
        let usable = reason != Reason::VolumeDamaged && self.has_volume();
        let remains = if usable { Remains::Volume } else { Remains::Checkpoint };
        fenced!(self.ledger, |db, sandbox| recovery::recover(db, sandbox, reason, remains).await?)
    }
}
