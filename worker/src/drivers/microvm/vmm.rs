//! The process of a virtual machine monitor: its files, its start and its end.

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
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
/// The path at which a VMM sees its [`VmmFolder`].
pub const VMM_FOLDER: &str = "/proc/self/fd/10";

const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

/// What the program prints for a flag such as `--version`.
pub async fn query_program(program: &Path, flag: &str) -> Result<String> {
    let mut command = tokio::process::Command::new(program);
    let output = tokio::time::timeout(QUERY_TIMEOUT, programs::output(command.arg(flag))).await.ok();
    output.with_context(|| format!("`{} {flag}` did not end within {QUERY_TIMEOUT:?}", program.display()))?
}

/// A VMM about to start. It gets its files as descriptors, so every VMM sees the same paths and can restore
/// any snapshot.
pub struct Launcher {
    pub command: Command,
    pub vmm_folder: VmmFolder,
    descriptors: Vec<FdMapping>,
    confinement: Confinement,
    limits: Limits,
}

/// A VMM's private folder: the only place where it can create files.
pub struct VmmFolder {
    folder: TempDir,
    handle: File,
}

impl VmmFolder {
    /// The worker's path to a file in the folder. Short enough for a socket address, wherever the folder is.
    pub fn path(&self, name: &str) -> PathBuf {
        files::path_of(&self.handle).join(name)
    }
}

impl Launcher {
    pub fn new(program: &Path, vmms_folder: &Path, resources: Resources) -> Result<Self> {
        files::create_private_folder(vmms_folder)?;
        let folder = tempfile::Builder::new().prefix("berm-vmm-").rand_bytes(16).tempdir_in(vmms_folder)?;
        let vmm_folder = VmmFolder { handle: File::open(&folder)?, folder };
        let mut command = Command::new(program);
        command.env_clear().current_dir("/").stdin(Stdio::null());
        let mut confinement = Confinement::new(program)?;
        confinement.allow_writing(&vmm_folder.handle)?;
        let limits = Limits::create(vmm_folder.folder.path(), resources);
        let open = vmm_folder.handle.try_clone()?;
        let mut launcher = Self { command, vmm_folder, descriptors: Vec::new(), confinement, limits };
        launcher.pass(open);
        Ok(launcher)
    }

    /// Passes a descriptor to the VMM, and returns its number there.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> i32 {
        let child_fd = FIRST_DESCRIPTOR + self.descriptors.len() as i32;
        self.descriptors.push(FdMapping { parent_fd: descriptor.into(), child_fd });
        child_fd
    }

    /// Lets the VMM read a file, and returns the file's path inside the VMM.
    pub fn share_read_only(&mut self, path: &Path) -> Result<String> {
        let file = open(path)?;
        // The VMM's user must be able to read the file. The private parent folders keep other users out.
        if file.metadata()?.permissions().mode() & 0o004 == 0 {
            file.set_permissions(Permissions::from_mode(0o644))?;
        }
        self.confinement.allow_reading(&file)?;
        Ok(format!("/proc/self/fd/{}", self.pass(file)))
    }

    /// Lets the VMM read and write a file, and returns the file's path inside the VMM.
    pub fn share_writable(&mut self, path: &Path) -> Result<String> {
        let file = open(path)?;
        self.confinement.allow_writing(&file)?;
        Ok(format!("/proc/self/fd/{}", self.pass(file)))
    }

    /// As [`Self::share_read_only`], for the one file that a VMM opens with a bare `O_RDWR` although it
    /// only reads it.
    pub fn share_as_if_writable(&mut self, path: &Path) -> Result<String> {
        self.command.stdin(open(path)?);
        self.confinement.answer_bare_opens_with_stdin();
        Ok("/proc/self/fd/0".into())
    }

    pub fn spawn(self) -> Result<Vmm> {
        let Self { mut command, vmm_folder, descriptors, confinement, limits } = self;
        let (console, output) = Console::new()?;
        let limit = limits.pre_exec_hook()?;
        let confine = confinement.pre_exec_hook()?;
        // SAFETY: both closures make only system calls, and allocate nothing.
        unsafe { command.pre_exec(limit).pre_exec(confine) };
        // The mappings come after both hooks, because they may overwrite the hooks' descriptors.
        command.stdout(output.try_clone()?).stderr(output).fd_mappings(descriptors)?;
        let process = block_in_place(|| programs::spawn_with_death_signal(command, Signal::KILL))
            .context("start the VMM")?;
        Ok(Vmm { process, console, _limits: limits, vmm_folder })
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
    pub vmm_folder: VmmFolder,
}

impl Vmm {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.process.kill().ok();
        block_in_place(|| self.process.wait().ok());
    }
}

/// Removes the VMM folders and cgroups of a worker that died, and ends any VMM that outlived the worker.
pub fn clean_up_leftovers(vmms_folder: &Path) -> Result<()> {
    for vmm_folder in fs::read_dir(vmms_folder).into_iter().flatten() {
        let vmm_folder = vmm_folder?.path();
        // Dropping the limits kills the processes in their cgroups.
        block_in_place(|| drop(Limits::for_vmm(&vmm_folder)));
        fs::remove_dir_all(vmm_folder)?;
    }
    Ok(())
}
