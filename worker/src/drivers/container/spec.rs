//! A container's OCI runtime configuration.

use std::path::Path;

use berm_protocol::agent::{CGROUP_DIR, MEMORY_STATISTICS, OOM_COUNTER, STATE_DIR, STORED_RUN_DIR};
use serde_json::{Value, json};

use super::{Container, FIRST_ID, ID_COUNT};
use crate::drivers::LaunchConfig;

const AGENT_PATH: &str = "/run/berm/agent";
const CPU_PERIOD_MICROS: i64 = 100_000;

/// runc 1.1 remounts a read-only bind with exactly these options. In a user namespace, a remount fails if it
/// drops an option of the host's mount, and systemd mounts cgroups with `nosuid`, `nodev` and `noexec`.
const CGROUP_FILE_OPTIONS: &str = "ro nosuid nodev noexec";

/// The capabilities that installing packages needs.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP SETFCAP NET_BIND_SERVICE \
    SYS_CHROOT AUDIT_WRITE";

/// System calls that reach large or privileged parts of the shared kernel.
const DENIED_CALLS: &str = "acct add_key bpf delete_module fanotify_init finit_module fsconfig fsmount fsopen fspick \
    init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl kexec_file_load kexec_load keyctl \
    lookup_dcookie mount mount_setattr move_mount open_by_handle_at open_tree perf_event_open pivot_root quotactl \
    reboot request_key setns swapoff swapon syslog umount2 unshare userfaultfd";

const MASKED_PATHS: &str = "/proc/acpi /proc/kcore /proc/keys /proc/latency_stats /proc/sched_debug /proc/scsi \
    /proc/timer_list /proc/cmdline /proc/partitions /proc/diskstats /proc/swaps /proc/fs";
const READ_ONLY_PATHS: &str = "/proc/bus /proc/irq /proc/sys /proc/sysrq-trigger";

pub fn oci_config(container: &Container, config: &LaunchConfig, agent: &Path) -> Value {
    let resources = config.guest_spec.resources;
    let memory = i64::from(resources.memory_mib) << 20;
    let ids = json!([{ "containerID": 0, "hostID": FIRST_ID, "size": ID_COUNT }]);
    let capabilities: Vec<_> = words(CAPABILITIES).iter().map(|name| format!("CAP_{name}")).collect();
    let namespaces = words("user mount pid network ipc uts cgroup");
    json!({
        "ociVersion": "1.0.2",
        "hostname": config.sandbox.hostname,
        "root": { "path": container.root.path() },
        "mounts": mounts(container, config, agent, memory),
        "process": {
            "args": [AGENT_PATH, "--container"],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
        },
        "linux": {
            "namespaces": namespaces.iter().map(|kind| json!({ "type": kind })).collect::<Vec<_>>(),
            "uidMappings": ids,
            "gidMappings": ids,
            "cgroupsPath": format!("/{}", container.name),
            "resources": {
                "memory": { "limit": memory, "swap": memory },
                "cpu": { "quota": i64::from(resources.cpus) * CPU_PERIOD_MICROS, "period": CPU_PERIOD_MICROS },
                "pids": { "limit": config.sandbox.task_limits.sandbox_threads },
                "devices": [{ "allow": false, "access": "rwm" }],
            },
            "maskedPaths": words(MASKED_PATHS),
            "readonlyPaths": words(READ_ONLY_PATHS),
            "seccomp": seccomp(),
        },
    })
}

fn mounts(container: &Container, config: &LaunchConfig, agent: &Path, memory: i64) -> Vec<Value> {
    let filesystem = |kind: &str, target: &str, options: &str| {
        let options = words(options);
        json!({ "type": kind, "source": kind, "destination": target, "options": options })
    };
    let bind = |source: &Path, target: &str, options: &str| {
        let options = [vec!["bind"], words(options)].concat();
        json!({ "type": "bind", "source": source, "destination": target, "options": options })
    };
    // Files in tmpfs count against the memory limit, and must leave enough for the agent.
    let tmpfs =
        |target, mode| filesystem("tmpfs", target, &format!("nosuid nodev mode={mode} size={}", memory / 4));
    let mut mounts = vec![
        filesystem("proc", "/proc", "nosuid nodev noexec"),
        filesystem("tmpfs", "/dev", "nosuid mode=755 size=1m"),
        filesystem("devpts", "/dev/pts", "nosuid noexec newinstance mode=620 gid=5 ptmxmode=666"),
        tmpfs("/dev/shm", "1777"),
        tmpfs("/run", "755"),
        bind(agent, AGENT_PATH, "ro"),
        bind(&container.root.state(), STATE_DIR, "rw"),
        bind(&container.cgroup.commands(), CGROUP_DIR, "rw"),
        bind(&container.cgroup.oom_counter(), OOM_COUNTER, CGROUP_FILE_OPTIONS),
        bind(&container.cgroup.memory_statistics(), MEMORY_STATISTICS, CGROUP_FILE_OPTIONS),
    ];
    mounts.extend(container.root.run_folder().map(|folder| bind(&folder, STORED_RUN_DIR, "rw")));
    mounts.extend(config.sandbox.volatile_tmp.then(|| tmpfs("/tmp", "1777")));
    mounts
}

fn seccomp() -> Value {
    let new_user = libc::CLONE_NEWUSER;
    json!({
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
        "syscalls": [
            { "names": words(DENIED_CALLS), "action": "SCMP_ACT_ERRNO" },
            {
                "names": ["clone"],
                "action": "SCMP_ACT_ERRNO",
                "args": [{ "index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": new_user, "valueTwo": new_user }],
            },
            // A filter cannot see the flags of clone3. On ENOSYS, libc falls back to clone.
            { "names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS },
        ],
    })
}

fn words(list: &str) -> Vec<&str> {
    list.split_whitespace().collect()
}
