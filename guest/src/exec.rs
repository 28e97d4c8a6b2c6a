//! Runs one command: forwards its output, enforces its limits, and kills its descendants if it is cut short.

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Exit, Input, Limit, Prepare, Reply, TaskLimits};
use berm_protocol::link::Channel;
use rustix::fs::{Mode, fchmod};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;
use tokio::time::{Instant, interval_at, sleep_until};

use crate::cgroup::{self, CHECK_INTERVAL, Cgroup};
use crate::reaper::Reaper;
use crate::shell;

const SIGKILL_EXIT_CODE: u8 = 128 + 9;
/// Between two fork bomb checks, background processes get about the time of this many forks to multiply.
const FORKS_PER_CHECK: u32 = 20;
/// The longest interval between two fork bomb checks.
const SLOWEST_CHECK: Duration = Duration::from_secs(5);
/// A command counts as timed out if its background processes have gained more threads than this and are still
/// forking at the deadline.
const RUNAWAY_TASKS: usize = 64;
/// Forking counts as stopped once the thread count has been the same for this many checks.
const STEADY_CHECKS: usize = 5;

pub async fn run(exec: Exec, sandbox: &Prepare, reaper: &Reaper, channel: &mut Channel) -> Result<Exit> {
    let mut stdin = Vec::new();
    while exec.takes_input
        && let Input::Data(piece) = channel.receive().await?
    {
        stdin.extend(piece);
    }
    if let Some(folder) = &exec.folder {
        tokio::fs::create_dir_all(folder).await.context("create the Session's folder")?;
    }
    if let Some((path, content)) = &exec.file {
        std::fs::write(path, content).context("write the MCP file")?;
    }

    let cgroup = Cgroup::create()?;
    let result = async {
        let oom_kills_before = cgroup::oom_kills();
        let cpu_time_before = thread_cpu_time();
        let (mut output, code) = start(&exec, stdin, sandbox, &cgroup, reaper)?;
        // On an emulated CPU a single fork can outlast `CHECK_INTERVAL`, so scale by the measured cost.
        let fork_cost = thread_cpu_time() - cpu_time_before;
        let runaway_interval = (FORKS_PER_CHECK * fork_cost).clamp(CHECK_INTERVAL, SLOWEST_CHECK);
        let mut exit =
            supervise(&exec, &cgroup, sandbox.task_limits, runaway_interval, code, &mut output, channel)
                .await;
        if !matches!(exit, Ok(Exit::Code(_, None))) {
            cgroup.kill().await;
        }
        output.finish(channel).await?;
        // A command that failed during an OOM kill is reported as out of memory.
        if let Ok(Exit::Code(1.., limit @ None)) = &mut exit
            && cgroup::oom_kills() > oom_kills_before
        {
            *limit = Some(Limit::Memory);
        }
        exit
    }
    .await;
    tokio::spawn(cgroup.remove_when_empty(sandbox.task_limits));
    result
}

/// The CPU time of this thread, which unlike wall time does not grow with other load.
fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Redirects standard output and standard error into one pipe, and returns its read end.
pub fn pipe_output(command: &mut Command) -> io::Result<PipeReader> {
    let (reader, writer) = io::pipe()?;
    open_to_all_users(&writer)?;
    command.stdout(writer.try_clone()?).stderr(writer);
    Ok(reader)
}

/// Lets a program open its own /dev/stdin or /dev/stderr, whichever user it has changed to. The pipe
/// has no other name, so this lets no other process in.
fn open_to_all_users(pipe: impl AsFd) -> io::Result<()> {
    Ok(fchmod(pipe, Mode::from(0o666))?)
}

/// Starts the shell. Returns its output, and a receiver for its exit code.
fn start(
    exec: &Exec,
    input: Vec<u8>,
    sandbox: &Prepare,
    cgroup: &Cgroup,
    reaper: &Reaper,
) -> Result<(Output, oneshot::Receiver<u8>)> {
    let mut command = shell::command(exec, sandbox, cgroup)?;
    command.stdin(if input.is_empty() { Stdio::null() } else { Stdio::piped() });
    let reader = pipe_output(&mut command)?;
    let (child, code) = reaper.spawn(command).context("start the shell")?;
    if let Some(stdin) = child.stdin {
        open_to_all_users(&stdin)?;
        let mut stdin = pipe::Sender::from_owned_fd(stdin.into())?;
        tokio::spawn(async move { stdin.write_all(&input).await });
    }
    let pipe = pipe::Receiver::from_owned_fd(reader.into())?;
    Ok((Output { pipe, buffer: vec![0; 64 << 10], bytes_left: exec.output_limit }, code))
}

/// Forwards output until the command exits, times out, passes a limit or is killed by the worker.
async fn supervise(
    exec: &Exec,
    cgroup: &Cgroup,
    limits: TaskLimits,
    runaway_interval: Duration,
    mut code: oneshot::Receiver<u8>,
    output: &mut Output,
    channel: &mut Channel,
) -> Result<Exit> {
    let deadline = Instant::now() + exec.timeout;
    let mut timeout = std::pin::pin!(sleep_until(deadline));
    let mut check = interval_at(Instant::now() + CHECK_INTERVAL, CHECK_INTERVAL);
    let mut pipe_is_open = true;
    let code = loop {
        tokio::select! {
            biased;
            code = &mut code => break code?,
            _ = channel.receive::<Input>() => return Ok(Exit::Killed),
            () = &mut timeout => return Ok(Exit::TimedOut),
            _ = check.tick() => if cgroup.is_over_limit(limits) {
                return Ok(Exit::Code(SIGKILL_EXIT_CODE, Some(Limit::Tasks)));
            },
            length = output.pipe.read(&mut output.buffer), if pipe_is_open => match length? {
                0 => pipe_is_open = false,
                length => output.forward(length, channel).await?,
            },
        }
    };

    Ok(tokio::select! {
        biased;
        failure = detect_fork_bomb(cgroup, limits, runaway_interval, deadline) => {
            failure.unwrap_or(Exit::Code(code, None))
        }
        _ = channel.receive::<Input>() => Exit::Killed,
    })
}

/// Watches a finished command's background processes for as long as they keep multiplying, because the usual
/// fork bomb puts itself in the background and its shell exits at once with success. Returns the exit to
/// report instead of the shell's, if any.
async fn detect_fork_bomb(
    cgroup: &Cgroup,
    limits: TaskLimits,
    runaway_interval: Duration,
    deadline: Instant,
) -> Option<Exit> {
    let mut counts = Vec::new();
    let mut peak = 0;
    let mut checks_left = 0;
    loop {
        let tasks = cgroup.thread_count();
        counts.push(tasks);
        if tasks > peak {
            peak = tasks;
            // A large count fluctuates as it grows, so it gets more checks in which to pass its peak.
            checks_left = 1 + tasks / 16;
        }
        if tasks > 0 && cgroup.is_over_limit(limits) {
            return Some(Exit::Code(SIGKILL_EXIT_CODE, Some(Limit::Tasks)));
        } else if tasks == 0 || checks_left == 0 {
            return None;
        } else if Instant::now() >= deadline {
            let is_steady = counts.iter().rev().take(STEADY_CHECKS).all(|count| *count == tasks);
            return (tasks > counts[0] + RUNAWAY_TASKS && !is_steady).then_some(Exit::TimedOut);
        }
        checks_left -= 1;
        sleep_until(deadline.min(Instant::now() + runaway_interval)).await;
    }
}

struct Output {
    pipe: pipe::Receiver,
    buffer: Vec<u8>,
    /// How many more bytes the worker wants.
    bytes_left: usize,
}

impl Output {
    /// Sends the first `length` bytes of the buffer, up to the output limit.
    async fn forward(&mut self, length: usize, channel: &mut Channel) -> Result<()> {
        let wanted = length.min(self.bytes_left);
        self.bytes_left -= wanted;
        if wanted > 0 {
            channel.send(&Reply::Output(self.buffer[..wanted].to_vec().into())).await?;
        }
        Ok(())
    }

    /// Forwards what is already in the pipe. Background processes may hold the pipe open and would die of
    /// SIGPIPE if it closed, so their later output is read and discarded.
    async fn finish(mut self, channel: &mut Channel) -> Result<()> {
        let mut pending = rustix::io::ioctl_fionread(&self.pipe)? as usize;
        while pending > 0 {
            let Ok(length @ 1..) = rustix::io::read(&self.pipe, &mut self.buffer[..]) else { break };
            self.forward(length, channel).await?;
            pending = pending.saturating_sub(length);
        }
        tokio::spawn(async move { while let Ok(1..) = self.pipe.read(&mut self.buffer).await {} });
        Ok(())
    }
}
