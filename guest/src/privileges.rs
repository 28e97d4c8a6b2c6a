//! What a command's process does between fork and exec: join its cgroup, and drop the agent's privileges.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::Result;
use berm_protocol::agent::{Prepare, Role};
use berm_sandbox_os::sys::restrict_self;
use landlock::{ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets, CpuSet};

/// Where the sandbox's user can write, besides the working folder and the home folder.
const SHARED_PATHS: &str = "/tmp /var/tmp /dev/shm /dev/pts /dev/ptmx /dev/null /dev/zero /dev/tty";

/// Lets a process ignore and change file modes, but write only where the sandbox's user can.
///
/// The user's commands and the App's server both own files in the working folder, and the user chooses the
/// modes. So the server, installs and Git get capabilities that override modes, and Landlock confines
/// their writes.
pub struct ModeOverride {
    /// `None` if the kernel lacks Landlock, as a container's host may.
    landlock_ruleset: Option<OwnedFd>,
}

impl ModeOverride {
    pub fn new(sandbox: &Prepare) -> Result<Self> {
        let writing = AccessFs::from_write(ABI::V3);
        let user_folders = [&*sandbox.workdir, &sandbox.user.home];
        let rules = path_beneath_rules(SHARED_PATHS.split(' ').chain(user_folders), writing);
        let ruleset = Ruleset::default().handle_access(writing)?.create()?.add_rules(rules)?;
        Ok(Self { landlock_ruleset: ruleset.into() })
    }
}

/// Everything that the child needs, prepared before the fork because the child must not allocate.
pub struct ChildSetup {
    pub role: Role,
    pub has_terminal: bool,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<Gid>,
    pub may_gain_privileges: bool,
    pub cpus: usize,
    /// The `cgroup.procs` file of the command's cgroup.
    pub cgroup_procs: File,
    pub mode_override: Option<ModeOverride>,
}

impl ChildSetup {
    /// Runs in the child, between fork and exec.
    pub fn apply(&self) -> io::Result<()> {
        rustix::io::write(&self.cgroup_procs, b"0")?;
        limit_cpu_affinity(self.cpus)?;
        // Without a terminal, a prompt on /dev/tty fails instead of waiting.
        rustix::process::setsid()?;
        if self.has_terminal {
            // SAFETY: standard input is open.
            rustix::process::ioctl_tiocsctty(unsafe { std::os::fd::BorrowedFd::borrow_raw(0) })?;
        }
        // The command must not inherit the agent's raised priority. The call fails only if the agent's
        // priority is already below normal.
        rustix::process::setpriority_process(None, 0).ok();
        // The OOM killer must prefer any command to the agent.
        if let Ok(score) =
            rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
        {
            rustix::io::write(score, b"500")?;
        }
        if self.uid == 0 {
            return Ok(());
        }
        if !self.may_gain_privileges {
            thread::set_no_new_privs(true)?;
        }
        if self.mode_override.is_some() {
            thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        }
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_gid(Gid::from_raw(self.gid))?;
        thread::set_thread_uid(Uid::from_raw(self.uid))?;
        if let Some(mode_override) = &self.mode_override {
            let kept = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
            thread::set_capabilities(
                None,
                CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
            )?;
            for capability in kept.iter() {
                thread::configure_capability_in_ambient_set(capability, true)?;
            }
            if let Some(ruleset) = &mode_override.landlock_ruleset {
                restrict_self(ruleset)?;
            }
        }
        if self.role == Role::Server {
            // The user, who has the same group, can then change what the server makes.
            rustix::process::umask(Mode::from(0o002));
        }
        Ok(())
    }
}

/// Restricts the process to `count` CPUs. Programs size their thread pools by their CPU affinity, and a
/// container starts with all of the host's CPUs. The set begins at the current CPU, which the kernel chose
/// for this new process as the least busy.
fn limit_cpu_affinity(count: usize) -> io::Result<()> {
    let available = thread::sched_getaffinity(None)?;
    if available.count() as usize <= count {
        return Ok(());
    }
    let current = thread::sched_getcpu();
    let from_current = (current..CpuSet::MAX_CPU).chain(0..current);
    let mut kept = CpuSet::new();
    for cpu in from_current.filter(|cpu| available.is_set(*cpu)).take(count) {
        kept.set(cpu);
    }
    Ok(thread::sched_setaffinity(None, &kept)?)
}
