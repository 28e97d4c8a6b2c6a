//! What happens while a sandbox has no guest: jobs that need none, and starting one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berm_core::checkpoints::{self, CheckpointKind, Label};
use berm_core::events::Reason;
use berm_core::failure::{Code, Failure};
use berm_core::jobs::{self, Ending, JobStatus, Work, order};
use berm_core::manifest::Stored;
use berm_core::recovery::{self, Remains};
use berm_core::sandboxes::{self, Sandbox, State};
use berm_core::{forks, placement};
use sqlx::PgConnection;
use tokio::time::{sleep, timeout};

use super::guest::Guest;
use super::{Tenancy, profile};
use crate::agent::Agent;
use crate::drivers::{Plan, Shape};

const ATTEMPTS: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// For fetching an image and a volume from the store.
const FETCH_LIMIT: Duration = Duration::from_secs(1800);

impl Tenancy<'_> {
    /// Returns `None` once the sandbox has been given up, because nothing needs a guest.
    pub(super) async fn start_if_needed(&self) -> Result<Option<Guest>> {
        loop {
            let kept_volume = self.has_volume();
            if self.host.shutdown.is_cancelled() {
                return self.hand_over().await.map(|()| None);
            }
            let next =
                fenced!(self.ledger, |db, sandbox| settle_until_a_guest_is_needed(db, sandbox).await?)?;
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

    async fn try_start(&self, sandbox: &Sandbox) -> Result<Guest> {
        let host = self.host;
        let fetching = async {
            let image = host.settings.cache.image(&host.store, &sandbox.spec.image_digest).await?;
            anyhow::Ok((image, host.volumes.provide(&host.store, sandbox).await?))
        };
        let (image, volume) = timeout(FETCH_LIMIT, fetching).await.context("the store was too slow")??;
        let shape = Shape { image, resources: sandbox.spec.resources };
        let plan = Plan { shape: &shape, volume: &volume.path, sandbox: &profile::prepare(sandbox) };
        let (machine, stream) = host.driver.launch(&plan).await?;

        let agent = Agent::new(stream, host.lease.clone());
        let preparing = async {
            agent.prepare(profile::prepare(sandbox)).await?;
            // The first request to a restored guest is slow, so the time in it is already stale.
            agent.set_clock().await
        };
        match timeout(host.settings.boot(), preparing).await.context("the guest did not answer").flatten() {
            Ok(()) => Ok(Guest::new(machine, agent, volume)),
            Err(error) => {
                host.driver.cool_down(&shape);
                bail!("{error:#} {}", machine.last_words().await)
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

/// Ends the jobs at the head of the queue that a stopped sandbox can answer. At one that it
/// cannot, the sandbox becomes `starting`; at the end of the queue it is released.
async fn settle_until_a_guest_is_needed(
    db: &mut PgConnection,
    locked: &Sandbox,
) -> Result<Option<(Sandbox, Reason)>> {
    loop {
        let sandbox = sandboxes::read(db, &locked.id).await?.context("the locked sandbox is gone")?;
        let queue = jobs::queue(db, &sandbox.id).await?;
        let Some(next) = order::current(&queue) else {
            return placement::release(db, &sandbox).await.map(|()| None);
        };
        // User code stays `queued` until there is a guest, so that it survives a failed worker.
        let job = match next.kind.runs_user_code() {
            true => None,
            false => jobs::begin(db, &sandbox, &next.id).await?,
        };
        match (
            job.as_ref().map(|job| (job, &job.work)),
            sandbox.manifest.clone().filter(|_| !sandbox.unsaved),
        ) {
            (Some((job, Work::Stop { .. })), _) if !sandbox.unsaved => {
                jobs::succeed_with_owner(db, &sandbox, job).await?
            }
            (Some((job, Work::Fork(fork))), _) if !fork.needs_checkpoint(&sandbox) => {
                forks::settle(db, &sandbox, job, fork).await?;
            }
            (Some((job, Work::Checkpoint { name })), Some(manifest)) => {
                let label = Label { name: name.clone(), ..Label::new(CheckpointKind::Manual) };
                let checkpoint =
                    checkpoints::record(db, &sandbox, &label, &Stored::existing(manifest), true).await?;
                jobs::end(db, job, Ending::success(&sandbox, 201, &checkpoint)?).await?;
            }
            _ => {
                let reason = if next.recovery { Reason::Recovery } else { Reason::Request };
                sandboxes::transition(db, &sandbox, State::Starting, reason, None).await?;
                return Ok(Some((sandbox, reason)));
            }
        }
    }
}
