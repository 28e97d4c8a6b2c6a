//! QEMU, on KVM or emulated.

mod arguments;
mod qmp;

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use rustix::thread::disable_transparent_huge_pages;
use serde_json::json;
use tokio::net::UnixStream;

use self::arguments::SocketFds;
use self::qmp::Qmp;
use super::vmm::{Launcher, Vmm, query_program};
use super::{Hardware, Hypervisor, Memory};
use crate::drivers::{ChildSocket, Console, Machine};
use crate::sys::programs;

/// A snapshot's devices, and in a memory image also the memory.
const STATE_FILE: &str = "state";
/// A boot snapshot's memory.
const MEMORY_FILE: &str = "memory";

#[derive(Clone)]
pub struct Qemu {
    program: PathBuf,
    version: String,
    release: (u32, u32),
    kvm: bool,
}

struct Guest {
    vmm: Vmm,
    qmp: Qmp,
    agent: ChildSocket,
    /// Whether the memory is a file that is part of the snapshot already.
    memory_is_saved: bool,
}

impl Qemu {
    pub async fn find() -> Result<Self> {
        let program = programs::find("qemu-system-x86_64", "qemu-system-x86")?;
        let output = query_program(&program, "--version").await?;
        let version = output.lines().next().unwrap_or_default().replace(" emulator version", "");
        let mut numbers = version.split([' ', '.']).filter_map(|word| word.parse().ok());
        let release = numbers
            .next()
            .zip(numbers.next())
            .with_context(|| format!("`{version}` is no version of QEMU"))?;
        Ok(Self { program, version, release, kvm: true })
    }

    pub fn emulated(self) -> Self {
        Self { kvm: false, ..self }
    }
}

#[async_trait]
impl Hypervisor for Qemu {
    fn program(&self) -> &Path {
        &self.program
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn uses_kvm(&self) -> bool {
        self.kvm
    }

    async fn start(
        &self,
        mut launcher: Launcher,
        hardware: &Hardware,
        memory: Memory<'_>,
    ) -> Result<Box<dyn Machine>> {
        let (agent, agent_end) = ChildSocket::pair()?;
        let (qmp, qmp_end) = ChildSocket::pair()?;
        let sockets = SocketFds { agent: launcher.pass(agent_end), qmp: launcher.pass(qmp_end) };
        self.add_arguments(&mut launcher, hardware, memory, sockets)?;
        if !self.kvm {
            // QEMU asks for huge pages. They round each of its buffers up, and emulation is no faster for it.
            // SAFETY: the closure makes one system call, and allocates nothing.
            unsafe { launcher.command.pre_exec(|| Ok(disable_transparent_huge_pages(true)?)) };
        }
        let vmm = launcher.spawn()?;
        let starting = async {
            let qmp = Qmp::connect(qmp.stream()?).await?;
            if let Memory::BootSnapshot(folder) | Memory::Image(folder) = memory {
                let skip_shared_memory = matches!(memory, Memory::BootSnapshot(_));
                qmp.migrate("migrate-incoming", File::open(folder.join(STATE_FILE))?, skip_shared_memory)
                    .await?;
            }
            Ok(qmp)
        };
        let qmp = vmm.console.explain(starting.await).await?;
        Ok(Box::new(Guest { vmm, qmp, agent, memory_is_saved: matches!(memory, Memory::ForBootSnapshot(_)) }))
    }
}

#[async_trait]
impl Machine for Guest {
    async fn set_suspended(&self, suspended: bool) -> Result<()> {
        self.qmp.call(if suspended { "stop" } else { "cont" }, json!({})).await.map(drop)
    }

    async fn connect(&self) -> Result<UnixStream> {
        self.agent.stream()
    }

    async fn save_memory(&self, folder: &Path) -> Result<()> {
        self.qmp.migrate("migrate", File::create_new(folder.join(STATE_FILE))?, self.memory_is_saved).await
    }

    async fn shut_down(&self) {
        self.qmp.call("quit", json!({})).await.ok();
    }

    fn console(&self) -> &Console {
        &self.vmm.console
    }
}
