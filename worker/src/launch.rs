//! Starts guests: from a sandbox's volume, or from the memory image of a hibernated sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use berm_core::engine::sandboxes::Sandbox;
use berm_protocol::agent::Prepare;
use berm_protocol::files::Edit;
use berm_storage::Object;
use berm_types::sandboxes::Resources;
use tempfile::NamedTempFile;
use tokio::time::{sleep, timeout};

use crate::agent::{Agent, GuestLost, profile};
use crate::disk::{MemoryImage, Volume, VolumeDamaged};
use crate::drivers::spares::Spare;
use crate::drivers::{GuestSpec, LaunchConfig, Machine, greet, memory_image_timeout};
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

/// A guest that was loaded from a memory image. None of its vCPUs has run yet.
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
        let spare = if is_checkpoint { host.spares.take(&guest_spec) } else { None };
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

    pub async fn fetch_disks(&self, sandbox: &Sandbox) -> Result<Disks> {
        Ok(Disks { guest_spec: self.guest_spec(sandbox).await?, volume: self.volume(sandbox, None).await? })
    }

    /// A load that fails has run no vCPU, and its VMM is killed and waited for. So the image is still
    /// good for another try, and there is never a second guest.
    pub async fn load(&self, sandbox: &Sandbox, disks: Disks, image: &MemoryImage) -> Result<Loaded> {
        let Disks { guest_spec, volume } = disks;
        let config =
            LaunchConfig { guest_spec: &guest_spec, volume: &volume.path, sandbox: &self.prepare(sandbox) };
        let mut attempt = 1;
        let machine = loop {
            match self.host.driver.load(&config, &image.folder).await {
                Err(error) if attempt < ATTEMPTS => {
                    tracing::info!("the memory image is loaded again: {error:#}");
                    sleep(FIRST_RELOAD_AFTER * attempt * attempt).await;
                    attempt += 1;
                }
                loaded => break loaded?,
            }
        };
        Ok(Loaded { machine, volume })
    }

    /// Lets the guest run, with its processes still frozen. Its memory image must not be used again.
    pub async fn run_loaded(&self, loaded: Loaded) -> Result<Guest> {
        let lease = &self.host.lease;
        loaded.machine.set_suspended(false).await?;
        let greeted = lease.timeout(self.host.settings.boot(), greet(&*loaded.machine)).await;
        let agent = Agent::new(greeted.context("the guest did not answer")??, lease.clone());
        Ok(Guest::new(loaded.machine, agent, loaded.volume, &self.egress).with_frozen_processes())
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

/// Writes a paused guest's memory to `image`. The guest has ended when this returns, even after an error.
pub async fn save_memory_and_end(
    host: &Host,
    guest: Guest,
    resources: Resources,
    image: &MemoryImage,
) -> Result<()> {
    let mut reservation = None;
    let saving = async {
        reservation = Some(host.volumes.reserve_for_memory_image(resources).await?);
        guest.set_suspended(false).await?;
        guest.agent.detach().await?;
        guest.set_suspended(true).await?;
        image.begin()?;
        guest.machine.save_memory(&image.folder).await?;
        guest.machine.shut_down().await;
        Ok(())
    };
    let saved = timeout(memory_image_timeout(host.settings.boot(), resources), saving).await;
    drop(guest);
    drop(reservation);
    saved.context("it took too long")?
}

async fn within_fetch_limit<T>(fetching: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(FETCH_LIMIT, fetching).await.context("the store was too slow")?
}
