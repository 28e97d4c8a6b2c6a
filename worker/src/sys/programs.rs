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
pub fn spawn_tied(mut command: Command, signal: Signal) -> io::Result<Child> {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    // The kernel ties the signal to the thread that forked, and tokio's threads come and go.
    static PARENT_THREAD: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (orders, incoming) = mpsc::channel::<Order>();
        std::thread::spawn(|| {
            incoming.into_iter().for_each(|(mut command, child)| drop(child.send(command.spawn())))
        });
        orders
    });
    let parent = getpid();
    let tie = move || {
        set_parent_process_death_signal(Some(signal))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.process_group(0).pre_exec(tie) };
    let (sender, child) = mpsc::channel();
    PARENT_THREAD.send((command, sender)).ok();
    child.recv().map_err(io::Error::other)?
}
