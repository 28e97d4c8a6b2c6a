//! Starting a guest for a stopped sandbox.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berm_core::events::Reason;
use berm_core::failure::{Code, Failure};
use berm_core::jobs::{self, JobStatus};
use berm_core::placement;
use berm_core::recovery::{self, Remains};
use berm_core::sandboxes::{self, Sandbox, State};
use tokio::time::{sleep, timeout};

use super::guest::Guest;
use super::needs::{self, Need};
use super::{Tenancy, profile};
use crate::agent::Agent;
use crate::drivers::{Plan, Shape};
use crate::volumes::Volume;

pub const ATTEMPTS: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// For fetching an image and a volume from the store.
const FETCH_LIMIT: Duration = Duration::from_secs(1800);

/// What a guest is made of, on this worker's disk.
pub struct Parts {
    pub shape: Shape,
    pub volume: Volume,
}

impl Tenancy<'_> {
    /// Returns `None` once the sandbox has been given up, because nothing needs a guest.
    pub(super) async fn start_if_needed(&self) -> Result<Option<Guest>> {
        loop {
            let kept_volume = self.has_volume();
            if self.host.shutdown.is_cancelled() {
                return self.hand_over().await.map(|()| None);
            }
            let next = fenced!(self.ledger, |db, locked| match needs::next(db, locked).await? {
                (sandbox, Need::Guest(reason)) => {
                    sandboxes::transition(db, &sandbox, State::Starting, reason, None).await?;
                    Some((sandbox, reason))
                }
                (sandbox, _) => placement::release(db, &sandbox).await.map(|()| None)?,
            })?;
            let Some((sandbox, reason)) = next else { return Ok(None) };

            let began = Instant::now();
            match self.host.shutdown.run_until_cancelled(self.start(&sandbox)).await {
                Some(Ok(guest)) => {
                    fenced!(self.ledger, |db, sandbox| {
                        sandboxes::transition(db, sandbox, State::Running, reason, None).await?
                    })?;
                    metrics::histogram!("berm_start_seconds").record(began.elapsed());
                    return Ok(Some(guest));
                }
                Some(Err(error)) if kept_volume => {
                    tracing::warn!(
                        "the volume on disk does not start, so the last checkpoint is used: {error:#}"
                    );
                    self.recover(Reason::VolumeDamaged).await?;
                }
                Some(Err(error)) => return self.fail_start(error).await.map(|()| None),
                None => {}
            }
        }
    }

    /// Leaves the jobs to another worker, unless this one's disk has work that no checkpoint has.
    async fn hand_over(&self) -> Result<()> {
        fenced!(self.ledger, |db, sandbox| {
            if sandbox.unsaved && self.has_volume() {
                bail!("the sandbox was not saved, because it is not running");
            }
            recovery::recover(db, sandbox, Reason::Shutdown, Remains::Checkpoint).await?
        })
    }

    async fn start(&self, sandbox: &Sandbox) -> Result<Guest> {
        let (began, mut attempt) = (Instant::now(), 1);
        loop {
            match self.try_start(sandbox).await {
                Err(error) if attempt < ATTEMPTS && began.elapsed() < self.host.settings.boot() => {
                    tracing::info!(attempt, "the start is tried again: {error:#}");
                    sleep(FIRST_BACKOFF * attempt * attempt).await;
                    attempt += 1;
                }
                result => return result,
            }
        }
    }

    pub(super) async fn fetch(&self, sandbox: &Sandbox) -> Result<Parts> {
        let host = self.host;
        let fetching = async {
            let image = host.settings.cache.image(&host.store, &sandbox.spec.image_digest).await?;
            let shape = Shape { image, resources: sandbox.spec.resources };
            Ok(Parts { shape, volume: host.volumes.provide(&host.store, sandbox).await? })
        };
        timeout(FETCH_LIMIT, fetching).await.context("the store was too slow")?
    }

    async fn try_start(&self, sandbox: &Sandbox) -> Result<Guest> {
        let (host, Parts { shape, volume }) = (self.host, self.fetch(sandbox).await?);
        let plan = Plan { shape: &shape, volume: &volume.path, sandbox: &profile::prepare(sandbox) };
        let (machine, stream) = host.driver.launch(&plan).await?;

        let agent = Agent::new(stream, host.lease.clone());
        let preparing = agent.prepare(profile::prepare(sandbox));
        match timeout(host.settings.boot(), preparing).await.context("the guest did not answer").flatten() {
            Ok(()) => Ok(Guest::new(machine, agent, volume)),
            Err(error) => {
                host.driver.cool_down(&shape);
                bail!("{error:#} {}", machine.console().last_words().await)
            }
        }
    }

    /// The jobs that wait would only fail in turn, each after its own tries.
    async fn fail_start(&self, error: anyhow::Error) -> Result<()> {
        tracing::warn!("the sandbox did not start: {error:#}");
        metrics::counter!("berm_start_failures_total").increment(1);
        let failure = Failure::new(Code::StartFailed, format!("The sandbox did not start: {error:#}").trim());
        fenced!(self.ledger, |db, sandbox| {
            sandboxes::transition(db, sandbox, State::Failed, Reason::StartFailed, Some(&failure)).await?;
            for job in jobs::open(db, &sandbox.id).await? {
                jobs::abandon(db, &job, JobStatus::Failed, &failure).await?;
            }
            placement::release(db, sandbox).await?
        })
    }
}
