//! One process, with its cgroup, its input, its buffered output and its exit.

use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use berm_protocol::agent::processes::{Ending, Stream};
use berm_protocol::agent::{Exec, Exit, Prepare, TerminalSize};
use berm_protocol::masking::Masker;
use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, oneshot, watch};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::monitor::{Monitor, killed};
use super::output::{BothStreams, OutputBuffer, OutputReader, Retention};
use super::streams::{self, OutputCopier, StreamEnds, Streams};
use crate::async_file::AsyncFile;
use crate::cgroup::{self, Cgroup};
use crate::reaper::Reaper;
use crate::secret_holders;
use crate::shell::{self, Interactivity};
use crate::users::Identity;

/// What to start, and what to do with its output.
pub struct Launch<'a> {
    pub exec: &'a Exec,
    pub streams: Streams,
    pub retention: Retention,
    /// The name and value of each secret to mask in the output.
    pub secrets: &'a [(String, String)],
}

/// Dropping this closes the input, and hangs up a terminal. It does not end the process.
pub struct Process {
    pub pid: u32,
    pub cgroup: Cgroup,
    stdout: OutputBuffer,
    stderr: OutputBuffer,
    /// `None` once the input is closed.
    input: Mutex<Option<AsyncFile>>,
    /// The master side of the pseudo-terminal.
    terminal: Option<File>,
    copiers: Vec<AbortHandle>,
    kill: CancellationToken,
    ending: watch::Receiver<Option<Ending>>,
}

impl Process {
    /// No output is read before the caller next awaits, so a reader that is attached at once misses nothing.
    pub fn start(launch: Launch, sandbox: &Prepare, reaper: &Reaper) -> Result<Self> {
        let cgroup = Cgroup::create()?;
        let started = Self::start_in(cgroup.clone(), launch, sandbox, reaper);
        if started.is_err() {
            tokio::spawn(cgroup.remove_when_empty(sandbox.task_limits));
        }
        started
    }

    fn start_in(cgroup: Cgroup, launch: Launch, sandbox: &Prepare, reaper: &Reaper) -> Result<Self> {
        let Launch { exec, streams, retention, secrets } = launch;
        let oom_kills_at_start = cgroup::oom_kills();
        let cpu_time_before = thread_cpu_time();
        let user = Identity::for_process(exec, sandbox)?;
        let interactivity = match streams {
            Streams::Terminal(_) => Interactivity::Terminal,
            Streams::Merged | Streams::Separate => Interactivity::Unattended,
        };
        let mut command = shell::command(exec, &user, interactivity, sandbox, &cgroup)?;
        let StreamEnds { input, stdout, stderr, terminal } =
            streams.connect(&mut command, exec.takes_input, &user)?;
        let [input, stdout, stderr] = [input, stdout, stderr].map(|end| end.map(AsyncFile::new).transpose());
        let (input, sources) = (input?, [stdout?, stderr?]);
        let program = exec.argv.first().map_or("the shell", String::as_str);
        let (child, child_exit) = reaper.spawn(command).with_context(|| format!("start {program}"))?;
        if exec.has_secrets && !sandbox.is_container {
            secret_holders::add(&cgroup);
        }

        let (ending_sender, ending) = watch::channel(None);
        let mut process = Self {
            pid: child.id(),
            cgroup: cgroup.clone(),
            stdout: OutputBuffer::new(retention),
            stderr: OutputBuffer::new(retention),
            input: Mutex::new(input),
            terminal,
            copiers: Vec::new(),
            kill: CancellationToken::new(),
            ending,
        };
        let monitor = Monitor {
            cgroup,
            limits: sandbox.task_limits,
            deadline: (!exec.timeout.is_zero()).then(|| Instant::now() + exec.timeout),
            fork_cost: thread_cpu_time() - cpu_time_before,
            oom_kills_at_start,
            is_in_container: sandbox.is_container,
            kill: process.kill.clone(),
        };
        let exited = CancellationToken::new();
        let drained_signals = process.start_copiers(sources, secrets, &exited);
        tokio::spawn(async move {
            let ending = monitor.until_ended(child_exit).await;
            exited.cancel();
            for drained in drained_signals {
                drained.await.ok();
            }
            ending_sender.send_replace(Some(ending));
            monitor.cgroup.remove_when_empty(monitor.limits).await;
        });
        Ok(process)
    }

    /// Starts copying standard output and standard error. Returns the `drained` signal of each [`OutputCopier`].
    fn start_copiers(
        &mut self,
        sources: [Option<AsyncFile>; 2],
        secrets: &[(String, String)],
        exited: &CancellationToken,
    ) -> Vec<oneshot::Receiver<()>> {
        let mut drained_signals = Vec::new();
        for (source, buffer) in sources.into_iter().zip([self.stdout.clone(), self.stderr.clone()]) {
            let Some(source) = source else {
                buffer.mark_exit();
                buffer.mark_closed();
                continue;
            };
            let masker = Masker::new(secrets.iter().map(|(name, value)| (name, value)));
            let (drained, signal) = oneshot::channel();
            let copying = tokio::spawn(OutputCopier { source, masker, buffer }.run(exited.clone(), drained));
            self.copiers.push(copying.abort_handle());
            drained_signals.push(signal);
        }
        drained_signals
    }

    pub fn output(&self, stream: Stream, offset: u64) -> OutputReader {
        match stream {
            Stream::Stdout => self.stdout.reader(offset),
            Stream::Stderr => self.stderr.reader(offset),
        }
    }

    pub fn output_from_start(&self) -> BothStreams {
        BothStreams { stdout: self.stdout.reader(0), stderr: self.stderr.reader(0) }
    }

    pub fn output_from_now(&self) -> BothStreams {
        BothStreams { stdout: self.stdout.reader_at_end(), stderr: self.stderr.reader_at_end() }
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// Waits while the process does not read. Removes from `bytes` what has been written, so that a caller
    /// that gives up knows what is left.
    pub async fn write(&self, bytes: &mut &[u8]) -> io::Result<()> {
        let mut input = self.input.lock().await;
        input.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all_buf(bytes).await
    }

    /// A terminal has no end of input. It gets Ctrl-D twice instead: the first flushes an unfinished line.
    pub async fn close_input(&self) {
        if self.terminal.is_some() {
            self.write(&mut b"\x04\x04".as_slice()).await.ok();
        } else {
            self.input.lock().await.take();
        }
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        streams::resize(self.terminal.as_ref().context("the process has no terminal")?, size)
    }

    /// SIGKILL reaches every descendant. Any other signal goes to the process group, as from a terminal.
    pub async fn signal(&self, signal: Signal) {
        if signal == Signal::KILL {
            self.cgroup.kill().await;
        } else if let Some(pid) = Pid::from_raw(self.pid.cast_signed()) {
            match getpgid(Some(pid)) {
                // To the kernel, the agent's group would mean every process.
                Ok(group) if !group.is_init() => kill_process_group(group, signal).ok(),
                _ => kill_process(pid, signal).ok(),
            };
        }
    }

    /// Kills the process and its descendants. Its exit is then [`Exit::Killed`].
    pub fn cancel(&self) {
        self.kill.cancel();
    }

    /// `None` while the process runs.
    pub fn exit(&self) -> Option<Exit> {
        self.ending.borrow().map(|ending| ending.exit)
    }

    /// By the time this resolves, all that the process printed is in its buffers.
    pub async fn until_exit(&self) -> Exit {
        self.until_ended().await.exit
    }

    pub async fn until_ended(&self) -> Ending {
        self.ending.clone().wait_for(Option::is_some).await.ok();
        self.ending.borrow().unwrap_or(killed(Exit::Killed))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A terminal hangs up once every copy of its master side is closed.
        if self.terminal.is_some() {
            self.copiers.iter().for_each(AbortHandle::abort);
        }
    }
}

/// The CPU time of this thread, which unlike wall time does not grow with other load.
fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
