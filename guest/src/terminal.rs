//! A shell on a pseudo-terminal.

use std::fs::{File, Permissions};
use std::os::fd::FromRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::ptr::without_provenance_mut;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use berm_protocol::agent::{Exec, Exit, Input, Prepare, Reply, TerminalSize};
use berm_protocol::link::{Channel, MAX_PAYLOAD_BYTES, TERMINAL_LIMIT};
use berm_sandbox_os::sys::ioctl;
use futures::{SinkExt, StreamExt};
use rustix::termios::{InputModes, OptionalActions, tcgetattr, tcsetattr};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use crate::async_file::AsyncFile;
use crate::cgroup::Cgroup;
use crate::reaper::Reaper;
use crate::shell;

static TERMINAL_PERMITS: Semaphore = Semaphore::const_new(TERMINAL_LIMIT);
/// The most output that is read after the shell exits, in case a background process keeps printing. This is
/// far more than the kernel buffers.
const LAST_OUTPUT_BYTES: u64 = 512 << 10;

/// The terminal hangs up if a program leaves this much input unread for [`BACKLOG_LIMIT`], because a hang-up
/// from the client would be stuck behind that input.
const BACKLOG_BYTES: usize = 1 << 20;
const BACKLOG_LIMIT: Duration = Duration::from_secs(30);

/// Closing the channel hangs up, as closing a terminal's window does.
pub async fn run(
    exec: Exec,
    size: TerminalSize,
    sandbox: &Prepare,
    reaper: &Reaper,
    mut channel: Channel,
) -> Result<()> {
    let permit = TERMINAL_PERMITS.try_acquire();
    let cgroup = Cgroup::create()?;
    let started = match &permit {
        Ok(_) => start(&exec, size, sandbox, &cgroup, reaper),
        Err(_) => Err(anyhow!("too many terminals are open")),
    };
    tokio::spawn(cgroup.remove_when_empty(sandbox.task_limits));
    match started {
        Ok((master, code)) => {
            channel.send(&Reply::Ready).await?;
            relay(master, code, Channel::new(channel)).await
        }
        Err(error) => channel.send(&Reply::from(error)).await,
    }
}

/// Returns the master side of the pseudo-terminal, and a receiver for the shell's exit code.
fn start(
    exec: &Exec,
    size: TerminalSize,
    sandbox: &Prepare,
    cgroup: &Cgroup,
    reaper: &Reaper,
) -> Result<(File, oneshot::Receiver<u8>)> {
    let master = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?;
    let mut unlocked = 0i32;
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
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
    let mut command = shell::command(exec, sandbox, cgroup)?;
    command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
    let (_, code) = reaper.spawn(command).context("start the shell")?;
    Ok((master, code))
}

fn resize(master: &File, TerminalSize { columns, rows }: TerminalSize) -> Result<()> {
    let mut size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCSWINSZ reads a `winsize`.
    unsafe { ioctl(master, libc::TIOCSWINSZ as _, &raw mut size) }?;
    Ok(())
}

/// Copies input and output between the channel and the pseudo-terminal until the client hangs up.
async fn relay(master: File, mut code: oneshot::Receiver<u8>, channel: Channel) -> Result<()> {
    let (mut replies, mut inputs) = channel.halves();
    let (mut pty_reader, mut pty_writer) = tokio::io::split(AsyncFile::new(master.try_clone()?)?);
    let (mut backlog_writer, mut backlog_reader) = tokio::io::duplex(BACKLOG_BYTES);
    let write_input = async {
        tokio::io::copy(&mut backlog_reader, &mut pty_writer).await.ok();
        // Once the terminal takes no more input, discard the rest.
        tokio::io::copy(&mut backlog_reader, &mut tokio::io::sink()).await
    };
    let receive_input = async {
        while let Some(input) = inputs.next().await {
            match input? {
                Input::Data(bytes) => timeout(BACKLOG_LIMIT, backlog_writer.write_all(&bytes)).await??,
                Input::Resize(size) => resize(&master, size)?,
                _ => break,
            }
        }
        Ok(())
    };
    let send_output = async {
        let mut buffer = vec![0; MAX_PAYLOAD_BYTES];
        let code = loop {
            tokio::select! {
                biased;
                code = &mut code => break code?,
                Ok(length @ 1..) = pty_reader.read(&mut buffer) => {
                    replies.send(Reply::Output(buffer[..length].to_vec().into())).await?;
                }
            }
        };
        // A direct read also gets output that is still passing through the kernel, which polling may miss.
        let mut last = Vec::new();
        std::io::Read::read_to_end(&mut std::io::Read::take(&master, LAST_OUTPUT_BYTES), &mut last).ok();
        replies.send(Reply::Output(last.into())).await?;
        replies.send(Reply::Exit(Exit::Code(code, None))).await?;
        replies.close().await?;
        // The client hangs up once it has read everything.
        std::future::pending().await
    };
    tokio::select! {
        result = receive_input => result,
        result = send_output => result,
        Err(error) = write_input => Err(error.into()),
    }
}
