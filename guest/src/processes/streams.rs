//! Connects a new process's standard streams to pipes or to a pseudo-terminal, and copies its output into
//! buffers.

use std::fs::{File, Permissions};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::process::{Command, Stdio};
use std::ptr::without_provenance_mut;

use anyhow::Result;
use berm_protocol::agent::TerminalSize;
use berm_protocol::masking::Masker;
use berm_sandbox_os::sys::ioctl;
use rustix::fs::{Mode, fchmod};
use rustix::termios::{InputModes, OptionalActions, isatty, tcgetattr, tcsetattr};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::output::OutputBuffer;
use crate::async_file::AsyncFile;
use crate::users::Identity;

const READ_BYTES: usize = 64 << 10;
/// The most output that is read from a terminal when its process exits, in case a background process keeps
/// printing. This is far more than the kernel buffers.
const LAST_TERMINAL_BYTES: u64 = 512 << 10;

/// Where a process's standard output and standard error go.
#[derive(Clone, Copy)]
pub enum Streams {
    /// Into one pipe, which keeps their order.
    Merged,
    Separate,
    /// To a pseudo-terminal, which is also the standard input.
    Terminal(TerminalSize),
}

/// The agent's ends of a process's streams.
#[derive(Default)]
pub struct StreamEnds {
    pub input: Option<File>,
    pub stdout: Option<File>,
    pub stderr: Option<File>,
    /// The master side of the pseudo-terminal.
    pub terminal: Option<File>,
}

impl Streams {
    pub fn connect(self, command: &mut Command, takes_input: bool, user: &Identity) -> Result<StreamEnds> {
        let mut ends = StreamEnds::default();
        if let Self::Terminal(size) = self {
            let (master, slave) = open_terminal(size, user)?;
            command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
            ends.input = Some(master.try_clone()?);
            ends.stdout = Some(master.try_clone()?);
            ends.terminal = Some(master);
            return Ok(ends);
        }

        if takes_input {
            let (reader, writer) = open_pipe()?;
            command.stdin(reader);
            ends.input = Some(into_file(writer));
        } else {
            command.stdin(Stdio::null());
        }
        let (reader, writer) = open_pipe()?;
        ends.stdout = Some(into_file(reader));
        if let Self::Separate = self {
            let (reader, writer) = open_pipe()?;
            command.stderr(writer);
            ends.stderr = Some(into_file(reader));
        } else {
            command.stderr(writer.try_clone()?);
        }
        command.stdout(writer);
        Ok(ends)
    }
}

fn into_file(end: impl Into<OwnedFd>) -> File {
    File::from(end.into())
}

/// The mode lets a program open its own /dev/stdin or /dev/stderr, whichever user it has changed to. The pipe
/// has no other name, so this lets no other process in.
pub fn open_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    fchmod(&writer, Mode::from(0o666))?;
    Ok((reader, writer))
}

/// Returns the master side and the slave side.
fn open_terminal(size: TerminalSize, user: &Identity) -> Result<(File, File)> {
    let master = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?;
    let mut unlocked = 0i32;
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: TIOCSPTLCK reads an int. TIOCGPTPEER takes flags, and returns a new descriptor.
    let slave = unsafe {
        ioctl(&master, libc::TIOCSPTLCK as _, &raw mut unlocked)?;
        let flags = without_provenance_mut::<()>(flags as usize);
        File::from_raw_fd(ioctl(&master, libc::TIOCGPTPEER as _, flags)?)
    };
    resize(&master, size)?;
    // So that Backspace erases a whole character, and not its last byte.
    let mut modes = tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&slave, OptionalActions::Now, &modes)?;
    fchown(&slave, Some(user.uid), None)?;
    // So that a program that has changed its user can open /dev/stderr.
    slave.set_permissions(Permissions::from_mode(0o622))?;
    Ok((master, slave))
}

pub fn resize(master: &File, TerminalSize { columns, rows }: TerminalSize) -> Result<()> {
    let mut size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCSWINSZ reads a `winsize`.
    unsafe { ioctl(master, libc::TIOCSWINSZ as _, &raw mut size) }?;
    Ok(())
}

/// Copies one stream into its buffer.
pub struct OutputCopier {
    pub source: AsyncFile,
    pub masker: Masker,
    pub buffer: OutputBuffer,
}

impl OutputCopier {
    /// Signals `drained` once the process has `exited` and all its output is in the buffer. Goes on after
    /// that, because background processes may hold the stream open, and would die of SIGPIPE if it closed.
    pub async fn run(mut self, exited: CancellationToken, drained: oneshot::Sender<()>) {
        let has_closed = exited.run_until_cancelled(self.copy_until_closed()).await.is_some();
        if has_closed {
            self.finish();
            exited.cancelled().await;
        }
        self.copy_pending();
        self.buffer.mark_exit();
        drained.send(()).ok();
        self.copy_until_closed().await;
        self.finish();
    }

    async fn copy_until_closed(&mut self) {
        loop {
            self.buffer.until_there_is_room().await;
            // The array is on the stack, so a quiet process holds no memory for it.
            let copy_piece = |mut source: &File| {
                let mut piece = [0; READ_BYTES];
                let length = source.read(&mut piece)?;
                self.buffer.push(&self.masker.push(&piece[..length]));
                Ok(length)
            };
            // A terminal reports its end as an error.
            let Ok(1..) = self.source.when_readable(copy_piece).await else { return };
            // One process that prints without end must not hold up the agent's other work.
            tokio::task::yield_now().await;
        }
    }

    /// A direct read also gets output that is still passing through the kernel, which polling may miss.
    fn copy_pending(&mut self) {
        let source = self.source.file();
        let limit = if isatty(source) {
            LAST_TERMINAL_BYTES
        } else {
            rustix::io::ioctl_fionread(source).unwrap_or(0)
        };
        let mut pending = Vec::new();
        source.take(limit).read_to_end(&mut pending).ok();
        self.buffer.push(&self.masker.mask(&pending));
    }

    fn finish(&mut self) {
        self.buffer.push(&self.masker.finish());
        self.buffer.mark_closed();
    }
}
