//! `berm doctor`: what this host offers, and the cure for each fault.

use std::fs::{self, File};
use std::io::{Write, stdout};

use anyhow::{Context, Result, anyhow, ensure};
use berm_worker::DriverName;
use berm_worker::drivers::{self, Choice, MicroVms};
use berm_worker::sys::{mounts, programs};
use clap::Args;

use crate::installation::Installation;
use crate::postgres;

const PACKAGES: &str =
    "install what is missing: `ops/up` does in a checkout, and `install` in a release archive";
const SNAPSHOT_CURE: &str = "give the cache folder free space, or install another release of this VMM";
const UNCHECKED: &str = "it cannot be checked without its database";

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    installation: Installation,
    #[command(flatten)]
    worker: berm_worker::Settings,
    #[command(flatten)]
    postgres: postgres::Programs,
}

#[derive(Default)]
struct Report {
    faults: usize,
}

impl Report {
    /// What is not `needed` with these settings gives a warning, and all else a fault.
    fn line(&mut self, topic: &str, needed: bool, found: Result<String>, cure: &str) -> Result<()> {
        self.faults += usize::from(needed && found.is_err());
        let verdict = if needed { "fault" } else { "warn" };
        Ok(match found {
            Ok(found) => writeln!(stdout(), "ok     {topic:17}{found}"),
            Err(error) => writeln!(stdout(), "{verdict:7}{topic:17}{error:#}\n{:24}Cure: {cure}.", ""),
        }?)
    }
}

pub async fn run(options: Options) -> Result<()> {
    let mut report = Report::default();
    check_drivers(&mut report, &options.worker).await?;
    let cure = "put the data folder on XFS or btrfs, or run as root with xfsprogs installed";
    report.line("cloning", false, berm_worker::check_cloning(&options.installation.data_dir).await, cure)?;
    check_state(&mut report, &options).await?;
    ensure!(report.faults == 0, "berm cannot work here until each fault is cured");
    Ok(())
}

async fn check_drivers(report: &mut Report, settings: &berm_worker::Settings) -> Result<()> {
    let (driver, works) = (settings.driver, |found: &str| found.to_owned());
    let microvms = driver != DriverName::Container;
    let kvm = File::options().read(true).write(true).open("/dev/kvm").context("/dev/kvm cannot be opened");
    let cure =
        "turn on virtualization for this machine and load its KVM module; without root, join the group kvm";
    let kvm_cure = if kvm.is_ok() {
        "use a host whose KVM runs a stock kernel: bare metal, or one with nested virtualization"
    } else {
        cure
    };
    report.line("KVM", driver == DriverName::CloudHypervisor, kvm.map(|_| works("/dev/kvm opens")), cure)?;
    let cure = "boot a kernel that has it on, as those of Debian 12 and Ubuntu 22.04 do";
    report.line("Landlock", microvms, drivers::check_landlock().map(|()| works("confines VMMs")), cure)?;

    drivers::forget_passed_trials(&settings.cache).ok();
    check_cloud_hypervisor(report, settings, kvm_cure).await?;
    check_qemu(report, settings, kvm_cure).await?;
    let found = drivers::check_containers().map(|()| works("runc and cgroup2 are there"));
    report.line("containers", !microvms, found, "run as root, with runc installed and cgroup2 mounted")?;
    let found =
        drivers::check_cgroups().context("VMMs are limited only by a resource limit and a set of CPUs");
    let cure = "run as root, with the memory and cpu controllers under a writable /sys/fs/cgroup";
    report.line("cgroups", false, found.map(|()| works("limit each VMM's memory and CPU")), cure)?;

    let found = programs::find("mkfs.ext4", "e2fsprogs").and(Choice::make(settings).await);
    report.line(
        "driver",
        true,
        found.map(|choice| format!("{}: {}", choice.name, choice.why)),
        "see the lines above",
    )
}

/// Fails with the step if the trial guest could not be saved or restored.
fn trial_outcome(found: &MicroVms) -> Result<String> {
    match found.snapshot_fault() {
        None => Ok(format!("{} boots, mounts, pauses, snapshots and restores a guest", found.version())),
        Some(fault) => Err(anyhow!("with {} every start is a cold boot, because {fault}", found.version())),
    }
}

async fn check_cloud_hypervisor(
    report: &mut Report,
    settings: &berm_worker::Settings,
    kvm_cure: &str,
) -> Result<()> {
    let install = "put an official release, v52 or later, on PATH or in BERM_CLOUD_HYPERVISOR (see docs/operators/drivers.md)";
    match MicroVms::cloud_hypervisor(settings).await {
        Ok(found) => report.line("cloud-hypervisor", false, trial_outcome(&found), SNAPSHOT_CURE),
        Err(error) => {
            let cure = if error.is::<drivers::NoKvm>() { kvm_cure } else { install };
            report.line("cloud-hypervisor", settings.driver == DriverName::CloudHypervisor, Err(error), cure)
        }
    }
}

async fn check_qemu(report: &mut Report, settings: &berm_worker::Settings, kvm_cure: &str) -> Result<()> {
    match MicroVms::qemu(settings).await {
        Ok((found, no_kvm)) => match (trial_outcome(&found), no_kvm) {
            (Ok(works), Some(cause)) => {
                let slow = cause.context(format!("{works}, but only emulates, which is slow"));
                report.line("QEMU", false, Err(slow), kvm_cure)
            }
            (outcome, _) => report.line("QEMU", false, outcome, SNAPSHOT_CURE),
        },
        Err(error) => {
            let cure =
                if error.is::<drivers::NoEmulation>() { "reinstall qemu-system-x86" } else { PACKAGES };
            report.line("QEMU", settings.driver == DriverName::Qemu, Err(error), cure)
        }
    }
}

async fn check_state(report: &mut Report, Options { installation, postgres, .. }: &Options) -> Result<()> {
    if installation.database_url.is_none() && !installation.database_url_file().exists() {
        let found = postgres.version(&installation.data_dir.join("postgres")).await;
        report.line(
            "Postgres",
            true,
            found.map(|version| format!("{version} is there for `berm dev`")),
            PACKAGES,
        )?;
        if installation.store_url.is_some() {
            let cure = "set BERM_DATABASE_URL, or run `berm dev` first";
            return report.line("store", false, Err(anyhow!(UNCHECKED)), cure);
        }
        let folder = installation.data_dir.ancestors().find(|folder| folder.exists()).unwrap_or(".".as_ref());
        let found =
            tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()));
        let cure =
            if mounts::is_root() { "choose another --data-dir" } else { "choose a --data-dir of your own" };
        let found = found
            .and(Ok(fs::canonicalize(folder)?))
            .map(|folder| format!("`berm dev` can write in {}", folder.display()));
        return report.line("store", true, found, cure);
    }
    let pool = installation.database().await;
    if let Ok(pool) = &pool {
        let found = installation.master_key(pool).await.map(|_| "it is this database's".into());
        report.line(
            "master key",
            true,
            found,
            "copy the file from a host that has it; without it, Secrets are lost",
        )?;
    }
    let (found, store) = match pool {
        Ok(pool) => (
            berm_core::db::check(&pool).await,
            async { installation.store(&pool).await?.check().await }.await,
        ),
        Err(error) => (Err(error), Err(anyhow!(UNCHECKED))),
    };
    report.line(
        "Postgres",
        true,
        found,
        "check BERM_DATABASE_URL, that the server runs with fsync on, and run `berm migrate`",
    )?;
    let store = store.map(|()| "it is this database's, and takes writes".into());
    report.line(
        "store",
        true,
        store,
        "set BERM_STORE_URL to this installation's store, and make that writable",
    )
}
