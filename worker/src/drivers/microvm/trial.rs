//! A driver's self-test, called the trial. A small guest goes through everything that a sandbox needs of its
//! VMM: boot, mount, pause, snapshot and restore. Some hosts open `/dev/kvm` and yet cannot run a stock
//! kernel, and some VMMs boot a guest that they cannot pause or save.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use berm_core::engine::sandboxes::Profile;
use berm_protocol::agent::SHELLS;
use berm_protocol::files::{Conditions, Edit};
use berm_types::sandboxes::Resources;
use tempfile::NamedTempFile;

use super::{Memory, MicroVms, clean_up_leftovers};
use crate::agent::{Agent, content_from, profile};
use crate::disk;
use crate::disk::MemoryFiles;
use crate::disk::cache::Cache;
use crate::drivers::{GuestSpec, Machine};
use crate::lease::Lease;
use crate::sys::{files, short_hash};

const RESOURCES: Resources = Resources { cpus: 1, memory_mib: 128, disk_mib: 64 };
/// The name and the content of the file that the guest writes.
const MARKER: &str = "written-in-the-trial";
/// The extensions of the files that remember an outcome.
const PASSED: &str = "passed";
const NO_BOOT: &str = "no-boot";

/// Attached to an error as context, to say which step failed.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Step {
    #[error("the step `boot` failed")]
    Boot,
    #[error("the step `mount` failed")]
    Mount,
    #[error("the step `pause` failed")]
    Pause,
    #[error("the step `snapshot` failed")]
    Snapshot,
    #[error("the step `restore` failed")]
    Restore,
}

/// Forgets the cached passes, so that each driver runs its trial again.
pub fn forget_passed_trials(cache: &Cache) -> Result<()> {
    for outcome in fs::read_dir(cache.folder("trials")?)?.flatten().map(|entry| entry.path()) {
        if outcome.extension().is_some_and(|extension| extension == PASSED) {
            fs::remove_file(outcome).ok();
        }
    }
    Ok(())
}

impl MicroVms {
    /// Runs the trial, and fails if this VMM cannot run sandboxes. A VMM that can run them but not save them
    /// is returned with snapshots turned off.
    ///
    /// Two outcomes are cached until the host restarts: a pass, and a KVM that does not boot, which may take
    /// long to detect. A failed boot is tried again if the boot timeout has been raised.
    pub(super) async fn run_trial(self) -> Result<Self> {
        let uses_kvm = self.hypervisor.uses_kvm();
        if uses_kvm {
            File::options().read(true).write(true).open("/dev/kvm").context("/dev/kvm cannot be opened")?;
        }
        let passed = self.outcome_file(PASSED)?;
        let no_boot = self.outcome_file(NO_BOOT)?;
        let _lock = files::lock(&self.vmms_folder).await?;
        if passed.exists() {
            return Ok(self);
        }
        let limit = self.boot_timeout.as_secs();
        let no_kvm = |cause: &str| {
            anyhow!("KVM did not boot a trial guest: {cause} (for another try, delete {})", no_boot.display())
        };
        let earlier = fs::read_to_string(&no_boot).unwrap_or_default();
        if let Some((earlier_limit, cause)) = earlier.split_once(' ')
            && earlier_limit.parse().is_ok_and(|earlier_limit: u64| limit <= earlier_limit)
        {
            return Err(no_kvm(cause));
        }

        clean_up_leftovers(&self.vmms_folder)?;
        let trial = Trial::prepare(&self).await.context("prepare a trial guest")?;
        let Err(error) = trial.with_snapshots().await else {
            fs::write(passed, "")?;
            return Ok(self);
        };
        match error.downcast_ref() {
            Some(Step::Snapshot | Step::Restore) => {
                trial.without_snapshots().await?;
                Ok(Self { snapshots: None, snapshot_fault: Some(format!("{error:#}")), ..self })
            }
            Some(Step::Boot) if uses_kvm => {
                fs::write(&no_boot, format!("{limit} {error:#}"))?;
                Err(no_kvm(&format!("{error:#}")))
            }
            _ => Err(error),
        }
    }

    fn outcome_file(&self, extension: &str) -> Result<PathBuf> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let Self { hypervisor, platform, kernel, .. } = self;
        let program = hypervisor.program().display();
        let name =
            short_hash(format!("{program} {} {platform} {} {boot}", hypervisor.version(), kernel.version));
        Ok(self.vmms_folder.with_file_name(name).with_extension(extension))
    }
}

struct Trial {
    microvms: MicroVms,
    guest_spec: GuestSpec,
    /// Holds the image, the volumes and the snapshots. If this process is killed, the next trial removes the
    /// folder.
    folder: PathBuf,
}

impl Trial {
    async fn prepare(microvms: &MicroVms) -> Result<Self> {
        let folder = microvms.vmms_folder.with_file_name("files");
        fs::remove_dir_all(&folder).ok();
        fs::create_dir(&folder)?;
        let guest_spec = GuestSpec { image: folder.join("image"), resources: RESOURCES };
        fs::copy(empty_image()?, &guest_spec.image)?;
        // A working KVM boots in a second, and a broken one may hang.
        let boot_timeout =
            if microvms.hypervisor.uses_kvm() { microvms.boot_timeout / 6 } else { microvms.boot_timeout };
        Ok(Self { microvms: MicroVms { boot_timeout, ..microvms.clone() }, guest_spec, folder })
    }

    /// Starts a guest from a boot snapshot, hibernates it, and wakes it.
    async fn with_snapshots(&self) -> Result<()> {
        let boot_snapshot = self.new_folder("boot")?;
        let saved_memory = self.new_folder("memory")?;
        self.microvms.take_boot_snapshot(&self.guest_spec, &boot_snapshot).await?;

        let volume = self.new_volume().await?;
        let boot_snapshot = MemoryFiles::open_in(&boot_snapshot)?;
        let (machine, agent) =
            self.start(volume.path(), Memory::BootSnapshot(&boot_snapshot)).await.context(Step::Restore)?;
        mount_and_pause(&*machine, &agent).await?;
        self.microvms.save(&*machine, &agent, &self.guest_spec, &saved_memory).await?;
        machine.shut_down().await;
        drop((machine, agent));

        let saved_memory = MemoryFiles::open_in(&saved_memory)?;
        let (_machine, agent) =
            self.start(volume.path(), Memory::OfSandbox(&saved_memory)).await.context(Step::Restore)?;
        require_marker_file(&agent).await.context(Step::Restore)
    }

    async fn without_snapshots(&self) -> Result<()> {
        let volume = self.new_volume().await?;
        let (machine, agent) = self.start(volume.path(), Memory::Blank).await.context(Step::Boot)?;
        mount_and_pause(&*machine, &agent).await
    }

    async fn start(&self, volume: &Path, memory: Memory<'_>) -> Result<(Box<dyn Machine>, Agent)> {
        let (machine, stream) = self.microvms.run(&self.guest_spec, volume, memory).await?;
        Ok((machine, Agent::new(stream, Lease::default())))
    }

    fn new_folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder.join(name);
        fs::create_dir(&folder)?;
        Ok(folder)
    }

    async fn new_volume(&self) -> Result<NamedTempFile> {
        let volume = NamedTempFile::new_in(&self.folder)?;
        disk::format(&volume, disk::device_bytes(RESOURCES.disk_mib)).await?;
        Ok(volume)
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.folder).ok();
    }
}

/// The trial runs no command, so its shell is an empty file.
fn empty_image() -> Result<NamedTempFile> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    archive.append_data(&mut header, SHELLS[0].trim_start_matches('/'), std::io::empty())?;
    Ok(berm_images::import(&*archive.into_inner()?, berm_images::Limit { image_limit_mib: 1 })?.file)
}

async fn mount_and_pause(machine: &dyn Machine, agent: &Agent) -> Result<()> {
    let mounting = async {
        agent.prepare(profile::prepare(Profile::Environment, RESOURCES, "trial")).await?;
        let write = Edit::Write {
            path: MARKER.into(),
            conditions: Conditions::default(),
            sha256: String::new(),
            is_retry: false,
        };
        agent.edit(write, Some(content_from(MARKER))).await?;
        agent.flush(None).await?;
        agent.while_frozen(async { Ok(()) }).await
    };
    machine.console().explain(mounting.await).await.context(Step::Mount)?;
    let pausing = async {
        machine.set_suspended(true).await?;
        machine.set_suspended(false).await?;
        require_marker_file(agent).await
    };
    pausing.await.context(Step::Pause)
}

async fn require_marker_file(agent: &Agent) -> Result<()> {
    agent.refresh().await?;
    ensure!(
        agent.read_file(MARKER).await?.as_deref() == Some(MARKER.as_bytes()),
        "the guest has lost its file"
    );
    Ok(())
}
