//! The `qemu` driver: a MicroVM on KVM, or emulated.

mod arguments;
mod qmp;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use berm_guest::protocol::TRIAL_PASSED;
use serde_json::json;
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::time::timeout;

use self::arguments::{Memory, REVISION};
use self::qmp::Qmp;
use super::boot_snapshots::BootSnapshots;
use super::vmm::Vmm;
use super::{Driver, Machine, Plan, Shape, await_greeting, socket_pair};
use crate::cache::{Kernel, short_hash};
use crate::settings::Settings;
use crate::sys::{files, programs};
use crate::volumes::device_bytes;

#[derive(Clone)]
pub struct Qemu {
    program: PathBuf,
    kernel: Kernel,
    kvm: bool,
    boot_limit: Duration,
    /// `None` if every guest boots.
    snapshots: Option<BootSnapshots>,
}

struct Guest {
    vmm: Vmm,
    qmp: Qmp,
}

impl Qemu {
    /// Also returns why KVM is not used, if it is not.
    pub async fn probe(settings: &Settings) -> Result<(Self, Option<String>)> {
        let program = programs::find("qemu-system-x86_64", "qemu-system-x86")?;
        let version = programs::output(Command::new(&program).arg("--version")).await?;
        let kernel = settings.cache.kernel().await?;
        let mut qemu = Self { program, kernel, kvm: true, boot_limit: settings.boot(), snapshots: None };

        let platform = format!("{version} {REVISION} {:?}", qemu.kernel);
        let no_kvm = match File::options().read(true).write(true).open("/dev/kvm") {
            Ok(_) => qemu.remembered_trial(settings, &platform).await?,
            Err(error) => Some(format!("/dev/kvm cannot be opened: {error}")),
        };
        qemu.kvm = no_kvm.is_none();
        if settings.warm_start {
            qemu.snapshots = Some(BootSnapshots::new(&settings.cache, &format!("{platform} {}", qemu.kvm))?);
        }
        Ok((qemu, no_kvm))
    }

    /// Some hosts open `/dev/kvm` and yet cannot run a stock kernel. The answer holds until the
    /// host restarts.
    async fn remembered_trial(&self, settings: &Settings, platform: &str) -> Result<Option<String>> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let answer = settings.cache.folder("trials")?.join(short_hash(format!("{platform} {boot}")));
        let _lock = files::lock(&answer).await?;
        if !answer.exists() {
            fs::write(
                &answer,
                self.trial().await.err().map(|error| format!("{error:#}")).unwrap_or_default(),
            )?;
        }
        Ok(Some(fs::read_to_string(answer)?).filter(|cause| !cause.is_empty()))
    }

    async fn trial(&self) -> Result<()> {
        let vmm = self.bare(1, 128, Memory::Anonymous, "--trial")?.spawn()?;
        let limit = self.boot_limit / 6;
        match timeout(limit, vmm.console.shows(&[TRIAL_PASSED, "KVM internal error"])).await {
            Ok(Some(TRIAL_PASSED)) => Ok(()),
            Ok(Some(_)) => bail!("a trial guest died of an internal error in KVM"),
            Ok(None) => bail!("KVM did not boot a trial guest ({})", vmm.console.last_words().await),
            Err(_) => bail!("KVM did not boot a trial guest within {} s", limit.as_secs()),
        }
    }

    async fn spawn(&self, shape: &Shape, volume: &Path, memory: Memory<'_>) -> Result<(Guest, UnixStream)> {
        let restoring = matches!(memory, Memory::CopyOnWrite(_));
        let mut launcher = self.bare(shape.resources.cpus, shape.resources.memory_mib, memory, "")?;
        let ((agent, agent_end), (qmp, qmp_end)) = (socket_pair()?, socket_pair()?);
        let (agent_end, qmp_end) = (launcher.pass(agent_end), launcher.pass(qmp_end));
        Self::attach(&mut launcher, shape, volume, agent_end, qmp_end)?;
        if restoring {
            launcher.command.args(["-incoming", "defer", "-S"]);
        }
        let vmm = launcher.spawn()?;
        let qmp = vmm.console.explain(Qmp::connect(qmp).await).await?;
        Ok((Guest { vmm, qmp }, agent))
    }

    /// Gives a step the time of a boot, and explains its failure.
    async fn step(&self, guest: &Guest, step: impl Future<Output = Result<()>>) -> Result<()> {
        let late = || format!("the guest did not boot within {} s", self.boot_limit.as_secs());
        guest.vmm.console.explain(timeout(self.boot_limit, step).await.with_context(late).flatten()).await
    }

    async fn boot(&self, plan: &Plan<'_>) -> Result<(Guest, UnixStream)> {
        let (guest, mut agent) = self.spawn(plan.shape, plan.volume, Memory::Anonymous).await?;
        self.step(&guest, await_greeting(&mut agent)).await?;
        Ok((guest, agent))
    }

    async fn snapshot(&self, snapshots: &BootSnapshots, shape: &Shape) -> Result<PathBuf> {
        let take = async |folder: &Path| {
            let (memory, no_volume) = (folder.join("memory"), tempfile::NamedTempFile::new_in(folder)?);
            File::create(&memory)?.set_len((shape.resources.memory_mib as u64) << 20)?;
            no_volume.as_file().set_len(device_bytes(shape.resources.disk_mib))?;
            let state = File::create(folder.join("state"))?;
            let (guest, mut agent) = self.spawn(shape, no_volume.path(), Memory::Shared(&memory)).await?;
            self.step(&guest, await_greeting(&mut agent)).await?;
            guest.set_suspended(true).await?;
            self.step(&guest, guest.qmp.migrate("migrate", state)).await
        };
        snapshots.provide(shape, take).await
    }

    async fn restore(&self, snapshot: &Path, plan: &Plan<'_>) -> Result<(Guest, UnixStream)> {
        let (memory, state) = (snapshot.join("memory"), File::open(snapshot.join("state"))?);
        let (guest, agent) = self.spawn(plan.shape, plan.volume, Memory::CopyOnWrite(&memory)).await?;
        self.step(&guest, guest.qmp.migrate("migrate-incoming", state)).await?;
        guest.set_suspended(false).await?;
        Ok((guest, agent))
    }
}

#[async_trait]
impl Driver for Qemu {
    async fn launch(&self, plan: &Plan<'_>) -> Result<(Box<dyn Machine>, UnixStream)> {
        let (guest, agent) = match &self.snapshots {
            Some(snapshots) => {
                let snapshot = self.snapshot(snapshots, plan.shape).await?;
                self.restore(&snapshot, plan).await.inspect_err(|_| snapshots.discard(plan.shape))?
            }
            None => self.boot(plan).await?,
        };
        Ok((Box::new(guest), agent))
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
}

#[async_trait]
impl Machine for Guest {
    async fn set_suspended(&self, suspended: bool) -> Result<()> {
        self.qmp.call(if suspended { "stop" } else { "cont" }, json!({})).await.map(drop)
    }

    async fn last_words(&self) -> String {
        self.vmm.console.last_words().await
    }
}
