//! Runs one process: its output, its limits, and the end of all that it started.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use berm_guest::link::Channel;
use berm_guest::protocol::{Exec, Exit, IMAGE_ENV, Input, Limit, Prepare, Reply, SHELLS};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::oneshot;
use tokio::time::{Instant, interval_at, sleep};

use crate::children::Children;
use crate::groups::{self, CHECK_EVERY, Group};

/// Nobody is there to answer, so nothing should page or prompt.
const BASE_ENV: [(&str, &str); 8] = [
    ("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"),
    ("LANG", "C.UTF-8"),
    ("TERM", "dumb"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("DEBIAN_FRONTEND", "noninteractive"),
];
const KILLED: u8 = 128 + 9;

pub async fn run(exec: Exec, sandbox: &Prepare, children: &Children, channel: &mut Channel) -> Result<Exit> {
    let mut stdin = Vec::new();
    while exec.takes_input
        && let Input::Data(piece) = channel.receive().await?
    {
        stdin.extend(piece);
    }
    crate::files::ensure_workdir(sandbox).context("create the working folder")?;
    exec.folder.iter().try_for_each(std::fs::create_dir_all).context("create the Session's folder")?;
    exec.file
        .iter()
        .try_for_each(|(path, content)| std::fs::write(path, content))
        .context("write the MCP file")?;
    let cwd = Path::new(&sandbox.workdir).join(&exec.cwd);
    ensure!(cwd.is_dir(), "the folder {} does not exist", cwd.display());

    let group = Group::create()?;
    let result = async {
        let oom_kills = groups::oom_kills();
        let (mut output, code) = start(&exec, stdin, sandbox, &cwd, &group, children)?;
        let mut exit = supervise(&exec, &group, code, &mut output, channel).await;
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
    tokio::spawn(group.retire());
    result
}

fn start(
    exec: &Exec,
    input: Vec<u8>,
    sandbox: &Prepare,
    cwd: &Path,
    group: &Group,
    children: &Children,
) -> Result<(Output, oneshot::Receiver<u8>)> {
    let shell = SHELLS
        .into_iter()
        .find(|shell| Path::new(shell).is_file())
        .context("the image has neither bash nor /bin/sh")?;
    let image_env = std::fs::read_to_string(IMAGE_ENV).unwrap_or_default();
    let user = &sandbox.user;
    let (reader, writer) = io::pipe()?;
    // So that the user can open /dev/stdout.
    fchown(&writer, Some(user.id), Some(user.id))?;

    let mut command = Command::new(shell);
    command
        .arg0(shell.rsplit('/').next().unwrap_or(shell))
        .args(["-c", "--", &exec.script])
        .current_dir(cwd)
        .env_clear()
        .envs(BASE_ENV);
    command.env("HOME", &user.home).env("USER", &user.name);
    command
        .envs(image_env.split('\0').filter_map(|variable| variable.split_once('=')))
        .envs(exec.env.iter().cloned());
    command.stdin(if input.is_empty() { Stdio::null() } else { Stdio::piped() });
    command.stdout(writer.try_clone()?).stderr(writer);
    let (entrance, id) = (group.entrance()?, user.id);
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(move || confine(&entrance, id)) };

    let (child, code) = children.spawn(command).with_context(|| format!("start {shell}"))?;
    if let Some(stdin) = child.stdin {
        let mut stdin = pipe::Sender::from_owned_fd(stdin.into())?;
        tokio::spawn(async move { stdin.write_all(&input).await });
    }
    let pipe = pipe::Receiver::from_owned_fd(OwnedFd::from(reader))?;
    Ok((Output { pipe, buffer: vec![0; 64 << 10], room: exec.output_limit }, code))
}

/// Runs in the child, between fork and exec.
fn confine(entrance: &File, id: u32) -> io::Result<()> {
    rustix::io::write(entrance, b"0")?;
    // Without a terminal, a prompt on /dev/tty fails instead of waiting.
    rustix::process::setsid()?;
    // The agent's priority must not be inherited, and the OOM killer must prefer any command to it.
    rustix::process::setpriority_process(None, 0)?;
    if let Ok(score) =
        rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
    {
        rustix::io::write(score, b"500")?;
    }
    if id != 0 {
        rustix::thread::set_no_new_privs(true)?;
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_gid(Gid::from_raw(id))?;
        rustix::thread::set_thread_uid(Uid::from_raw(id))?;
    }
    Ok(())
}

async fn supervise(
    exec: &Exec,
    group: &Group,
    mut code: oneshot::Receiver<u8>,
    output: &mut Output,
    channel: &mut Channel,
) -> Result<Exit> {
    let deadline = Instant::now() + exec.timeout;
    let mut timeout = std::pin::pin!(tokio::time::sleep_until(deadline));
    let mut check = interval_at(Instant::now() + CHECK_EVERY, CHECK_EVERY);
    let mut open = true;
    let code = loop {
        tokio::select! {
            biased;
            code = &mut code => break code?,
            _ = channel.receive::<Input>() => return Ok(Exit::Killed),
            () = &mut timeout => return Ok(Exit::TimedOut),
            _ = check.tick() => if group.over_limit() {
                return Ok(Exit::Code(KILLED, Some(Limit::Tasks)));
            },
            length = output.pipe.read(&mut output.buffer), if open => match length? {
                0 => open = false,
                length => output.forward(length, channel).await?,
            },
        }
    };

    // The usual fork bomb puts itself in the background, and its shell exits at once with
    // success. So wait for as long as what is left keeps multiplying.
    let (mut before, mut now) = (0, group.tasks());
    while now > before && Instant::now() < deadline {
        sleep(CHECK_EVERY).await;
        if group.over_limit() {
            return Ok(Exit::Code(KILLED, Some(Limit::Tasks)));
        }
        (before, now) = (now, group.tasks());
    }
    Ok(Exit::Code(code, None))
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
