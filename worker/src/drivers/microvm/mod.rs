//! What the MicroVM drivers share: warm starts and memory images.

mod boot_snapshots;
mod cloud_hypervisor;
mod confinement;
mod limits;
mod qemu;
mod trial;
mod vmm;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use berm_types::sandboxes::Resources;
use tokio::net::UnixStream;
use tokio::time::timeout;

use self::boot_snapshots::BootSnapshots;
use self::cloud_hypervisor::CloudHypervisor;
pub use self::confinement::check_landlock;
pub use self::limits::check_cgroups;
use self::qemu::Qemu;
use self::trial::Step;
pub use self::trial::forget_passed_trials;
use self::vmm::Launcher;
pub(super) use self::vmm::sweep;
use super::{Driver, Machine, Plan, Shape, greet, memory_limit};
use crate::agent::Agent;
use crate::disk::cache::Kernel;
use crate::disk::device_bytes;
use crate::lease::Lease;
use crate::settings::Settings;
use crate::sys::short_hash;

/// Raised with any change to the virtual hardware, which makes older snapshots and images unfit.
const REVISION: u32 = 3;
const KERNEL_LINE: &str = "console=ttyS0 quiet panic=-1 reboot=t no_timer_check";

/// A machine's parts. The files are paths as the VMM sees them, which are the same for all VMMs.
struct Hardware {
    resources: Resources,
    memory_limit: Duration,
    kernel: String,
    initramfs: String,
    image: String,
    volume: String,
}

/// What a machine's memory starts as.
#[derive(Clone, Copy)]
enum Memory<'a> {
    /// Empty, for a boot.
    Blank,
    /// Empty, for a boot that is to be saved in this folder.
    ForBootSnapshot(&'a Path),
    /// Shared with other guests, copy-on-write.
    BootSnapshot(&'a Path),
    Image(&'a Path),
}

#[async_trait]
trait Hypervisor: Send + Sync {
    fn program(&self) -> &Path;

    /// The program's name and version.
    fn version(&self) -> &str;

    fn uses_kvm(&self) -> bool {
        true
    }

    /// Starts a VMM. A guest that boots is running, and one that was loaded is suspended.
    async fn start(
        &self,
        launcher: Launcher,
        hardware: &Hardware,
        memory: Memory<'_>,
    ) -> Result<Box<dyn Machine>>;
}

/// Marks the error of a cloud-hypervisor that is installed, but has no KVM that runs a guest.
#[derive(Debug, thiserror::Error)]
#[error("cloud-hypervisor cannot be used")]
pub struct NoKvm;

/// Marks the error of a QEMU that is installed, but broken.
#[derive(Debug, thiserror::Error)]
#[error("QEMU did not run an emulated trial guest")]
pub struct NoEmulation;

#[derive(Clone)]
pub struct MicroVms {
    hypervisor: Arc<dyn Hypervisor>,
    kernel: Kernel,
    platform: String,
    /// Where each VMM gets a folder of its own.
    rooms: PathBuf,
    boot_limit: Duration,
    /// `None` if every guest boots.
    snapshots: Option<BootSnapshots>,
    /// Why the trial could not save or restore a guest's memory. Guests then boot, and never hibernate.
    snapshot_fault: Option<String>,
}

impl MicroVms {
    pub async fn cloud_hypervisor(settings: &Settings) -> Result<Self> {
        let untried = Self::new(CloudHypervisor::find(settings).await?, settings).await?;
        untried.after_trial().await.map_err(|error| match error.downcast_ref::<Step>() {
            None | Some(Step::Boot) => error.context(NoKvm),
            Some(_) => error.context("cloud-hypervisor cannot be used"),
        })
    }

    /// Also returns why KVM is not used, if it is not.
    pub async fn qemu(settings: &Settings) -> Result<(Self, Option<anyhow::Error>)> {
        let qemu = Qemu::find().await?;
        match Self::new(qemu.clone(), settings).await?.after_trial().await {
            Ok(on_kvm) => Ok((on_kvm, None)),
            Err(no_kvm) => {
                let emulated = Self::new(qemu.emulated(), settings).await?.after_trial().await;
                Ok((emulated.context(NoEmulation)?, Some(no_kvm)))
            }
        }
    }

    async fn new(hypervisor: impl Hypervisor + 'static, settings: &Settings) -> Result<Self> {
        check_landlock()?;
        let kernel = settings.cache.kernel(false).await?;
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let cpu = cpus.lines().find(|line| line.starts_with("model name")).unwrap_or_default();
        let rest = short_hash(format!("{REVISION} {} {} {cpu}", hypervisor.uses_kvm(), kernel.version));
        let platform = format!("{} ({rest})", hypervisor.version());
        Ok(Self {
            snapshots: settings
                .warm_start
                .then(|| BootSnapshots::new(&settings.cache, &platform))
                .transpose()?,
            hypervisor: Arc::new(hypervisor),
            kernel,
            platform,
            rooms: settings.cache.folder("trials")?.join("vmms"),
            boot_limit: settings.boot(),
            snapshot_fault: None,
        })
    }

    pub fn version(&self) -> &str {
        self.hypervisor.version()
    }

    pub fn snapshot_fault(&self) -> Option<&str> {
        self.snapshot_fault.as_deref()
    }

    pub(super) fn with_rooms(&self, rooms: PathBuf) -> Self {
        Self { rooms, ..self.clone() }
    }

    async fn start(&self, shape: &Shape, volume: &Path, memory: Memory<'_>) -> Result<Box<dyn Machine>> {
        let resources = shape.resources;
        let mut launcher = Launcher::new(self.hypervisor.program(), &self.rooms, resources)?;
        let hardware = Hardware {
            resources,
            memory_limit: memory_limit(self.boot_limit, resources),
            kernel: launcher.share(&self.kernel.vmlinux)?,
            initramfs: launcher.share(&self.kernel.initramfs)?,
            image: launcher.share(&shape.image)?,
            volume: launcher.lend(volume)?,
        };
        let limit = match memory {
            Memory::Image(_) => hardware.memory_limit,
            _ => self.boot_limit,
        };
        let started = timeout(limit, self.hypervisor.start(launcher, &hardware, memory)).await;
        started.ok().with_context(|| format!("the VMM did not start within {} s", limit.as_secs()))?
    }

    async fn run(
        &self,
        shape: &Shape,
        volume: &Path,
        memory: Memory<'_>,
    ) -> Result<(Box<dyn Machine>, UnixStream)> {
        let machine = self.start(shape, volume, memory).await?;
        machine.set_suspended(false).await?;
        let late = || format!("the guest did not boot within {} s", self.boot_limit.as_secs());
        let greeted = tokio::select! {
            greeted = timeout(self.boot_limit, greet(&*machine)) => greeted.ok().with_context(late).flatten(),
            // QEMU does not exit after this.
            Some(_) = machine.console().shows(&["KVM internal error"]) => Err(anyhow!("the guest died of an internal error in KVM")),
        };
        let stream = machine.console().explain(greeted).await?;
        Ok((machine, stream))
    }

    /// Boots a guest, and saves it in an empty folder. An error has the [`Step`] that failed.
    async fn take_boot_snapshot(&self, shape: &Shape, folder: &Path) -> Result<()> {
        let no_volume = tempfile::NamedTempFile::new_in(folder)?;
        no_volume.as_file().set_len(device_bytes(shape.resources.disk_mib))?;
        let booted = self.run(shape, no_volume.path(), Memory::ForBootSnapshot(folder)).await;
        let (machine, stream) = booted.context(Step::Boot)?;
        self.save(&*machine, &Agent::new(stream, Lease::default()), shape, folder).await
    }

    /// Leaves the guest suspended. An error has the [`Step`] that failed.
    async fn save(&self, machine: &dyn Machine, agent: &Agent, shape: &Shape, folder: &Path) -> Result<()> {
        agent.detach().await.context(Step::Pause)?;
        machine.set_suspended(true).await.context(Step::Pause)?;
        let saved =
            timeout(memory_limit(self.boot_limit, shape.resources), machine.save_memory(folder)).await;
        saved.context("it took too long").flatten().context(Step::Snapshot)
    }

    async fn snapshot(&self, snapshots: &BootSnapshots, shape: &Shape) -> Result<PathBuf> {
        snapshots.provide(shape, async |folder| self.take_boot_snapshot(shape, folder).await).await
    }

    async fn start_warm(
        &self,
        snapshots: &BootSnapshots,
        plan: &Plan<'_>,
    ) -> Result<(Box<dyn Machine>, UnixStream)> {
        let snapshot = self.snapshot(snapshots, plan.shape).await?;
        let restored = self.run(plan.shape, plan.volume, Memory::BootSnapshot(&snapshot)).await;
        restored.inspect_err(|_| snapshots.discard(plan.shape)).context(Step::Restore)
    }
}

#[async_trait]
impl Driver for MicroVms {
    async fn launch(&self, plan: &Plan<'_>) -> Result<(Box<dyn Machine>, UnixStream)> {
        if let Some(snapshots) = &self.snapshots {
            match self.start_warm(snapshots, plan).await {
                Err(error) if error.downcast_ref() != Some(&Step::Boot) => {
                    tracing::warn!("a guest boots, because its warm start failed: {error:#}");
                }
                started => return started,
            }
        }
        self.run(plan.shape, plan.volume, Memory::Blank).await
    }

    async fn warm_up(&self, shape: &Shape) -> Result<()> {
        if let Some(snapshots) = &self.snapshots {
            self.snapshot(snapshots, shape).await?;
        }
        Ok(())
    }

    fn cool_down(&self, shape: &Shape) {
        self.snapshots.iter().for_each(|snapshots| snapshots.discard(shape));
    }

    fn platform(&self) -> Option<&str> {
        self.snapshot_fault.is_none().then_some(&self.platform)
    }

    async fn load(&self, plan: &Plan<'_>, memory: &Path) -> Result<Box<dyn Machine>> {
        self.start(plan.shape, plan.volume, Memory::Image(memory)).await
    }
}
