//! What the MicroVM drivers share: warm starts, and loading saved memory.

mod boot_snapshots;
mod cloud_hypervisor;
mod confinement;
mod limits;
mod private_pages;
mod qemu;
mod trial;
mod vmm;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use berm_protocol::agent::GREETING;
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
pub(super) use self::vmm::clean_up_leftovers;
use super::{Driver, GuestSpec, LaunchConfig, Machine, greet, memory_timeout};
use crate::agent::Agent;
use crate::disk::cache::Kernel;
use crate::disk::{MemoryFiles, device_bytes};
use crate::lease::Lease;
use crate::settings::Settings;
use crate::sys::short_hash;

/// Raise this with any change to the virtual hardware. It invalidates older boot snapshots and stored memory.
const REVISION: u32 = 5;
/// With `init_on_free`, memory that the guest has freed holds no secret, and is not stored.
const KERNEL_CMDLINE: &str = "console=ttyS0 quiet panic=-1 reboot=t no_timer_check init_on_free=1";
/// A boot gets one second more for each this many MiB, because the kernel then zeroes all of its memory.
const ZEROED_MIB_PER_SECOND: u64 = 200;
/// The most bytes that the saved state of a guest's devices may take.
const DEVICES_LIMIT: u64 = 16 << 20;

/// A machine's configuration. The files are given as paths inside the VMM, which are the same for every VMM.
struct Hardware {
    resources: Resources,
    memory_timeout: Duration,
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
    BootSnapshot(&'a MemoryFiles),
    /// What a sandbox's guest had when it hibernated.
    OfSandbox(&'a MemoryFiles),
}

impl<'a> Memory<'a> {
    /// The guest shares this RAM with other guests, copy-on-write.
    fn files(self) -> Option<&'a MemoryFiles> {
        match self {
            Self::Blank => None,
            Self::BootSnapshot(files) | Self::OfSandbox(files) => Some(files),
        }
    }
}

#[async_trait]
trait Hypervisor: Send + Sync {
    fn program(&self) -> &Path;

    /// The program's name and version.
    fn version(&self) -> &str;

    /// The part of the version that must be the same for saved memory to load.
    fn snapshot_version(&self) -> String {
        self.version().into()
    }

    fn uses_kvm(&self) -> bool {
        true
    }

    /// Starts a VMM. A booted guest is left running, and a restored guest is left suspended.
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
    /// What saved memory depends on. That memory has its own kernel and agent, so they are no part of this.
    platform: String,
    /// Where each VMM gets a folder of its own.
    vmms_folder: PathBuf,
    boot_timeout: Duration,
    /// `None` if every start is a cold boot.
    snapshots: Option<BootSnapshots>,
    /// Why the trial could not save or restore a guest's memory. Guests then boot, and never hibernate.
    snapshot_fault: Option<String>,
}

impl MicroVms {
    pub async fn cloud_hypervisor(settings: &Settings) -> Result<Self> {
        let untried = Self::new(CloudHypervisor::find(settings).await?, settings).await?;
        untried.run_trial().await.map_err(|error| match error.downcast_ref::<Step>() {
            None | Some(Step::Boot) => error.context(NoKvm),
            Some(_) => error.context("cloud-hypervisor cannot be used"),
        })
    }

    /// Also returns the reason if QEMU cannot use KVM and emulates instead.
    pub async fn qemu(settings: &Settings) -> Result<(Self, Option<anyhow::Error>)> {
        let qemu = Qemu::find().await?;
        match Self::new(qemu.clone(), settings).await?.run_trial().await {
            Ok(on_kvm) => Ok((on_kvm, None)),
            Err(no_kvm) => {
                let emulated = Self::new(qemu.emulated(), settings).await?.run_trial().await;
                Ok((emulated.context(NoEmulation)?, Some(no_kvm)))
            }
        }
    }

    async fn new(hypervisor: impl Hypervisor + 'static, settings: &Settings) -> Result<Self> {
        check_landlock()?;
        let kernel = settings.cache.kernel(false).await?;
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let cpu = cpus.lines().find(|line| line.starts_with("model name")).unwrap_or_default();
        let hardware = short_hash(format!("{REVISION} {} {cpu}", hypervisor.uses_kvm()));
        let protocol = GREETING.trim_ascii().escape_ascii();
        let platform = format!("{}, protocol {protocol}, hardware {hardware}", hypervisor.snapshot_version());
        let snapshots = match settings.warm_start {
            true => Some(BootSnapshots::new(&settings.cache, &format!("{platform} {}", kernel.version))?),
            false => None,
        };
        Ok(Self {
            snapshots,
            hypervisor: Arc::new(hypervisor),
            kernel,
            platform,
            vmms_folder: settings.cache.folder("trials")?.join("vmms"),
            boot_timeout: settings.boot(),
            snapshot_fault: None,
        })
    }

    pub fn version(&self) -> &str {
        self.hypervisor.version()
    }

    pub fn snapshot_fault(&self) -> Option<&str> {
        self.snapshot_fault.as_deref()
    }

    pub(super) fn with_vmms_folder(&self, vmms_folder: PathBuf) -> Self {
        Self { vmms_folder, ..self.clone() }
    }

    async fn start(
        &self,
        guest_spec: &GuestSpec,
        volume: &Path,
        memory: Memory<'_>,
    ) -> Result<Box<dyn Machine>> {
        let resources = guest_spec.resources;
        let mut launcher = Launcher::new(self.hypervisor.program(), &self.vmms_folder, resources)?;
        let hardware = Hardware {
            resources,
            memory_timeout: memory_timeout(self.boot_timeout, resources),
            kernel: launcher.share_read_only(&self.kernel.vmlinux)?,
            initramfs: launcher.share_read_only(&self.kernel.initramfs)?,
            image: launcher.share_read_only(&guest_spec.image)?,
            volume: launcher.share_writable(volume)?,
        };
        let limit = match memory {
            Memory::OfSandbox(_) => hardware.memory_timeout,
            _ => self.boot_timeout,
        };
        let started = timeout(limit, self.hypervisor.start(launcher, &hardware, memory)).await;
        started.ok().with_context(|| format!("the VMM did not start within {} s", limit.as_secs()))?
    }

    /// Starts a VMM, lets its guest run, and waits for the agent's greeting.
    async fn run(
        &self,
        guest_spec: &GuestSpec,
        volume: &Path,
        memory: Memory<'_>,
    ) -> Result<(Box<dyn Machine>, UnixStream)> {
        let machine = self.start(guest_spec, volume, memory).await?;
        machine.set_suspended(false).await?;
        let zeroed_mib = if let Memory::Blank = memory { guest_spec.resources.memory_mib } else { 0 };
        let limit =
            self.boot_timeout + Duration::from_secs(u64::try_from(zeroed_mib)? / ZEROED_MIB_PER_SECOND);
        let timeout_message = || format!("the guest did not boot within {} s", limit.as_secs());
        let greeted = tokio::select! {
            greeted = timeout(limit, greet(&*machine)) => {
                greeted.ok().with_context(timeout_message).flatten()
            }
            // QEMU does not exit after this.
            Some(_) = machine.console().wait_for_any(&["KVM internal error"]) => {
                Err(anyhow!("the guest died of an internal error in KVM"))
            }
        };
        let stream = machine.console().explain(greeted).await?;
        Ok((machine, stream))
    }

    /// Boots a guest, and saves it in an empty folder. An error has the [`Step`] that failed.
    async fn take_boot_snapshot(&self, guest_spec: &GuestSpec, folder: &Path) -> Result<()> {
        let placeholder_volume = tempfile::NamedTempFile::new_in(folder)?;
        placeholder_volume.as_file().set_len(device_bytes(guest_spec.resources.disk_mib))?;
        let booted = self.run(guest_spec, placeholder_volume.path(), Memory::Blank).await;
        let (machine, stream) = booted.context(Step::Boot)?;
        self.save(&*machine, &Agent::new(stream, Lease::default()), guest_spec, folder).await
    }

    /// Saves the guest's memory in `folder`, and leaves the guest suspended. An error has the [`Step`] that
    /// failed.
    async fn save(
        &self,
        machine: &dyn Machine,
        agent: &Agent,
        guest_spec: &GuestSpec,
        folder: &Path,
    ) -> Result<()> {
        agent.detach().await.context(Step::Pause)?;
        machine.set_suspended(true).await.context(Step::Pause)?;
        let target = MemoryFiles::create_in(folder)?;
        let limit = memory_timeout(self.boot_timeout, guest_spec.resources);
        let saved = timeout(limit, machine.save_memory(&target)).await;
        saved.context("it took too long").flatten().map(drop).context(Step::Snapshot)
    }

    async fn boot_snapshot(&self, snapshots: &BootSnapshots, guest_spec: &GuestSpec) -> Result<PathBuf> {
        snapshots.provide(guest_spec, async |folder| self.take_boot_snapshot(guest_spec, folder).await).await
    }

    async fn start_warm(
        &self,
        snapshots: &BootSnapshots,
        config: &LaunchConfig<'_>,
    ) -> Result<(Box<dyn Machine>, UnixStream)> {
        let folder = self.boot_snapshot(snapshots, config.guest_spec).await?;
        let restoring = async {
            let snapshot = MemoryFiles::open_in(&folder)?;
            self.run(config.guest_spec, config.volume, Memory::BootSnapshot(&snapshot)).await
        };
        let restored = restoring.await;
        if restored.is_err() {
            snapshots.discard(config.guest_spec);
        }
        restored.context(Step::Restore)
    }
}

#[async_trait]
impl Driver for MicroVms {
    async fn launch(&self, config: &LaunchConfig<'_>) -> Result<(Box<dyn Machine>, UnixStream)> {
        if let Some(snapshots) = &self.snapshots {
            match self.start_warm(snapshots, config).await {
                Err(error) if error.downcast_ref() != Some(&Step::Boot) => {
                    tracing::warn!("a guest boots, because its warm start failed: {error:#}");
                }
                started => return started,
            }
        }
        self.run(config.guest_spec, config.volume, Memory::Blank).await
    }

    async fn warm_up(&self, guest_spec: &GuestSpec) -> Result<()> {
        if let Some(snapshots) = &self.snapshots {
            self.boot_snapshot(snapshots, guest_spec).await?;
        }
        Ok(())
    }

    fn discard_warm_up(&self, guest_spec: &GuestSpec) {
        if let Some(snapshots) = &self.snapshots {
            snapshots.discard(guest_spec);
        }
    }

    fn platform(&self) -> Option<&str> {
        self.snapshot_fault.is_none().then_some(&self.platform)
    }

    async fn load(&self, config: &LaunchConfig<'_>, memory: &MemoryFiles) -> Result<Box<dyn Machine>> {
        self.start(config.guest_spec, config.volume, Memory::OfSandbox(memory)).await
    }
}
