//! Starts a shell: its variables, its user and its cgroup.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use berm_protocol::agent::{Exec, IMAGE_ENV, Prepare, Role, SHELLS};
use berm_sandbox_os::sys::restrict_self;
use landlock::{ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets, CpuSet};

use crate::groups::Group;
use crate::network;

const BASE_ENV: [(&str, &str); 2] =
    [("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"), ("LANG", "C.UTF-8")];
/// Nobody is there to answer, so nothing should page or prompt.
const UNATTENDED_ENV: [(&str, &str); 6] = [
    ("TERM", "dumb"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("DEBIAN_FRONTEND", "noninteractive"),
];
/// Beside the working folder and the home, where the sandbox's user can write.
const SHARED_PATHS: &str = "/tmp /var/tmp /dev/shm /dev/pts /dev/ptmx /dev/null /dev/zero /dev/tty";

fn user_of(role: Role, sandbox: &Prepare) -> (u32, &str) {
    match role {
        Role::Server => (sandbox.user.id + 1, "server"),
        _ => (sandbox.user.id, &sandbox.user.name),
    }
}

/// Without a script, the shell is interactive. The caller connects its input and output.
pub fn command(exec: &Exec, sandbox: &Prepare, group: &Group) -> Result<Command> {
    crate::files::ensure_workdir(sandbox).context("create the working folder")?;
    let cwd = Path::new(&sandbox.workdir).join(&exec.cwd);
    ensure!(cwd.is_dir(), "the folder {} does not exist", cwd.display());
    let shell = SHELLS
        .into_iter()
        .find(|shell| Path::new(shell).is_file())
        .context("the image has neither bash nor /bin/sh")?;
    let (image_env, (user, name)) =
        (std::fs::read_to_string(IMAGE_ENV).unwrap_or_default(), user_of(exec.role, sandbox));

    let mut command = Command::new(shell);
    command.arg0(shell.rsplit('/').next().unwrap_or(shell)).current_dir(cwd).env_clear().envs(BASE_ENV);
    if !exec.script.is_empty() {
        command.args(["-c", "--", &exec.script]);
    }
    match exec.role {
        Role::Terminal => command.env("TERM", "xterm-256color"),
        _ => command.envs(UNATTENDED_ENV),
    };
    // Without `SHELL`, Bash would look the user up at each start.
    command
        .env("HOME", &sandbox.user.home)
        .env("USER", name)
        .env("SHELL", shell)
        .envs(network::trust_variables(sandbox));
    command
        .envs(image_env.split('\0').filter_map(|variable| variable.split_once('=')))
        .envs(exec.env.iter().cloned());

    let fence =
        matches!(exec.role, Role::UserWithServerAccess | Role::Server).then(|| fence(sandbox)).transpose()?;
    let identity = Identity {
        role: exec.role,
        user,
        group: sandbox.user.id,
        cpus: sandbox.cpus,
        entrance: group.entrance()?,
        fence,
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(move || identity.assume()) };
    Ok(command)
}

/// The user's commands and the App's server both own files in the working folder, and modes are the
/// user's to choose. So the server, installs and Git override and change modes; and Landlock keeps
/// their writes to where the user can write.
fn fence(sandbox: &Prepare) -> Result<Option<OwnedFd>> {
    let (writing, own) = (AccessFs::from_write(ABI::V3), [&*sandbox.workdir, &sandbox.user.home]);
    let rules = path_beneath_rules(SHARED_PATHS.split(' ').chain(own), writing);
    Ok(Ruleset::default().handle_access(writing)?.create()?.add_rules(rules)?.into())
}

struct Identity {
    role: Role,
    user: u32,
    group: u32,
    cpus: usize,
    entrance: File,
    /// Set if modes are overridden. A container's host may be without Landlock.
    fence: Option<Option<OwnedFd>>,
}

impl Identity {
    /// Runs in the child, between fork and exec.
    fn assume(&self) -> io::Result<()> {
        rustix::io::write(&self.entrance, b"0")?;
        keep_to_cpus(self.cpus)?;
        // Without a terminal, a prompt on /dev/tty fails instead of waiting.
        rustix::process::setsid()?;
        if self.role == Role::Terminal {
            // SAFETY: standard input is open.
            rustix::process::ioctl_tiocsctty(unsafe { std::os::fd::BorrowedFd::borrow_raw(0) })?;
        }
        // The agent's priority must not be inherited, and the OOM killer must prefer any command to it.
        // It is refused only if the agent's is lower already.
        rustix::process::setpriority_process(None, 0).ok();
        if let Ok(score) =
            rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
        {
            rustix::io::write(score, b"500")?;
        }
        if self.user == 0 {
            return Ok(());
        }
        thread::set_no_new_privs(true)?;
        if self.fence.is_some() {
            thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
        }
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw(self.group))?;
        thread::set_thread_uid(Uid::from_raw(self.user))?;
        if let Some(fence) = &self.fence {
            let kept = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
            thread::set_capabilities(
                None,
                CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
            )?;
            kept.iter().try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))?;
            fence.iter().try_for_each(restrict_self)?;
        }
        if self.role == Role::Server {
            // The user, who has the same group, can then change what the server makes.
            rustix::process::umask(Mode::from(0o002));
        }
        Ok(())
    }
}

/// Programs size their thread pools by the CPUs that they may run on, and a container is offered all of
/// the host's. The set begins at the CPU that the kernel chose for this new process as the least busy.
fn keep_to_cpus(count: usize) -> io::Result<()> {
    let offered = thread::sched_getaffinity(None)?;
    if offered.count() as usize <= count {
        return Ok(());
    }
    let current = thread::sched_getcpu();
    let from_current = (current..CpuSet::MAX_CPU).chain(0..current);
    let mut kept = CpuSet::new();
    from_current.filter(|cpu| offered.is_set(*cpu)).take(count).for_each(|cpu| kept.set(cpu));
    Ok(thread::sched_setaffinity(None, &kept)?)
}
