//! Starts guests: from a sandbox's volume, or from the stored memory of a hibernated sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berm_core::engine::sandboxes::{Sandbox, StoredMemory};
use berm_protocol::agent::Prepare;
use berm_protocol::files::Edit;
use berm_storage::Object;
use berm_storage::manifest::AccountStore;
use tempfile::NamedTempFile;
use tokio::time::{sleep, timeout};

use crate::agent::{Agent, GuestLost, profile};
use crate::disk::{MemoryFiles, Volume, VolumeDamaged};
use crate::drivers::spares::Spare;
use crate::drivers::{GuestSpec, LaunchConfig, Machine, greet};
use crate::egress::Egress;
use crate::guest::Guest;
use crate::host::Host;

const ATTEMPTS: u32 = 3;
const FIRST_RETRY_AFTER: Duration = Duration::from_millis(250);
const FIRST_RELOAD_AFTER: Duration = Duration::from_secs(1);
/// The time limit for fetching an image or a volume from the store.
const FETCH_LIMIT: Duration = Duration::from_secs(1800);

/// What the guests of one sandbox are started with.
pub struct Launcher<'a> {
    pub host: &'a Host,
    pub egress: Arc<Egress>,
    /// The certificate of the egress authority, which only Environments trust.
    pub certificate: Option<String>,
}

/// A sandbox's image and volume, on this worker's disk.
pub struct Disks {
    guest_spec: GuestSpec,
    volume: Volume,
}

/// A guest that was loaded from stored memory. None of its vCPUs has run yet.
pub struct Loaded {
    machine: Box<dyn Machine>,
    volume: Volume,
}

impl Launcher<'_> {
    /// Tries a few times, because a start can fail for a transient reason.
    pub async fn start(&self, sandbox: &Sandbox) -> Result<Guest> {
        let began = Instant::now();
        let mut attempt = 1;
        loop {
            match self.start_once(sandbox).await {
                Err(error) if attempt < ATTEMPTS && began.elapsed() < self.host.settings.boot() => {
                    tracing::info!(attempt, "the start is tried again: {error:#}");
                    sleep(FIRST_RETRY_AFTER * attempt * attempt).await;
                    attempt += 1;
                }
                result => return result,
            }
        }
    }

    /// Uses the volume that an earlier guest of this epoch left on disk, or else the last checkpoint.
    pub async fn start_once(&self, sandbox: &Sandbox) -> Result<Guest> {
        let host = self.host;
        let guest_spec = self.guest_spec(sandbox).await?;
        let is_checkpoint = !host.volumes.has(&sandbox.id, sandbox.epoch);
        let spare = if is_checkpoint { host.spares.take(&guest_spec, sandbox.spec.profile) } else { None };
        let is_spare = spare.is_some();

        let (machine, agent, volume) = match spare {
            Some(Spare { machine, agent, volume: target, .. }) => {
                (machine, agent, self.volume(sandbox, Some(target)).await?)
            }
            None => {
                let volume = self.volume(sandbox, None).await?;
                let config = LaunchConfig {
                    guest_spec: &guest_spec,
                    volume: &volume.path,
                    sandbox: &self.prepare(sandbox),
                };
                let (machine, stream) = host.driver.launch(&config).await?;
                (machine, Agent::new(stream, host.lease.clone()), volume)
            }
        };

        let prepare = Prepare { is_checkpoint, ..self.prepare(sandbox) };
        match timeout(host.settings.boot(), agent.prepare(prepare)).await {
            Ok(Ok(())) => {}
            // The agent answers, so the fault is in the volume.
            Ok(Err(error)) if !error.is::<GuestLost>() => return Err(error.context(VolumeDamaged)),
            _ => {
                if !is_spare {
                    host.driver.discard_warm_up(&guest_spec);
                }
                bail!("the guest ended or did not answer ({})", machine.console().failure_summary().await)
            }
        }
        if let (None, Some(digest)) = (&sandbox.checkpoint_id, &sandbox.spec.template_digest) {
            let template = host.store.read(&Object::template(digest), 0).await?;
            agent.edit(Edit::Seed, Some(template)).await.context("apply the template")?;
        }
        Ok(Guest::new(machine, agent, volume, &self.egress))
    }

    /// Fetches the image and the last checkpoint of a hibernated sandbox.
    pub async fn fetch_disks(&self, sandbox: &Sandbox) -> Result<Disks> {
        // The memory fits only the checkpoint, block for block.
        self.host.volumes.remove(&sandbox.id, sandbox.epoch);
        Ok(Disks { guest_spec: self.guest_spec(sandbox).await?, volume: self.volume(sandbox, None).await? })
    }

    pub async fn fetch_memory(&self, sandbox: &Sandbox, memory: &StoredMemory) -> Result<MemoryFiles> {
        let account_store = AccountStore { store: &self.host.store, account: &sandbox.account_id };
        within_fetch_limit(self.host.volumes.fetch_memory(account_store, memory)).await
    }

    /// A load that fails has run no vCPU, and its VMM is killed and waited for. So the memory is still
    /// good for another try, and there is never a second guest.
    pub async fn load(&self, sandbox: &Sandbox, disks: Disks, memory: &MemoryFiles) -> Result<Loaded> {
        let Disks { guest_spec, volume } = disks;
        let config =
            LaunchConfig { guest_spec: &guest_spec, volume: &volume.path, sandbox: &self.prepare(sandbox) };
        let mut attempt = 1;
        let machine = loop {
            match self.host.driver.load(&config, memory).await {
                Err(error) if attempt < ATTEMPTS => {
                    tracing::info!("the memory is loaded again: {error:#}");
                    sleep(FIRST_RELOAD_AFTER * attempt * attempt).await;
                    attempt += 1;
                }
                loaded => break loaded?,
            }
        };
        Ok(Loaded { machine, volume })
    }

    /// Lets the guest run, with its processes still frozen. Its memory must not be used again.
    pub async fn run_loaded(&self, Loaded { machine, volume }: Loaded) -> Result<Guest> {
        let agent = self.reach_agent(&*machine).await?;
        Ok(Guest::new(machine, agent, volume, &self.egress).with_frozen_processes())
    }

    /// Lets a guest run again whose memory could not be saved.
    pub async fn reconnect(&self, guest: Guest) -> Result<Guest> {
        if guest.agent.is_connected() {
            guest.set_suspended(false).await?;
            return Ok(guest);
        }
        let agent = self.reach_agent(&*guest.machine).await?;
        Ok(guest.with_agent(agent, &self.egress))
    }

    /// Resumes a suspended guest whose agent has detached.
    async fn reach_agent(&self, machine: &dyn Machine) -> Result<Agent> {
        let lease = &self.host.lease;
        machine.set_suspended(false).await?;
        let greeted = lease.timeout(self.host.settings.boot(), greet(machine)).await;
        Ok(Agent::new(greeted.context("the guest did not answer")??, lease.clone()))
    }

    async fn guest_spec(&self, sandbox: &Sandbox) -> Result<GuestSpec> {
        let image = self.host.settings.cache.image(&self.host.store, &sandbox.spec.image_digest);
        Ok(GuestSpec { image: within_fetch_limit(image).await?, resources: sandbox.spec.resources })
    }

    /// `target` is the file that a spare guest already has open as its volume.
    async fn volume(&self, sandbox: &Sandbox, target: Option<NamedTempFile>) -> Result<Volume> {
        within_fetch_limit(self.host.volumes.provide(&self.host.store, sandbox, target)).await
    }

    fn prepare(&self, sandbox: &Sandbox) -> Prepare {
        let of_profile = profile::prepare(sandbox.spec.profile, sandbox.spec.resources, &sandbox.owner_id);
        let workdir = sandbox.spec.workspace.clone().unwrap_or(of_profile.workdir.clone());
        Prepare { ca_certificate: self.certificate.clone(), workdir, ..of_profile }
    }
}

async fn within_fetch_limit<T>(fetching: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(FETCH_LIMIT, fetching).await.context("the store was too slow")?
}
