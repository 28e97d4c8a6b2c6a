//! QEMU, on KVM or emulated.

mod arguments;
mod qmp;

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use rustix::thread::disable_transparent_huge_pages;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::task::block_in_place;

use self::arguments::SocketFds;
use self::qmp::Qmp;
use super::vmm::{Launcher, VMM_FOLDER, Vmm, query_program};
use super::{DEVICES_LIMIT, Hardware, Hypervisor, Memory, private_pages};
use crate::disk::MemoryFiles;
use crate::drivers::{ChildSocket, Console, Machine};
use crate::sys::{files, programs};

/// The file in the VMM's folder to which QEMU writes the state of the devices.
const DEVICES_FILE: &str = "devices";
/// The guest's serial driver receives into a ring of pages, which it reuses without clearing them.
const RECEIVE_RING_PAGES: usize = 1024;
const PAGE_BYTES: usize = 4096;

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
    ram_bytes: u64,
    /// The file that the guest's RAM maps privately. `None` for a guest that has booted.
    mapped_ram: Option<File>,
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

    /// The fixes to one release of QEMU can load each other's state.
    fn snapshot_version(&self) -> String {
        format!("QEMU {}.{}", self.release.0, self.release.1)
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
        if !self.kvm && memory.files().is_some() {
            // QEMU asks for huge pages. They round each of its buffers up, and speed up only a boot, which writes to
            // all of the RAM.
            // SAFETY: the closure makes one system call, and allocates nothing.
            unsafe { launcher.command.pre_exec(|| Ok(disable_transparent_huge_pages(true)?)) };
        }
        let vmm = launcher.spawn()?;
        let starting = async {
            let qmp = Qmp::connect(qmp.stream()?).await?;
            if let Some(saved) = memory.files() {
                // Opened anew, so that QEMU reads from the start and cannot write.
                qmp.load_devices(&File::open(files::path_of(&saved.devices))?).await?;
            }
            Ok(qmp)
        };
        let qmp = vmm.console.explain(starting.await).await?;
        let ram_bytes = u64::from(hardware.resources.memory_mib.unsigned_abs()) << 20;
        let mapped_ram = memory.files().map(|saved| saved.ram.try_clone()).transpose()?;
        Ok(Box::new(Guest { vmm, qmp, agent, ram_bytes, mapped_ram }))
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

    async fn overwrite_link_buffers(&self) -> Result<()> {
        // An agent that waits for a greeting skips everything else. Each write is a whole page, so that QEMU fills
        // each page of the ring. The second round pushes the first out of the socket's buffer.
        let mut stream = self.agent.stream()?;
        for _ in 0..2 * RECEIVE_RING_PAGES {
            stream.write_all(&[0; PAGE_BYTES]).await?;
        }
        Ok(())
    }

    async fn save_memory(&self, target: &MemoryFiles) -> Result<Vec<Range<u64>>> {
        // Despite its name this command needs no Xen. It is the only one that leaves private RAM out.
        let arguments = json!({ "filename": format!("{VMM_FOLDER}/{DEVICES_FILE}"), "live": false });
        self.qmp.call("xen-save-devices-state", arguments).await?;
        block_in_place(|| {
            let devices = self.vmm.vmm_folder.path(DEVICES_FILE);
            io::copy(&mut File::open(&devices)?.take(DEVICES_LIMIT), &mut &target.devices)?;
            fs::remove_file(devices)?;
            private_pages::save(self.vmm.pid(), self.ram_bytes, self.mapped_ram.as_ref(), &target.ram)
        })
    }

    async fn shut_down(&self) {
        self.qmp.call("quit", json!({})).await.ok();
    }

    fn console(&self) -> &Console {
        &self.vmm.console
    }
}
