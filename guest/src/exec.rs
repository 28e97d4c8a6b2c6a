//! Runs one process: its output, its limits, and the end of all that it started.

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

use crate::children::Children;
use crate::groups::{self, CHECK_EVERY, Group};
use crate::shell;

const KILLED: u8 = 128 + 9;
/// What a command leaves behind has the time of this many forks to show that it multiplies.
const FORKS_PER_CHECK: u32 = 20;
const SLOWEST_CHECK: Duration = Duration::from_secs(5);
/// If it has gained more tasks than this and still forks at the timeout, the command has not ended.
const RUNAWAY_TASKS: usize = 64;
const STEADY_CHECKS: usize = 5;

pub async fn run(exec: Exec, sandbox: &Prepare, children: &Children, channel: &mut Channel) -> Result<Exit> {
    let mut stdin = Vec::new();
    while exec.takes_input
        && let Input::Data(piece) = channel.receive().await?
    {
        stdin.extend(piece);
    }
    if let Some(folder) = &exec.folder {
        tokio::fs::create_dir_all(folder).await.context("create the Session's folder")?;
    }
    exec.file
        .iter()
        .try_for_each(|(path, content)| std::fs::write(path, content))
        .context("write the MCP file")?;

    let group = Group::create()?;
    let result = async {
        let (oom_kills, began) = (groups::oom_kills(), cpu_time());
        let (mut output, code) = start(&exec, stdin, sandbox, &group, children)?;
        // On an emulated CPU a single fork can outlast a check.
        let pace = (FORKS_PER_CHECK * (cpu_time() - began)).clamp(CHECK_EVERY, SLOWEST_CHECK);
        let mut exit = supervise(&exec, &group, sandbox.task_limits, pace, code, &mut output, channel).await;
        if !matches!(exit, Ok(Exit::Code(_, None))) {
            group.kill().await;
        }
        output.finish(channel).await?;
        if let Ok(Exit::Code(1.., limit @ None)) = &mut exit
            && groups::oom_kills() > oom_kills
        {
            *limit = Some(Limit::Memory);
        }
        exit
    }
    .await;
    tokio::spawn(group.retire(sandbox.task_limits));
    result
}

/// That of this thread, which other load does not stretch.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Leads both output streams into one pipe.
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

fn start(
    exec: &Exec,
    input: Vec<u8>,
    sandbox: &Prepare,
    group: &Group,
    children: &Children,
) -> Result<(Output, oneshot::Receiver<u8>)> {
    let mut command = shell::command(exec, sandbox, group)?;
    command.stdin(if input.is_empty() { Stdio::null() } else { Stdio::piped() });
    let reader = pipe_output(&mut command)?;
    let (child, code) = children.spawn(command).context("start the shell")?;
    if let Some(stdin) = child.stdin {
        open_to_all_users(&stdin)?;
        let mut stdin = pipe::Sender::from_owned_fd(stdin.into())?;
        tokio::spawn(async move { stdin.write_all(&input).await });
    }
    let pipe = pipe::Receiver::from_owned_fd(reader.into())?;
    Ok((Output { pipe, buffer: vec![0; 64 << 10], room: exec.output_limit }, code))
}

async fn supervise(
    exec: &Exec,
    group: &Group,
    limits: TaskLimits,
    pace: Duration,
    mut code: oneshot::Receiver<u8>,
    output: &mut Output,
    channel: &mut Channel,
) -> Result<Exit> {
    let deadline = Instant::now() + exec.timeout;
    let mut timeout = std::pin::pin!(sleep_until(deadline));
    let mut check = interval_at(Instant::now() + CHECK_EVERY, CHECK_EVERY);
    let mut open = true;
    let code = loop {
        tokio::select! {
            biased;
            code = &mut code => break code?,
            _ = channel.receive::<Input>() => return Ok(Exit::Killed),
            () = &mut timeout => return Ok(Exit::TimedOut),
            _ = check.tick() => if group.over_limit(limits) {
                return Ok(Exit::Code(KILLED, Some(Limit::Tasks)));
            },
            length = output.pipe.read(&mut output.buffer), if open => match length? {
                0 => open = false,
                length => output.forward(length, channel).await?,
            },
        }
    };

    Ok(tokio::select! {
        biased;
        failure = await_runaway(group, limits, pace, deadline) => failure.unwrap_or(Exit::Code(code, None)),
        _ = channel.receive::<Input>() => Exit::Killed,
    })
}

/// The usual fork bomb puts itself in the background, and its shell exits at once with success. So
/// this waits for as long as what is left keeps multiplying.
async fn await_runaway(group: &Group, limits: TaskLimits, pace: Duration, deadline: Instant) -> Option<Exit> {
    let (mut counts, mut peak, mut checks_left) = (Vec::new(), 0, 0);
    loop {
        let tasks = group.tasks();
        counts.push(tasks);
        if tasks > peak {
            // A large count wavers on its way up, so it has longer to pass its peak.
            (peak, checks_left) = (tasks, 1 + tasks / 16);
        }
        if tasks > 0 && group.over_limit(limits) {
            return Some(Exit::Code(KILLED, Some(Limit::Tasks)));
        } else if tasks == 0 || checks_left == 0 {
            return None;
        } else if Instant::now() >= deadline {
            let is_steady = counts.iter().rev().take(STEADY_CHECKS).all(|count| *count == tasks);
            return (tasks > counts[0] + RUNAWAY_TASKS && !is_steady).then_some(Exit::TimedOut);
        }
        checks_left -= 1;
        sleep_until(deadline.min(Instant::now() + pace)).await;
    }
}

struct Output {
    pipe: pipe::Receiver,
    buffer: Vec<u8>,
    /// How many more bytes the worker wants.
    room: usize,
}

impl Output {
    async fn forward(&mut self, length: usize, channel: &mut Channel) -> Result<()> {
        let wanted = length.min(self.room);
        self.room -= wanted;
        if wanted > 0 {
            channel.send(&Reply::Output(self.buffer[..wanted].to_vec().into())).await?;
        }
        Ok(())
    }

    /// Forwards what is in the pipe now. Background processes may hold it open and would die of
    /// SIGPIPE if it closed, so their later output is read and dropped.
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
