//! Confines a VMM, in case its guest takes it over. The VMM runs as its own user, Landlock limits it to its
//! own files, and seccomp blocks the ways around Landlock. The VMM adds its own, stricter seccomp filter.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::path::Path;

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    Scope, make_bitflags, path_beneath_rules,
};
use linux_raw_sys::general as linux;
use rustix::fs::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

use crate::sys::mounts;

/// A root worker gives each VMM a random id from this range as its user and group.
const IDS: std::ops::Range<u32> = 0x7100_0000..0x7200_0000;

/// The VMM's libraries and firmware, and the system files that it reads.
const READABLE: &str =
    "/usr /lib /lib64 /bin /etc/ld.so.cache /dev/urandom /dev/random /proc/cpuinfo /sys/devices/system/cpu";
const DEVICES: [&str; 2] = ["/dev/kvm", "/dev/null"];

/// Landlock does not govern these, or does so only in recent kernels. io_uring would evade seccomp.
/// Without `io_setup` a VMM uses plain reads and writes, and takes no share of the host's `fs.aio-max-nr`.
///
/// `tkill` and `tgkill` stay, because a VMM interrupts its vCPUs with them: musl's `pthread_kill` calls the
/// first, and glibc's the second. The VMM's own user and Landlock keep both from reaching other
/// processes.
const DENIED_CALLS: &[u32] = {
    use linux::*;
    &[
        __NR_connect,
        __NR_kill,
        __NR_pidfd_open,
        __NR_rt_sigqueueinfo,
        __NR_rt_tgsigqueueinfo,
        __NR_chmod,
        __NR_fchmod,
        __NR_fchmodat,
        __NR_fchmodat2,
        __NR_chown,
        __NR_fchown,
        __NR_lchown,
        __NR_fchownat,
        __NR_utime,
        __NR_utimes,
        __NR_utimensat,
        __NR_futimesat,
        __NR_truncate,
        __NR_openat2,
        __NR_setxattr,
        __NR_lsetxattr,
        __NR_setxattrat,
        __NR_removexattr,
        __NR_lremovexattr,
        __NR_removexattrat,
        __NR_io_uring_setup,
        __NR_io_setup,
        __NR_unshare,
        __NR_setns,
        __NR_bpf,
        __NR_keyctl,
        __NR_add_key,
        __NR_sched_setaffinity,
    ]
};

pub struct Confinement {
    /// `None` if the worker is not root, and the VMM keeps its user.
    id: Option<u32>,
    rules: RulesetCreated,
    redirect_bare_opens: bool,
}

fn deny_all_ruleset() -> Result<RulesetCreated> {
    Ok(Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V5))?
        .scope(Scope::from_all(ABI::V6))?
        .create()?)
}

fn descriptor(rules: RulesetCreated) -> Result<OwnedFd> {
    let hint = "it needs Linux 5.13 or later, with `landlock` in the kernel's `lsm=` list";
    Option::from(rules).with_context(|| format!("Landlock, which confines every VMM, is off: {hint}"))
}

pub fn check_landlock() -> Result<()> {
    descriptor(deny_all_ruleset()?).map(drop)
}

impl Confinement {
    pub fn new(program: &Path) -> Result<Self> {
        let readable = READABLE.split(' ').map(Path::new).chain([program]);
        let rules = deny_all_ruleset()?
            .add_rules(path_beneath_rules(readable, AccessFs::from_read(ABI::V5)))?
            .add_rules(path_beneath_rules(
                DEVICES,
                make_bitflags!(AccessFs::{ReadFile | WriteFile | IoctlDev}),
            ))?;
        Ok(Self { id: mounts::is_root().then(|| rand::random_range(IDS)), rules, redirect_bare_opens: false })
    }

    pub fn allow_reading(&mut self, file: &File) -> Result<()> {
        self.allow(file, AccessFs::ReadFile.into())
    }

    /// In a folder, the VMM may make files and sockets, but no links for the worker to follow.
    pub fn allow_writing(&mut self, file: &File) -> Result<()> {
        let mut access = make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate});
        if file.metadata()?.is_dir() {
            access |= make_bitflags!(AccessFs::{ReadDir | MakeReg | MakeSock | RemoveFile});
        }
        fchown(file, self.id, self.id)?;
        self.allow(file, access)
    }

    fn allow(&mut self, file: &File, access: BitFlags<AccessFs>) -> Result<()> {
        (&mut self.rules).add_rule(PathBeneath::new(file, access))?;
        Ok(())
    }

    /// Makes `openat` with no flag but `O_RDWR` return 0, which is standard input.
    pub fn answer_bare_opens_with_stdin(&mut self) {
        self.redirect_bare_opens = true;
    }

    /// The hook that confines the VMM's process between fork and exec.
    pub fn pre_exec_hook(self) -> Result<impl FnMut() -> io::Result<()> + Send + Sync + 'static> {
        let filters = self.filters()?;
        let id = self.id;
        let rules = descriptor(self.rules)?;
        Ok(move || {
            if let Some(id) = id {
                become_user(id)?;
            }
            thread::set_no_new_privs(true)?;
            berm_sandbox_os::sys::restrict_self(&rules)?;
            filters.iter().try_for_each(|filter| {
                seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error())
            })
        })
    }

    fn filters(&self) -> Result<Vec<BpfProgram>> {
        let argument_rule = |argument, test, value: i32| {
            SeccompRule::new(vec![SeccompCondition::new(argument, Dword, test, value as u64)?])
        };
        let errno_filter = |calls, errno: i32| {
            let filter = SeccompFilter::new(
                calls,
                SeccompAction::Allow,
                SeccompAction::Errno(errno as u32),
                TargetArch::x86_64,
            );
            BpfProgram::try_from(filter?)
        };
        // With `connect` denied, a Unix stream socket can reach nothing. Other kinds of socket could, so they
        // are denied.
        let other_sockets = vec![
            argument_rule(0, SeccompCmpOp::Ne, libc::AF_UNIX)?,
            argument_rule(1, SeccompCmpOp::MaskedEq(2), 2)?,
        ];
        // Before Linux 6.2, Landlock lets `O_TRUNC` empty a file that is not opened for writing.
        let truncating_opens = |flags| {
            let mask = SeccompCmpOp::MaskedEq((libc::O_TRUNC | libc::O_ACCMODE) as u64);
            let modes = [libc::O_RDONLY, libc::O_ACCMODE].into_iter();
            modes
                .map(|mode| argument_rule(flags, mask.clone(), libc::O_TRUNC | mode))
                .collect::<Result<Vec<_>, _>>()
        };
        let denied_by_argument = [
            (libc::SYS_socket, other_sockets.clone()),
            (libc::SYS_socketpair, other_sockets),
            (libc::SYS_open, truncating_opens(1)?),
            (libc::SYS_openat, truncating_opens(2)?),
            (libc::SYS_prlimit64, vec![argument_rule(0, SeccompCmpOp::Ne, 0)?]),
        ];
        let denied = DENIED_CALLS.iter().map(|call| (i64::from(*call), Vec::new())).chain(denied_by_argument);
        let mut filters = vec![errno_filter(denied.collect(), libc::EPERM)?];
        if self.redirect_bare_opens {
            filters.push(errno_filter(
                [(libc::SYS_openat, vec![argument_rule(2, SeccompCmpOp::Eq, libc::O_RDWR)?])].into(),
                0,
            )?);
        }
        Ok(filters)
    }
}

/// Keeps `CAP_DAC_OVERRIDE` until the exec drops it, so that the program may be in a folder that the new user
/// cannot enter.
fn become_user(id: u32) -> io::Result<()> {
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(id))?;
    thread::set_keep_capabilities(true)?;
    thread::set_thread_uid(Uid::from_raw(id))?;
    let kept = CapabilitySet::DAC_OVERRIDE;
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::net::TcpListener;
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use super::*;

    /// A shell takes the VMM's place. All files are open to everyone, so that only the confinement can deny
    /// access.
    #[test]
    fn a_confined_process_reaches_only_what_it_was_given() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("room")).unwrap();
        for name in ["own", "image", "other"] {
            fs::write(folder.path().join(name), "x").unwrap();
        }
        for name in ["", "own", "image", "other", "room"] {
            fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(0o777)).unwrap();
        }
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let works = |script: &str| {
            let open = |name| File::open(folder.path().join(name)).unwrap();
            let mut confinement = Confinement::new("/bin/bash".as_ref()).unwrap();
            confinement.allow_reading(&open("image")).unwrap();
            ["own", "room"].iter().for_each(|name| confinement.allow_writing(&open(name)).unwrap());
            let mut shell = Command::new("/bin/bash");
            // SAFETY: the closure makes only system calls, and allocates nothing.
            unsafe { shell.pre_exec(confinement.pre_exec_hook().unwrap()) };
            shell.env("PORT", server.local_addr().unwrap().port().to_string());
            shell.current_dir(&folder).args(["-c", script]).output().unwrap().status.success()
        };
        for allowed in ["cat image own", "echo y >own", "echo y >room/new"] {
            assert!(works(allowed), "{allowed}");
        }
        let empties =
            |mode: i32| works(&format!("perl -e 'sysopen(F, own, {}) or die'", libc::O_TRUNC | mode));
        assert_eq!([0, 1, 2, 3].map(empties), [false, true, true, false]);
        assert!(works("prlimit") && !works("prlimit --pid $$; exit $?"));
        let refused = "cat other; echo y >other; echo y >image; rm other; ls; echo y >new; chmod 600 own; \
            ln -s other room/link; ln other room/link; kill -0 $PPID; cat /proc/$PPID/cmdline; : </dev/tcp/127.0.0.1/$PORT";
        refused.split("; ").for_each(|script| assert!(!works(script), "{script}"));
    }

    /// The official cloud-hypervisor is built on musl, and interrupts its vCPUs with `pthread_kill`.
    #[test]
    fn a_static_musl_program_signals_its_own_threads_and_no_other_process() {
        let (folder, source) = (
            tempfile::tempdir().unwrap(),
            concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/programs/signals.c"),
        );
        let program = folder.path().join("signals");
        let built = Command::new("musl-gcc")
            .args(["-static", "-Wall", "-Werror", source, "-o"])
            .arg(&program)
            .status();
        assert!(built.expect("musl-gcc is not installed; run ops/test").success());

        let mut confined = Command::new(&program);
        // SAFETY: the closure makes only system calls, and allocates nothing.
        unsafe { confined.pre_exec(Confinement::new(&program).unwrap().pre_exec_hook().unwrap()) };
        let report = |command: &mut Command| String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert_eq!(report(&mut confined), "own thread: yes\nkill: no\ntkill: no\ntgkill: no\naio: no\n");
        assert_eq!(
            report(&mut Command::new(&program)),
            "own thread: yes\nkill: yes\ntkill: yes\ntgkill: yes\naio: yes\n"
        );
    }
}
