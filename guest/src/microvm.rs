//! What only a MicroVM needs: the boot up to the point of the snapshot, and the step from a
//! restored snapshot to one particular sandbox.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{chroot, symlink};
use std::path::Path;
use std::ptr::null_mut;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use berm_protocol::agent::{CGROUP_DIR, MEMORY_STATISTICS, OOM_COUNTER, Prepare, STATE_DIR, STORED_RUN_DIR};
use berm_sandbox_os::sys::ioctl;
use berm_sandbox_os::volume::{self, Filesystem};
use linux_raw_sys::ioctl::{BLKFLSBUF, RNDADDENTROPY, RNDRESEEDCRNG};
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_settime};

use crate::modules::{self, VsockModules};
use crate::{docker, wiping};

const IMAGE_DEVICE: &str = "/dev/vda";
pub const VOLUME_DEVICE: &str = "/dev/vdb";
pub const ROOT_CGROUP: &str = "/sys/fs/cgroup";
/// The cgroup above those of all commands, which is also mounted at [`CGROUP_DIR`].
pub const COMMANDS_CGROUP: &str = "/sys/fs/cgroup/commands";
/// Memory that commands cannot take from the agent and the kernel.
const HEADROOM_BYTES: u64 = 48 << 20;
/// The files that Bash maps when it starts. They are read into the page cache before the snapshot.
const SHELL_FILES: [&str; 6] = [
    "etc/ld.so.cache",
    "usr/bin/bash",
    "usr/lib/locale/locale-archive",
    "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2",
    "usr/lib/x86_64-linux-gnu/libc.so.6",
    "usr/lib/x86_64-linux-gnu/libtinfo.so.6",
];
/// How much of each shell file is cached. An archive of all locales would fill a small guest.
const SHELL_FILE_BYTES: u64 = 4 << 20;

/// The part of the boot that is the same for every sandbox of an image.
pub fn boot(vsock: VsockModules) -> Result<()> {
    wiping::wipe_freed_memory();
    let nosuid_nodev = MountFlags::NOSUID | MountFlags::NODEV;
    mount_new("devtmpfs", "/dev", MountFlags::NOSUID, c"")?;
    mount_new("devpts", "/dev/pts", MountFlags::NOSUID, c"mode=620,gid=5,ptmxmode=666")?;
    mount_new("tmpfs", "/dev/shm", nosuid_nodev, c"")?;
    mount_new("proc", "/proc", nosuid_nodev, c"")?;
    mount_new("sysfs", "/sys", nosuid_nodev, c"")?;
    mount_new("cgroup2", ROOT_CGROUP, nosuid_nodev, c"favordynmods")?;
    mount_new("tmpfs", "/run", nosuid_nodev, c"mode=755")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(65_536) })?;
    modules::load_at_boot(vsock)?;
    modules::enable_loading_on_demand()?;
    limit_commands().context("set up cgroups")?;

    wait_for("the volume", || fs::metadata(VOLUME_DEVICE).ok())?;
    fs::create_dir("/image")?;
    mount(IMAGE_DEVICE, "/image", "erofs", MountFlags::RDONLY, None).context("mount the image")?;
    // What is cached now is in the snapshot, where all sandboxes share it.
    for file in SHELL_FILES.iter().flat_map(|path| File::open(Path::new("/image").join(path))) {
        io::copy(&mut file.take(SHELL_FILE_BYTES), &mut io::sink()).ok();
    }
    Ok(())
}

/// Sets the clock, entropy and hostname, mounts the volume and makes the overlay the root.
pub fn enter(prepare: &Prepare) -> Result<Filesystem> {
    refresh(prepare.now, prepare.entropy)?;
    rustix::system::sethostname(prepare.hostname.as_bytes())?;
    fs::write(Path::new(COMMANDS_CGROUP).join("pids.max"), prepare.task_limits.sandbox_threads.to_string())?;

    // Blocks cached before the snapshot came from another volume.
    // SAFETY: BLKFLSBUF ignores its argument.
    unsafe { ioctl(File::open(VOLUME_DEVICE)?, BLKFLSBUF, null_mut::<()>()) }?;
    let volume = Path::new("/volume");
    let root = Path::new("/sandbox");
    fs::create_dir_all(volume)?;
    fs::create_dir_all(root)?;
    mount(VOLUME_DEVICE, volume, "ext4", volume::MOUNT_FLAGS, volume::MOUNT_OPTIONS)
        .context("mount the volume")?;
    let filesystem = Filesystem::open(volume, prepare)?;
    volume::lay_out(volume)?;
    volume::mount_overlay(Path::new("/image"), volume, root)?;
    fs::create_dir_all(STATE_DIR)?;
    mount_bind(volume.join("state"), STATE_DIR)?;
    fs::create_dir_all(root.join("run"))?;
    fs::create_dir_all(STORED_RUN_DIR)?;
    mount_bind(root.join("run"), STORED_RUN_DIR)?;

    for name in ["dev", "proc", "sys", "run"] {
        fs::create_dir_all(root.join(name))?;
        mount_move(Path::new("/").join(name), root.join(name)).with_context(|| format!("move /{name}"))?;
    }
    std::env::set_current_dir(root)?;
    mount_move(".", "/")?;
    chroot(".")?;
    std::env::set_current_dir("/")?;
    if prepare.volatile_tmp {
        mount_new("tmpfs", "/tmp", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777")?;
    }
    if prepare.may_run_docker {
        // A sandbox whose volume is full must still start.
        docker::mount_data_folder().ok();
    }
    Ok(filesystem)
}

/// Sets the clock and reseeds the kernel's random number generator.
pub fn refresh(now: SystemTime, entropy: [u8; 32]) -> Result<()> {
    clock_settime(ClockId::Realtime, now.duration_since(UNIX_EPOCH)?.try_into()?).context("set the clock")?;
    reseed(entropy).context("reseed the kernel's generator")
}

/// Every guest restored from a snapshot starts with the same generator state. Adding entropy is
/// not enough, because the kernel would go on using the old key until its next scheduled reseed.
fn reseed(entropy: [u8; 32]) -> Result<()> {
    #[repr(C)]
    struct RandPoolInfo {
        entropy_bits: i32,
        length: i32,
        bytes: [u8; 32],
    }
    let random = File::open("/dev/random")?;
    let mut info = RandPoolInfo { entropy_bits: 256, length: 32, bytes: entropy };
    // SAFETY: RNDADDENTROPY takes the count of bits, the count of bytes and those bytes.
    unsafe { ioctl(&random, RNDADDENTROPY, &raw mut info) }?;
    // SAFETY: RNDRESEEDCRNG ignores its argument.
    unsafe { ioctl(&random, RNDRESEEDCRNG, null_mut::<()>()) }?;
    Ok(())
}

fn mount_new(kind: &str, target: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(kind, target, kind, flags, options).with_context(|| format!("mount {target}"))
}

/// Creates the parent cgroup of all commands. That cgroup has its own share of CPU, so the agent stays
/// responsive whatever the commands do.
fn limit_commands() -> Result<()> {
    let commands = Path::new(COMMANDS_CGROUP);
    fs::write(Path::new(ROOT_CGROUP).join("cgroup.subtree_control"), "+cpu +memory +pids")?;
    fs::create_dir(commands)?;
    let system = rustix::system::sysinfo();
    let free = system.freeram * u64::from(system.mem_unit);
    fs::write(commands.join("memory.max"), free.saturating_sub(HEADROOM_BYTES).to_string())?;
    // The default of 32,768 is below the limit of a large sandbox.
    fs::write("/proc/sys/kernel/pid_max", "4194304")?;
    fs::create_dir_all(CGROUP_DIR)?;
    mount_bind(commands, CGROUP_DIR)?;
    // The whole machine's, so that the agent counts as it does in a container.
    symlink(Path::new(ROOT_CGROUP).join("memory.stat"), MEMORY_STATISTICS)?;
    Ok(symlink("cgroup/memory.events", OOM_COUNTER)?)
}

/// Polls `find` for about 30 seconds, because devices appear some time after their drivers load.
pub fn wait_for<T>(device: &str, find: impl Fn() -> Option<T>) -> Result<T> {
    for _ in 0..6000 {
        if let Some(found) = find() {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    bail!("{device} did not appear")
}
