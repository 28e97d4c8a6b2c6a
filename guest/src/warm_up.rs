//! A dry run of a sandbox's start, on a scratch volume. The dry run faults in the memory that a start uses,
//! and makes an emulator translate the code, before any real sandbox has to wait for either.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Prepare, Reply, STATE_DIR};
use berm_protocol::files::Edit;
use berm_sandbox_os::volume::take_reserve;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::blocking_channel::BlockingChannel;
use crate::cgroup::Cgroup;
use crate::files::Workdir;
use crate::shell::{self, Interactivity};
use crate::users::Identity;
use crate::{microvm, network, processes};

/// Returns once the scratch volume is unmounted and synced.
pub fn perform(sandbox: &Prepare, channel: &mut BlockingChannel) -> Result<Reply> {
    let cgroup = Cgroup::create()?;
    let reply = std::thread::scope(|scope| scope.spawn(|| dry_run(sandbox, &cgroup, channel)).join());
    tokio::runtime::Handle::current().block_on(cgroup.remove_when_empty(sandbox.task_limits));
    // An exclusive open of a block device fails while the device is mounted.
    let open_exclusively =
        || File::options().read(true).custom_flags(libc::O_EXCL).open(microvm::VOLUME_DEVICE).ok();
    microvm::wait_for("the unmounted volume", open_exclusively)?.sync_all()?;
    reply.ok().context("the rehearsal failed")?
}

/// Call on a dedicated thread: the new mount namespace and root folder end with that thread.
fn dry_run(sandbox: &Prepare, cgroup: &Cgroup, channel: &mut BlockingChannel) -> Result<Reply> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    microvm::enter(sandbox)?;
    network::prepare(sandbox);
    take_reserve(Path::new(STATE_DIR));
    let reply = Workdir::open(sandbox)?.edit(Edit::Seed, channel)?;

    // Only the shell runs: any other program would cost each guest 3 MiB, and might never be used.
    let exec = Exec { script: "echo; (echo) >list".into(), ..Exec::default() };
    let user = Identity::for_process(&exec, sandbox)?;
    let mut command = shell::command(&exec, &user, Interactivity::Unattended, sandbox, cgroup)?;
    let (mut output, writer) = processes::open_pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    // The reaper waits for the child.
    let child = command.spawn()?;
    drop(child);
    // The command holds the pipe's write end, which must close for the output to end.
    drop(command);
    std::io::copy(&mut output, &mut std::io::sink())?;
    while cgroup.is_populated() {
        std::thread::yield_now();
    }
    Ok(reply)
}
