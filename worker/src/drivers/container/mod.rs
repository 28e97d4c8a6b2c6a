//! The `container` driver: runc, with a user namespace, seccomp and cgroup limits.

mod cgroup;
mod root;
mod spec;

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use berm_sandbox_os::interceptor::{Interceptor, Sockets};
use berm_sandbox_os::volume::Filesystem;
use berm_types::id::random_text;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::net::UnixStream;
use tokio::task::block_in_place;

use self::cgroup::Cgroup;
use self::root::{Root, Roots};
use super::{ChildSocket, Console, Driver, LaunchConfig, Machine, greet};
use crate::disk::cache::AGENT;
use crate::sys::mounts::{self, PRIVATE_DIR};
use crate::sys::programs;

/// The host uid and gid of a container's root. The next 65,535 ids are the container's other users.
const FIRST_ID: u32 = 0x7000_0000;
const ID_COUNT: u32 = 65_536;
/// The agent has a higher priority than commands, so that it stays responsive under load.
const AGENT_NICENESS: i32 = -15;
/// Volumes up to this size are trimmed while runc starts. A larger volume would take longer than runc, and
/// delay the start.
const EARLY_TRIM_MIB: i32 = 64 << 10;

pub fn check_host() -> Result<()> {
    ensure!(mounts::is_root(), "the container driver needs root");
    programs::find("runc", "runc")?;
    cgroup::unified().map(drop)
}

pub struct Containers {
    runc: Runc,
    roots: Roots,
    agent: PathBuf,
}

#[derive(Clone)]
struct Runc {
    program: PathBuf,
    state: PathBuf,
}

impl Runc {
    fn new(folder: &Path) -> Result<Self> {
        Ok(Self { program: programs::find("runc", "runc")?, state: folder.join("runc") })
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command
            .arg("--root")
            .arg(&self.state)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command
    }

    /// Ends a container in any state. Its volume must be thawed first.
    ///
    /// Once the processes have ended, only folders are left. Removing them here saves starting `runc delete`.
    fn destroy(&self, name: &str, cgroup: &Cgroup) {
        if !cgroup.kill() {
            tracing::warn!(name, "a container's processes did not end; the worker's next start tries again");
            return;
        }
        cgroup.remove();
        fs::remove_dir_all(self.state.join(name)).ok();
    }
}

/// Ends the containers of a worker that died in `folder`. Most end with their worker, but a container that
/// was suspended, or whose volume was frozen, does not.
pub async fn clean_up_leftovers(folder: &Path, volumes: &Path) -> Result<()> {
    let Ok(containers) = fs::read_dir(folder.join("runc")) else { return Ok(()) };
    block_in_place(|| {
        let runc = Runc::new(folder)?;
        let names: Vec<_> =
            containers.flatten().map(|entry| entry.file_name().display().to_string()).collect();
        // Kill before thawing, so that no process resumes.
        for name in &names {
            Cgroup::named(name)?.send_kill();
        }
        for volume in fs::read_dir(volumes)? {
            root::thaw_leftover(&volume?.path())?;
        }
        for name in &names {
            runc.destroy(name, &Cgroup::named(name)?);
        }
        Ok(())
    })
}

impl Containers {
    pub fn new(folder: &Path) -> Result<Self> {
        let agent = Path::new(PRIVATE_DIR).join("agent");
        fs::write(&agent, AGENT)?;
        fs::set_permissions(&agent, fs::Permissions::from_mode(0o555))?;
        Ok(Self { runc: Runc::new(folder)?, roots: Roots::new()?, agent })
    }
}

struct Container {
    name: String,
    runc: Runc,
    cgroup: Cgroup,
    root: Root,
    agent: ChildSocket,
    console: Console,
    interceptor: Option<Arc<Interceptor>>,
}

#[async_trait]
impl Driver for Containers {
    async fn launch(&self, config: &LaunchConfig<'_>) -> Result<(Box<dyn Machine>, UnixStream)> {
        let name = format!("berm-{}", random_text(16));
        let (agent, agent_end) = ChildSocket::pair()?;
        let (console, writer) = Console::new()?;
        let root = block_in_place(|| self.roots.assemble(&name, config))?;
        let mut container = Container {
            cgroup: Cgroup::named(&name)?,
            name,
            runc: self.runc.clone(),
            root,
            agent,
            console,
            interceptor: None,
        };

        container.cgroup.create()?;
        let bundle = container.root.folder();
        fs::write(bundle.join("config.json"), spec::oci_config(&container, config, &self.agent).to_string())?;
        let mut run = self.runc.command();
        run.args(["run", "--detach", "--pid-file"])
            .arg(bundle.join("pid"))
            .arg("--bundle")
            .arg(bundle)
            .arg(&container.name)
            .stdin(agent_end)
            .stderr(writer);
        let should_trim = config.sandbox.is_diffed && config.guest_spec.resources.disk_mib <= EARLY_TRIM_MIB;
        // Not cancellable: a runc that is killed halfway leaves a container that it does not list.
        block_in_place(|| {
            std::thread::scope(|scope| {
                let running = scope.spawn(|| run_with_agents_priority(&mut run));
                // A mount's first trim reads every block group. Do it here, so that the first Run does not
                // wait.
                if should_trim {
                    container.root.filesystem.trim();
                }
                running.join().ok().context("runc was not started")?
            })
        })?;
        // The command still holds the guest's end of the socket.
        drop(run);

        let stream = container.console.explain(greet(&container).await).await?;
        let interceptor = Interceptor::new(block_in_place(|| open_interceptor(&bundle.join("pid")))?)?;
        interceptor.set_hostname(&config.sandbox.hostname);
        container.interceptor = Some(interceptor.into());
        Ok((Box::new(container), stream))
    }
}

/// Call on a thread of its own, whose niceness the command inherits. Setting the niceness in the child would
/// take a `fork`, which copies the worker's page tables.
fn run_with_agents_priority(command: &mut Command) -> Result<ExitStatus> {
    rustix::process::setpriority_process(None, AGENT_NICENESS).ok();
    Ok(command.status()?)
}

/// Opens the interceptor's sockets from a new thread, which enters the container's network namespace.
fn open_interceptor(pid_file: &Path) -> Result<Sockets> {
    let namespace = fs::File::open(format!("/proc/{}/ns/net", fs::read_to_string(pid_file)?.trim()))?;
    let opening = std::thread::spawn(move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        Sockets::open()
    });
    opening.join().ok().context("the interceptor was not opened")?
}

#[async_trait]
impl Machine for Container {
    async fn set_suspended(&self, suspended: bool) -> Result<()> {
        self.cgroup.set_frozen(suspended)
    }

    fn filesystem(&self) -> Option<&Filesystem> {
        Some(&self.root.filesystem)
    }

    fn interceptor(&self) -> Option<Arc<Interceptor>> {
        self.interceptor.clone()
    }

    async fn connect(&self) -> Result<UnixStream> {
        self.agent.stream()
    }

    fn console(&self) -> &Console {
        &self.console
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        block_in_place(|| {
            self.root.filesystem.thaw().ok();
            self.runc.destroy(&self.name, &self.cgroup);
        });
    }
}
