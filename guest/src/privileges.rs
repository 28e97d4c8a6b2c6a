//! What a command's process does between fork and exec: join its cgroup, and drop the agent's privileges.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::Result;
use berm_protocol::agent::{APP_DATA_DIR, Prepare, Role};
use berm_sandbox_os::sys::restrict_self;
use landlock::{ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::process::{Pid, WaitOptions, setpgid, waitpid};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets, CpuSet};

/// Where the sandbox's user can write, besides the working folder, the home folder and the data folder.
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
        let user_folders = [&*sandbox.workdir, &sandbox.user.home, APP_DATA_DIR];
        let rules = path_beneath_rules(SHARED_PATHS.split(' ').chain(user_folders), writing);
        let ruleset = Ruleset::default().handle_access(writing)?.create()?.add_rules(rules)?;
        Ok(Self { landlock_ruleset: ruleset.into() })
    }
}

/// Each process gets a process group of its own, so that `kill 0` reaches no other process.
#[derive(Clone, Copy)]
pub enum Grouping {
    /// The process leads a session that has no terminal, so a prompt on /dev/tty fails instead of waiting.
    Session,
    /// The process leads a session whose terminal is its standard input.
    SessionWithTerminal,
    /// The process does not lead its group. Programs for E2B rely on that when they run `setsid COMMAND`, which
    /// in a group's leader forks and returns at once.
    GroupWithoutLeader,
}

impl Grouping {
    fn enter(self) -> io::Result<()> {
        if let Self::GroupWithoutLeader = self {
            return join_new_group();
        }
        rustix::process::setsid()?;
        if let Self::SessionWithTerminal = self {
            // SAFETY: standard input is open.
            rustix::process::ioctl_tiocsctty(unsafe { std::os::fd::BorrowedFd::borrow_raw(0) })?;
        }
        Ok(())
    }
}

/// A group is named after the process that founds it, so a child that exits at once lends its id.
fn join_new_group() -> io::Result<()> {
    // SAFETY: the new process makes only the one system call that ends it.
    let founder = match unsafe { libc::fork() } {
        // SAFETY: `_exit` runs no destructor and no exit handler.
        0 => unsafe { libc::_exit(0) },
        -1 => return Err(io::Error::last_os_error()),
        pid => Pid::from_raw(pid),
    };
    setpgid(founder, founder)?;
    setpgid(None, founder)?;
    waitpid(founder, WaitOptions::empty())?;
    Ok(())
}

/// Everything that the child needs, prepared before the fork because the child must not allocate.
pub struct ChildSetup {
    pub role: Role,
    pub grouping: Grouping,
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
        self.grouping.enter()?;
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
