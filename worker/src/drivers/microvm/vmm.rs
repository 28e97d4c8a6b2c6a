//! The process of a virtual machine monitor: its files, its start and its end.

use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_types::sandboxes::Resources;
use command_fds::{CommandFdExt, FdMapping};
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::task::block_in_place;

use super::confinement::Confinement;
use super::limits::Limits;
use crate::drivers::Console;
use crate::sys::{files, programs};

const FIRST_DESCRIPTOR: i32 = 10;
/// The VMM's own folder as it sees it. That is the only place where it can create files.
pub const ROOM: &str = "/proc/self/fd/10";

const ASK_LIMIT: Duration = Duration::from_secs(60);

/// What the program prints for a flag such as `--version`.
pub async fn ask(program: &Path, flag: &str) -> Result<String> {
    let mut command = tokio::process::Command::new(program);
    let printed = tokio::time::timeout(ASK_LIMIT, programs::output(command.arg(flag))).await.ok();
    printed.with_context(|| format!("`{} {flag}` did not end within {ASK_LIMIT:?}", program.display()))?
}

/// A VMM about to start. It is handed its files as descriptors, so every VMM sees the same paths
/// and a snapshot fits them all.
pub struct Launcher {
    pub command: Command,
    pub room: Room,
    descriptors: Vec<FdMapping>,
    confinement: Confinement,
    limits: Limits,
}

pub struct Room {
    folder: TempDir,
    open: File,
}

impl Room {
    /// Short enough for a socket's address, wherever the room is.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.open.as_raw_fd()).into()
    }
}

impl Launcher {
    pub fn new(program: &Path, rooms: &Path, resources: Resources) -> Result<Self> {
        files::create_private_folder(rooms)?;
        let folder = tempfile::Builder::new().prefix("berm-vmm-").rand_bytes(16).tempdir_in(rooms)?;
        let room = Room { open: File::open(&folder)?, folder };
        let mut command = Command::new(program);
        command.env_clear().current_dir("/").stdin(Stdio::null());
        let mut confinement = Confinement::new(program)?;
        confinement.allow_writing(&room.open)?;
        let (limits, open) = (Limits::create(room.folder.path(), resources), room.open.try_clone()?);
        let mut launcher = Self { command, room, descriptors: Vec::new(), confinement, limits };
        launcher.pass(open);
        Ok(launcher)
    }

    /// Returns the descriptor's number in the VMM.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> i32 {
        let child_fd = FIRST_DESCRIPTOR + self.descriptors.len() as i32;
        self.descriptors.push(FdMapping { parent_fd: descriptor.into(), child_fd });
        child_fd
    }

    /// Lets the VMM read a file, and returns the path under which it finds that.
    pub fn share(&mut self, path: &Path) -> Result<String> {
        let file = open(path)?;
        // It is the folders above that keep other users out.
        if file.metadata()?.permissions().mode() & 0o004 == 0 {
            file.set_permissions(Permissions::from_mode(0o644))?;
        }
        self.confinement.allow_reading(&file)?;
        Ok(format!("/proc/self/fd/{}", self.pass(file)))
    }

    /// As [`Self::share`], and lets it write the file too.
    pub fn lend(&mut self, path: &Path) -> Result<String> {
        let file = open(path)?;
        self.confinement.allow_writing(&file)?;
        Ok(format!("/proc/self/fd/{}", self.pass(file)))
    }

    /// As [`Self::share`], for the one file that a VMM opens with a bare `O_RDWR` although it
    /// only reads it.
    pub fn share_as_if_writable(&mut self, path: &Path) -> Result<String> {
        self.command.stdin(open(path)?);
        self.confinement.answer_bare_opens_with_stdin();
        Ok("/proc/self/fd/0".into())
    }

    pub fn spawn(self) -> Result<Vmm> {
        let Self { mut command, room, descriptors, confinement, limits } = self;
        let (console, output) = Console::new()?;
        let (limit, confine) = (limits.entrance()?, confinement.entrance()?);
        // SAFETY: both closures make only system calls, and allocate nothing.
        unsafe { command.pre_exec(limit).pre_exec(confine) };
        // After those two, whose own descriptors this may overwrite.
        command.stdout(output.try_clone()?).stderr(output).fd_mappings(descriptors)?;
        let process =
            block_in_place(|| programs::spawn_tied(command, Signal::KILL)).context("start the VMM")?;
        Ok(Vmm { process, console, _limits: limits, room })
    }
}

fn open(path: &Path) -> Result<File> {
    File::open(path)
        .with_context(|| format!("cannot open {}", path.file_name().unwrap_or_default().display()))
}

/// Dropping it kills the process and waits for it.
pub struct Vmm {
    process: Child,
    pub console: Console,
    _limits: Limits,
    pub room: Room,
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.process.kill().ok();
        block_in_place(|| self.process.wait().ok());
    }
}

/// Removes the rooms and cgroups of a process that died, and ends any VMM that outlived it.
pub fn sweep(rooms: &Path) -> Result<()> {
    for room in fs::read_dir(rooms).into_iter().flatten() {
        let room = room?.path();
        block_in_place(|| drop(Limits::left_by(&room)));
        fs::remove_dir_all(room)?;
    }
    Ok(())
}
