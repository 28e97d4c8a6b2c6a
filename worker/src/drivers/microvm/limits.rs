//! Limits a VMM's memory and CPU: with cgroup v1 or v2 where the worker can create cgroups, and otherwise
//! with an rlimit and CPU affinity.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berm_types::sandboxes::Resources;
use rand::seq::IteratorRandom;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::sys::mounts;

const ROOT: &str = "/sys/fs/cgroup";
const PERIOD_MICROS: i32 = 100_000;
/// Memory for the VMM itself, on top of the guest's memory and its page tables.
const OVERHEAD_MIB: u64 = 512;
/// Added to the rlimit, which also counts stacks and heaps that are only reserved.
const RESERVED_MIB: u64 = 1024;

/// Dropping it ends every process in its cgroups, and removes them.
pub struct Limits {
    cgroups: Vec<PathBuf>,
    resources: Option<Resources>,
}

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

fn memory_bytes(resources: Resources) -> u64 {
    (resources.memory_mib as u64 * 65 / 64 + OVERHEAD_MIB) << 20
}

/// Fails if the worker cannot give VMMs cgroups.
pub fn check_cgroups() -> Result<()> {
    let name = format!("berm-check-{}", std::process::id());
    Limits::for_vmm(Path::new(&name)).apply(Resources { cpus: 1, memory_mib: 128, disk_mib: 0 })
}

impl Limits {
    /// Refers to a VMM's cgroups, which are named after its folder, without creating them.
    pub fn for_vmm(vmm_folder: &Path) -> Self {
        let hierarchies: &[&str] = if is_unified() { &[""] } else { &["memory", "cpu"] };
        let cgroup = |hierarchy| {
            Path::new(ROOT).join(hierarchy).join(vmm_folder.file_name().unwrap_or("berm".as_ref()))
        };
        Self { cgroups: hierarchies.iter().map(cgroup).collect(), resources: None }
    }

    pub fn create(vmm_folder: &Path, resources: Resources) -> Self {
        let mut limits = Self::for_vmm(vmm_folder);
        if let Err(error) = limits.apply(resources) {
            if mounts::is_root() {
                tracing::warn!("a VMM has only a resource limit and a set of CPUs: {error:#}");
            }
            limits = Self { cgroups: Vec::new(), resources: None };
        }
        limits.resources = Some(resources);
        limits
    }

    fn apply(&self, resources: Resources) -> Result<()> {
        self.cgroups.iter().try_for_each(fs::create_dir).context("a cgroup cannot be created")?;
        let write = |cgroup: &Path, file, value: String| {
            fs::write(cgroup.join(file), value).with_context(|| format!("a cgroup's {file} cannot be set"))
        };
        let memory = memory_bytes(resources);
        // Half a CPU is for the threads that serve devices.
        let quota = resources.cpus * PERIOD_MICROS + PERIOD_MICROS / 2;
        if let [for_memory, for_cpu] = &self.cgroups[..] {
            write(for_memory, "memory.limit_in_bytes", memory.to_string())?;
            // This file and `memory.swap.max` exist only if the kernel accounts for swap.
            write(for_memory, "memory.memsw.limit_in_bytes", (2 * memory).to_string()).ok();
            return write(for_cpu, "cpu.cfs_quota_us", quota.to_string());
        }
        write(Path::new(ROOT), "cgroup.subtree_control", "+cpu +memory".into())?;
        self.cgroups.iter().try_for_each(|cgroup| {
            write(cgroup, "memory.max", memory.to_string())?;
            write(cgroup, "memory.swap.max", memory.to_string()).ok();
            write(cgroup, "cpu.max", format!("{quota} {PERIOD_MICROS}"))
        })
    }

    /// The hook that applies the limits to the VMM's process between fork and exec.
    pub fn pre_exec_hook(&self) -> Result<impl FnMut() -> io::Result<()> + Send + Sync + 'static> {
        let resources = self.resources.context("the limits are those of a dead VMM")?;
        let open = |cgroup: &PathBuf| File::options().write(true).open(cgroup.join("cgroup.procs"));
        let cgroups = self.cgroups.iter().map(open).collect::<io::Result<Vec<_>>>()?;
        let allowed = sched_getaffinity(None)?;
        let mut cpus = CpuSet::new();
        let usable = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
        for cpu in usable.sample(&mut rand::rng(), resources.cpus as usize + 1) {
            cpus.set(cpu);
        }
        let fixed = |limit| Rlimit { current: Some(limit), maximum: Some(limit) };
        Ok(move || {
            cgroups.iter().try_for_each(|cgroup| rustix::io::write(cgroup, b"0").map(drop))?;
            if cgroups.is_empty() {
                setrlimit(Resource::Data, fixed(memory_bytes(resources) + (RESERVED_MIB << 20)))?;
                sched_setaffinity(None, &cpus)?;
            }
            // A core dump would hold the guest's memory.
            Ok(setrlimit(Resource::Core, fixed(0))?)
        })
    }
}

impl Drop for Limits {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(30);
        for cgroup in &self.cgroups {
            while fs::remove_dir(cgroup).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
                && Instant::now() < deadline
            {
                let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
                for member in members.lines().filter_map(|id| Pid::from_raw(id.parse().ok()?)) {
                    kill_process(member, Signal::KILL).ok();
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}
