//! Finding and running the host's programs.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Looks on `PATH`, and in the `sbin` folders that an ordinary user's `PATH` leaves out.
pub fn locate(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|candidate| candidate.is_file())
}

/// As [`locate`], with an error that names the package to install.
pub fn find(program: &str, package: &str) -> Result<PathBuf> {
    locate(program)
        .with_context(|| format!("{program} is not installed; install the package {package}, or run ops/up"))
}

/// Runs a program to its end, and returns what it printed.
pub async fn output(command: &mut tokio::process::Command) -> Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Starts a child that gets `signal` when this process dies, and no signals from the terminal.
pub fn spawn_with_death_signal(mut command: Command, signal: Signal) -> io::Result<Child> {
    struct SpawnRequest {
        command: Command,
        reply: mpsc::Sender<io::Result<Child>>,
    }
    // The kernel sends the signal when the forking thread ends, and tokio's threads come and go. So one
    // permanent thread spawns every child.
    static PARENT_THREAD: LazyLock<mpsc::Sender<SpawnRequest>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel();
        std::thread::spawn(|| {
            for SpawnRequest { mut command, reply } in requests {
                reply.send(command.spawn()).ok();
            }
        });
        sender
    });
    let parent = getpid();
    let set_death_signal = move || {
        set_parent_process_death_signal(Some(signal))?;
        // The parent may have died before the signal was set.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.process_group(0).pre_exec(set_death_signal) };
    let (sender, child) = mpsc::channel();
    PARENT_THREAD.send(SpawnRequest { command, reply: sender }).ok();
    child.recv().map_err(io::Error::other)?
}
