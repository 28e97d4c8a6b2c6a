//! `berm doctor`: checks what this host supports, and suggests a fix for each problem.

use std::fs::{self, File};
use std::io::{Write, stdout};

use anyhow::{Context, Result, anyhow, ensure};
use berm_worker::DriverName;
use berm_worker::drivers::{self, DriverChoice, MicroVms};
use berm_worker::sys::{mounts, programs};
use clap::Args;

use self::Severity::{Fault, Warning};
use crate::installation::Installation;
use crate::postgres;

const PACKAGES_FIX: &str =
    "install what is missing: `ops/up` does in a checkout, and `install` in a release archive";
const SNAPSHOT_FIX: &str = "give the cache folder free space, or install another release of this VMM";
const NEEDS_DATABASE: &str = "it cannot be checked without its database";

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

/// How a failed check is reported.
#[derive(Clone, Copy, PartialEq)]
enum Severity {
    /// berm cannot work with these settings.
    Fault,
    Warning,
}

impl Severity {
    fn fault_if(is_required: bool) -> Self {
        if is_required { Fault } else { Warning }
    }
}

impl Report {
    /// Prints the outcome of one check, and `fix` if the check failed.
    fn add(&mut self, topic: &str, severity: Severity, outcome: Result<String>, fix: &str) -> Result<()> {
        match outcome {
            Ok(finding) => writeln!(stdout(), "ok     {topic:17}{finding}")?,
            Err(error) => {
                if severity == Fault {
                    self.faults += 1;
                }
                let verdict = if severity == Fault { "fault" } else { "warn" };
                writeln!(stdout(), "{verdict:7}{topic:17}{error:#}\n{:24}Cure: {fix}.", "")?;
            }
        }
        Ok(())
    }
}

pub async fn run(options: Options) -> Result<()> {
    let mut report = Report::default();
    check_drivers(&mut report, &options.worker).await?;
    let fix = "put the data folder on XFS or btrfs, or run as root with xfsprogs installed";
    report.add("cloning", Warning, berm_worker::check_cloning(&options.installation.data_dir).await, fix)?;
    check_state(&mut report, &options).await?;
    ensure!(report.faults == 0, "berm cannot work here until each fault is cured");
    Ok(())
}

async fn check_drivers(report: &mut Report, settings: &berm_worker::Settings) -> Result<()> {
    let uses_microvms = settings.driver != DriverName::Container;
    let kvm = File::options().read(true).write(true).open("/dev/kvm").context("/dev/kvm cannot be opened");
    let fix =
        "turn on virtualization for this machine and load its KVM module; without root, join the group kvm";
    // Suggested below, if a VMM cannot use KVM.
    let kvm_fix = if kvm.is_ok() {
        "use a host whose KVM runs a stock kernel: bare metal, or one with nested virtualization"
    } else {
        fix
    };
    report.add(
        "KVM",
        Severity::fault_if(settings.driver == DriverName::CloudHypervisor),
        kvm.map(|_| "/dev/kvm opens".into()),
        fix,
    )?;
    let fix = "boot a kernel that has it on, as those of Debian 12 and Ubuntu 22.04 do";
    report.add(
        "Landlock",
        Severity::fault_if(uses_microvms),
        drivers::check_landlock().map(|()| "confines VMMs".into()),
        fix,
    )?;

    drivers::forget_passed_trials(&settings.cache).ok();
    check_cloud_hypervisor(report, settings, kvm_fix).await?;
    check_qemu(report, settings, kvm_fix).await?;
    let found = drivers::check_containers().map(|()| "runc and cgroup2 are there".into());
    report.add(
        "containers",
        Severity::fault_if(!uses_microvms),
        found,
        "run as root, with runc installed and cgroup2 mounted",
    )?;
    let found =
        drivers::check_cgroups().context("VMMs are limited only by a resource limit and a set of CPUs");
    let fix = "run as root, with the memory and cpu controllers under a writable /sys/fs/cgroup";
    report.add("cgroups", Warning, found.map(|()| "limit each VMM's memory and CPU".into()), fix)?;

    let found = programs::find("mkfs.ext4", "e2fsprogs").and(DriverChoice::select(settings).await);
    report.add(
        "driver",
        Fault,
        found.map(|choice| format!("{}: {}", choice.name, choice.why)),
        "see the lines above",
    )
}

/// Describes the trial boot of a VMM. If the guest could not be saved or restored, the error names the step.
fn trial_outcome(found: &MicroVms) -> Result<String> {
    match found.snapshot_fault() {
        None => Ok(format!("{} boots, mounts, pauses, snapshots and restores a guest", found.version())),
        Some(fault) => Err(anyhow!("with {} every start is a cold boot, because {fault}", found.version())),
    }
}

async fn check_cloud_hypervisor(
    report: &mut Report,
    settings: &berm_worker::Settings,
    kvm_fix: &str,
) -> Result<()> {
    let install = "put an official release, v52 or later, on PATH or in BERM_CLOUD_HYPERVISOR (see docs/operators/drivers.md)";
    match MicroVms::cloud_hypervisor(settings).await {
        Ok(found) => report.add("cloud-hypervisor", Warning, trial_outcome(&found), SNAPSHOT_FIX),
        Err(error) => {
            let fix = if error.is::<drivers::NoKvm>() { kvm_fix } else { install };
            report.add(
                "cloud-hypervisor",
                Severity::fault_if(settings.driver == DriverName::CloudHypervisor),
                Err(error),
                fix,
            )
        }
    }
}

async fn check_qemu(report: &mut Report, settings: &berm_worker::Settings, kvm_fix: &str) -> Result<()> {
    match MicroVms::qemu(settings).await {
        Ok((found, no_kvm)) => match (trial_outcome(&found), no_kvm) {
            (Ok(works), Some(cause)) => {
                let slow = cause.context(format!("{works}, but only emulates, which is slow"));
                report.add("QEMU", Warning, Err(slow), kvm_fix)
            }
            (outcome, _) => report.add("QEMU", Warning, outcome, SNAPSHOT_FIX),
        },
        Err(error) => {
            let fix =
                if error.is::<drivers::NoEmulation>() { "reinstall qemu-system-x86" } else { PACKAGES_FIX };
            report.add("QEMU", Severity::fault_if(settings.driver == DriverName::Qemu), Err(error), fix)
        }
    }
}

async fn check_state(report: &mut Report, options: &Options) -> Result<()> {
    let installation = &options.installation;
    if installation.database_url.is_some() || installation.database_url_file().exists() {
        check_installation(report, installation).await
    } else {
        check_dev_prerequisites(report, options).await
    }
}

/// There is no database yet, so this checks that `berm dev` could create an installation.
async fn check_dev_prerequisites(
    report: &mut Report,
    Options { installation, postgres, .. }: &Options,
) -> Result<()> {
    let version = postgres.version(&installation.data_dir.join("postgres")).await;
    let outcome = version.map(|version| format!("{version} is there for `berm dev`"));
    report.add("Postgres", Fault, outcome, PACKAGES_FIX)?;
    if installation.store_url.is_some() {
        let fix = "set BERM_DATABASE_URL, or run `berm dev` first";
        return report.add("store", Warning, Err(anyhow!(NEEDS_DATABASE)), fix);
    }
    let folder = installation.data_dir.ancestors().find(|folder| folder.exists()).unwrap_or(".".as_ref());
    let trial_file =
        tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {}", folder.display()));
    let real_folder = fs::canonicalize(folder)?;
    let outcome = trial_file.map(|_| format!("`berm dev` can write in {}", real_folder.display()));
    let fix = if mounts::is_root() { "choose another --data-dir" } else { "choose a --data-dir of your own" };
    report.add("store", Fault, outcome, fix)
}

async fn check_installation(report: &mut Report, installation: &Installation) -> Result<()> {
    let (database, store) = match installation.database().await {
        Ok(pool) => {
            let key = installation.root_key(&pool).await.map(|_| "it is this database's".into());
            let fix = "copy the file from a host that has it; without it, nothing that is stored can be read";
            report.add("master key", Fault, key, fix)?;
            let database = berm_core::db::check(&pool).await;
            let store = async { installation.backend(&pool).await?.check().await }.await;
            (database, store)
        }
        Err(error) => (Err(error), Err(anyhow!(NEEDS_DATABASE))),
    };
    let fix = "check BERM_DATABASE_URL, that the server runs with fsync on, and run `berm migrate`";
    report.add("Postgres", Fault, database, fix)?;
    let store = store.map(|()| "it is this database's, and takes writes".into());
    let fix = "set BERM_STORE_URL to this installation's store, and make that writable";
    report.add("store", Fault, store, fix)
}
