//! Starting a guest for a stopped sandbox.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, JobStatus};
use berm_core::engine::placement;
use berm_core::engine::sandboxes::{self, Sandbox, State};
use berm_core::failure::{Code, Failure};
use berm_core::store::Object;
use berm_core::workflows::recovery::{self, Remains};
use berm_protocol::agent::Prepare;
use berm_protocol::files::Edit;
use chrono::Utc;
use sqlx::PgConnection;
use tokio::time::{sleep, timeout};

use super::guest::Guest;
use super::needs::{self, Need};
use super::{Phase, Supervisor};
use crate::agent::{Agent, GuestLost};
use crate::disk::VolumeDamaged;
use crate::drivers::{Plan, Shape};

pub const ATTEMPTS: u32 = 3;
pub const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// For fetching an image and a volume from the store.
const FETCH_LIMIT: Duration = Duration::from_secs(1800);

impl Supervisor<'_> {
    pub(super) async fn start_if_needed(&self) -> Result<Phase> {
        loop {
            let kept_volume = self.has_volume();
            if self.host.shutdown.is_cancelled() {
                return self.hand_over().await.map(|()| Phase::Released);
            }
            let (sandbox, need) = fenced!(self.fenced_db, |db, locked| {
                let (sandbox, mut need) = needs::next(db, locked).await?;
                // Work that no checkpoint has is saved by starting, even if no job asks for that.
                let is_due = sandbox.error.as_ref().is_none_or(|error| error.retry_at <= Utc::now());
                if matches!(need, Need::Nothing) && sandbox.unsaved && kept_volume && is_due {
                    need = Need::Guest(Reason::Recovery);
                }
                match need {
                    Need::Guest(reason) => {
                        sandboxes::transition(db, &sandbox, State::Starting, reason, None).await?
                    }
                    Need::Nothing if !(sandbox.unsaved && kept_volume) => {
                        placement::release(db, &sandbox).await?
                    }
                    _ => {}
                }
                (sandbox, need)
            })?;
            let reason = match need {
                Need::Guest(reason) => reason,
                Need::Stop(stop) | Need::Hibernation(stop) => return self.finish_stop(stop).await,
                Need::Nothing if sandbox.unsaved && kept_volume => return Ok(Phase::Left),
                Need::Nothing => return Ok(Phase::Released),
            };

            let began = Instant::now();
            match self.host.shutdown.run_until_cancelled(self.start(&sandbox)).await {
                Some(Ok(guest)) => {
                    fenced!(self.fenced_db, |db, sandbox| {
                        self.take_rules(db, sandbox).await?;
                        sandboxes::transition(db, sandbox, State::Running, reason, None).await?
                    })?;
                    metrics::histogram!("berm_start_seconds").record(began.elapsed());
                    return Ok(Phase::Running(guest));
                }
                Some(Err(error)) if kept_volume && error.is::<VolumeDamaged>() => {
                    tracing::warn!("the last checkpoint is used in place of the volume on disk: {error:#}");
                    self.recover(Reason::VolumeDamaged).await?;
                }
                Some(Err(error)) => self.fail_start(error).await?,
                None => {}
            }
        }
    }

    /// Leaves the jobs to another worker, unless this one's disk has work that no checkpoint has.
    async fn hand_over(&self) -> Result<()> {
        fenced!(self.fenced_db, |db, sandbox| {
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

    pub(super) async fn shape(&self) -> Result<Shape> {
        let (host, spec) = (self.host, &self.sandbox.spec);
        let image = fetch(host.settings.cache.image(&host.store, &spec.image_digest)).await?;
        Ok(Shape { image, resources: spec.resources })
    }

    pub(super) async fn try_start(&self, sandbox: &Sandbox) -> Result<Guest> {
        let (host, shape, is_checkpoint) = (self.host, self.shape().await?, !self.has_volume());
        let (spare, stand_in) = is_checkpoint.then(|| host.spares.take(&shape)).flatten().unzip();
        let volume = fetch(host.volumes.provide(&host.store, sandbox, stand_in)).await?;
        let is_spare = spare.is_some();
        let (machine, agent) = match spare {
            Some(spare) => spare,
            None => {
                let plan = Plan { shape: &shape, volume: &volume.path, sandbox: &self.prepare() };
                let (machine, stream) = host.driver.launch(&plan).await?;
                (machine, Agent::new(stream, host.lease.clone()))
            }
        };
        match timeout(host.settings.boot(), agent.prepare(Prepare { is_checkpoint, ..self.prepare() })).await
        {
            Ok(Ok(())) => {}
            // The agent works, so it is the volume that does not.
            Ok(Err(error)) if !error.is::<GuestLost>() => return Err(error.context(VolumeDamaged)),
            _ => {
                if !is_spare {
                    host.driver.cool_down(&shape);
                }
                bail!("the guest ended or did not answer ({})", machine.console().last_words().await)
            }
        }
        if let (None, Some(digest)) = (&sandbox.manifest, &sandbox.spec.template_digest) {
            let template = host.store.read(&Object::template(digest), 0).await?;
            agent.edit(Edit::Seed, Some(template)).await.context("apply the template")?;
        }
        Ok(Guest::new(machine, agent, volume, &self.egress))
    }

    async fn fail_start(&self, error: anyhow::Error) -> Result<()> {
        let failure = start_failure(error);
        fenced!(self.fenced_db, |db, sandbox| {
            sandboxes::transition(db, sandbox, State::Failed, Reason::StartFailed, Some(&failure)).await?;
            fail_waiting_jobs(db, sandbox, &failure).await?
        })
    }
}

pub async fn fetch<T>(from_store: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(FETCH_LIMIT, from_store).await.context("the store was too slow")?
}

pub fn start_failure(error: anyhow::Error) -> Failure {
    tracing::warn!("the sandbox did not start: {error:#}");
    metrics::counter!("berm_start_failures_total").increment(1);
    Failure::new(Code::StartFailed, format!("The sandbox did not start: {error:#}"))
}

/// They would only fail in turn, each after its own tries.
pub async fn fail_waiting_jobs(db: &mut PgConnection, sandbox: &Sandbox, failure: &Failure) -> Result<()> {
    for job in jobs::open(db, &sandbox.id).await? {
        jobs::abandon(db, &job, JobStatus::Failed, failure).await?;
    }
    Ok(())
}
