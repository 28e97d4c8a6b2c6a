//! The process of a virtual machine monitor: its files, its console and its end.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use command_fds::{CommandFdExt, FdMapping};
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use crate::sys::programs;

/// How much of the console is kept, and the most that is read in a [`CONSOLE_PAUSE`].
const CONSOLE_BYTES: usize = 4096;
const CONSOLE_PAUSE: Duration = Duration::from_millis(20);

/// A VMM about to start. It is handed its files as descriptors, so every VMM sees the same paths
/// and a snapshot fits them all.
pub struct Launcher {
    pub command: Command,
    descriptors: Vec<FdMapping>,
}

impl Launcher {
    pub fn new(program: &Path) -> Self {
        let mut command = Command::new(program);
        command.env_clear().current_dir("/");
        Self { command, descriptors: Vec::new() }
    }

    /// Returns the descriptor's number in the VMM.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> i32 {
        let child_fd = 10 + self.descriptors.len() as i32;
        self.descriptors.push(FdMapping { parent_fd: descriptor.into(), child_fd });
        child_fd
    }

    /// Returns the path under which the VMM finds the file.
    pub fn share(&mut self, path: &Path) -> Result<String> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(format!("/proc/self/fd/{}", self.pass(file)))
    }

    pub fn spawn(mut self) -> Result<Vmm> {
        let (reader, writer) = std::io::pipe()?;
        self.command
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .fd_mappings(self.descriptors)?;
        let console = Console::follow(reader)?;
        let process =
            block_in_place(|| programs::spawn_tied(self.command, Signal::KILL)).context("start the VMM")?;
        Ok(Vmm { process, console })
    }
}

/// Dropping it kills the process and waits for it.
pub struct Vmm {
    process: Child,
    pub console: Console,
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.process.kill().ok();
        block_in_place(|| self.process.wait().ok());
    }
}

/// The end of what a guest and its runtime print.
pub struct Console(watch::Receiver<VecDeque<u8>>);

impl Console {
    pub fn follow(reader: std::io::PipeReader) -> Result<Self> {
        let mut pipe = pipe::Receiver::from_owned_fd(reader.into())?;
        let (sender, receiver) = watch::channel(VecDeque::new());
        tokio::spawn(async move {
            let mut buffer = [0; CONSOLE_BYTES];
            while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
                sender.send_modify(|tail| {
                    tail.extend(&buffer[..length]);
                    tail.drain(..tail.len().saturating_sub(CONSOLE_BYTES));
                });
                sleep(CONSOLE_PAUSE).await;
            }
        });
        Ok(Self(receiver))
    }

    /// Waits until one of `phrases` shows, and returns it; `None` if the console closes first.
    pub async fn shows<'a>(&self, phrases: &[&'a str]) -> Option<&'a str> {
        let found = |tail: &VecDeque<u8>| phrases.iter().copied().find(|phrase| text(tail).contains(phrase));
        let mut receiver = self.0.clone();
        receiver.wait_for(|tail| found(tail).is_some()).await.ok().and_then(|tail| found(&tail))
    }

    /// The last lines, less the kernel's, whose panic only says that the agent has exited.
    pub async fn last_words(&self) -> String {
        timeout(10 * CONSOLE_PAUSE, self.shows(&[])).await.ok();
        let text = text(&self.0.borrow());
        let (kernel, others): (Vec<_>, Vec<_>) = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .partition(|line| line.starts_with('['));
        let lines = if others.is_empty() { kernel } else { others };
        lines[lines.len().saturating_sub(5)..].join(" ")
    }

    /// Adds the last words to an error.
    pub async fn explain<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Ok(value) => Ok(value),
            Err(error) => Err(anyhow::anyhow!("{error:#} ({})", self.last_words().await)),
        }
    }
}

fn text(tail: &VecDeque<u8>) -> String {
    String::from_utf8_lossy(&Vec::from(tail.clone())).into_owned()
}
