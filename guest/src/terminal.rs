//! A shell on a pseudo-terminal.

use std::fs::{File, Permissions};
use std::os::fd::FromRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::ptr::without_provenance_mut;
use std::time::Duration;

use anyhow::{Context, Result};
use berm_protocol::agent::{Exec, Exit, Input, Prepare, Reply, Size};
use berm_protocol::link::{Channel, PIECE_BYTES, TERMINAL_LIMIT};
use berm_sandbox_os::sys::ioctl;
use futures::{SinkExt, StreamExt};
use rustix::termios::{InputModes, OptionalActions, tcgetattr, tcsetattr};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use crate::children::Children;
use crate::groups::Group;
use crate::port::Port;
use crate::shell;

static PLACES: Semaphore = Semaphore::const_new(TERMINAL_LIMIT);
/// Far more than the kernel holds. It ends the reading if a background process keeps printing.
const LAST_OUTPUT_BYTES: u64 = 512 << 10;

/// A program that leaves this much input unread for this long is hung up, because the client's own
/// hanging up could not get past that input.
const BACKLOG_BYTES: usize = 1 << 20;
const BACKLOG_LIMIT: Duration = Duration::from_secs(30);

/// Closing the channel hangs up, as closing a terminal's window does.
pub async fn run(
    exec: Exec,
    size: Size,
    sandbox: &Prepare,
    children: &Children,
    mut channel: Channel,
) -> Result<()> {
    let (place, group) = (PLACES.try_acquire(), Group::create()?);
    let started = place
        .as_ref()
        .ok()
        .context("too many terminals are open")
        .and_then(|_| start(&exec, size, sandbox, &group, children));
    tokio::spawn(group.retire(sandbox.task_limits));
    match started {
        Ok((master, code)) => {
            channel.send(&Reply::Ready).await?;
            converse(master, code, Channel::new(channel)).await
        }
        Err(error) => channel.send(&Reply::from(error)).await,
    }
}

fn start(
    exec: &Exec,
    size: Size,
    sandbox: &Prepare,
    group: &Group,
    children: &Children,
) -> Result<(File, oneshot::Receiver<u8>)> {
    let master = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?;
    let (mut unlocked, flags) = (0i32, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
    // SAFETY: TIOCSPTLCK reads an int. TIOCGPTPEER takes flags, and returns a new descriptor.
    let slave = unsafe {
        ioctl(&master, libc::TIOCSPTLCK as _, &raw mut unlocked)?;
        File::from_raw_fd(ioctl(
            &master,
            libc::TIOCGPTPEER as _,
            without_provenance_mut::<()>(flags as usize),
        )?)
    };
    resize(&master, size)?;
    // So that Backspace erases a whole character, and not its last byte.
    let mut modes = tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&slave, OptionalActions::Now, &modes)?;
    // So that a program that has changed its user can open /dev/stderr.
    slave.set_permissions(Permissions::from_mode(0o622))?;
    let mut command = shell::command(exec, sandbox, group)?;
    command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
    Ok((master, children.spawn(command).context("start the shell")?.1))
}

fn resize(master: &File, Size { columns, rows }: Size) -> Result<()> {
    let mut size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCSWINSZ reads a `winsize`.
    unsafe { ioctl(master, libc::TIOCSWINSZ as _, &raw mut size) }?;
    Ok(())
}

async fn converse(master: File, mut code: oneshot::Receiver<u8>, channel: Channel) -> Result<()> {
    let ((mut replies, mut inputs), (mut screen, mut keyboard)) =
        (channel.halves(), tokio::io::split(Port::new(master.try_clone()?)?));
    let (mut backlog, mut unread) = tokio::io::duplex(BACKLOG_BYTES);
    let feeding = async {
        tokio::io::copy(&mut unread, &mut keyboard).await.ok();
        tokio::io::copy(&mut unread, &mut tokio::io::sink()).await
    };
    let typing = async {
        while let Some(input) = inputs.next().await {
            match input? {
                Input::Data(bytes) => timeout(BACKLOG_LIMIT, backlog.write_all(&bytes)).await??,
                Input::Resize(size) => resize(&master, size)?,
                _ => break,
            }
        }
        Ok(())
    };
    let printing = async {
        let mut buffer = vec![0; PIECE_BYTES];
        let code = loop {
            tokio::select! {
                biased;
                code = &mut code => break code?,
                Ok(length @ 1..) = screen.read(&mut buffer) => replies.send(Reply::Output(buffer[..length].to_vec().into())).await?,
            }
        };
        // A read takes what is still on its way through the kernel, which the poll may not show yet.
        let mut last = Vec::new();
        std::io::Read::read_to_end(&mut std::io::Read::take(&master, LAST_OUTPUT_BYTES), &mut last).ok();
        replies.send(Reply::Output(last.into())).await?;
        replies.send(Reply::Exit(Exit::Code(code, None))).await?;
        replies.close().await?;
        // The other side hangs up once it has read everything.
        std::future::pending().await
    };
    tokio::select! {
        typed = typing => typed,
        printed = printing => printed,
        Err(error) = feeding => Err(error.into()),
    }
}
