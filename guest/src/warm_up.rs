//! A start in vain, on a scratch volume. It brings in the memory that a start touches, and has an
//! emulator translate the code, before any sandbox waits for that.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Prepare, Reply, STATE_DIR};
use berm_protocol::files::Edit;
use berm_sandbox_os::volume::take_reserve;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::files::Workdir;
use crate::groups::Group;
use crate::wire::Wire;
use crate::{exec, machine, network, shell};

/// Returns once the guest has let go of the volume.
pub fn perform(sandbox: &Prepare, wire: &mut Wire) -> Result<Reply> {
    let group = Group::create()?;
    let reply = std::thread::scope(|scope| scope.spawn(|| start(sandbox, &group, wire)).join());
    tokio::runtime::Handle::current().block_on(group.retire(sandbox.task_limits));
    let alone = || File::options().read(true).custom_flags(libc::O_EXCL).open(machine::VOLUME_DEVICE).ok();
    machine::wait_for("the unmounted volume", alone)?.sync_all()?;
    reply.ok().context("the rehearsal failed")?
}

/// Its mounts and its root go with the thread.
fn start(sandbox: &Prepare, group: &Group, wire: &mut Wire) -> Result<Reply> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    machine::enter(sandbox)?;
    network::prepare(sandbox);
    take_reserve(Path::new(STATE_DIR));
    let reply = Workdir::open(sandbox)?.edit(Edit::Seed, wire)?;

    // Only the shell runs: any other program would cost each guest 3 MiB, and might never be used.
    let exec = Exec { script: "echo; (echo) >list".into(), ..Exec::default() };
    let mut command = shell::command(&exec, sandbox, group)?;
    let mut output = exec::pipe_output(command.stdin(Stdio::null()))?;
    // The agent reaps it.
    drop((command.spawn()?, command));
    std::io::copy(&mut output, &mut std::io::sink())?;
    while group.is_populated() {
        std::thread::yield_now();
    }
    Ok(reply)
}
