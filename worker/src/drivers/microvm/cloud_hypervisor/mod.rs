//! cloud-hypervisor, on KVM.

mod config;
mod snapshot;

use std::ops::Range;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use berm_protocol::agent::VSOCK_PORT;
use cloud_hypervisor_client::apis::{self, DefaultApi};
use cloud_hypervisor_client::models::{RestoreConfig, VmSnapshotConfig, VmState};
use cloud_hypervisor_client::{SocketBasedApiClient, socket_based_api_client};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::vmm::{Launcher, VMM_FOLDER, Vmm, query_program};
use super::{Hardware, Hypervisor, Memory};
use crate::disk::MemoryFiles;
use crate::drivers::{Console, Machine};
use crate::settings::Settings;
use crate::sys::programs;

const PROGRAM: &str = "cloud-hypervisor";
/// Earlier releases have a bug in virtio-block.
const OLDEST_RELEASE: u32 = 52;
/// The last release whose snapshots [`snapshot::stage`] can rewrite to map the memory file.
const NEWEST_RELEASE_TO_REWRITE: u32 = 53;

const API_TIMEOUT: Duration = Duration::from_secs(60);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_EVERY: Duration = Duration::from_millis(5);

/// How a snapshot's memory gets into a guest, from the fastest down. `ondemand` is never used: it
/// reads all memory in the background, and refuses snapshots until that is done.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Restore {
    /// The VMM maps the memory file copy-on-write.
    CopyOnWrite,
    /// Also copy-on-write: the snapshot is rewritten to name the file as the private backing of a memory
    /// zone.
    AsZone,
    /// The VMM reads the whole file except its holes.
    Copy,
}

impl Restore {
    /// A build between releases carries the previous release's number, so the help text takes precedence.
    fn fastest(version: &str, help: &str) -> Result<Self> {
        let number = version.strip_prefix("cloud-hypervisor ").map(|rest| rest.trim_start_matches('v'));
        let release = number.and_then(|number| number.split('.').next()?.parse::<u32>().ok());
        Ok(match release.with_context(|| format!("`{version}` is no version of {PROGRAM}"))? {
            ..OLDEST_RELEASE => bail!("{version} is too old; install v{OLDEST_RELEASE} or later"),
            _ if help.contains("copyonwrite") => Self::CopyOnWrite,
            OLDEST_RELEASE..=NEWEST_RELEASE_TO_REWRITE => Self::AsZone,
            _ => Self::Copy,
        })
    }
}

pub struct CloudHypervisor {
    program: PathBuf,
    version: String,
    restore: Restore,
}

struct Guest {
    vmm: Vmm,
    api: SocketBasedApiClient,
    memory_timeout: Duration,
    /// Tracked because the VMM refuses to pause a paused guest. `None` after a call that was never answered.
    suspended: Mutex<Option<bool>>,
}

impl CloudHypervisor {
    pub async fn find(settings: &Settings) -> Result<Self> {
        let program = match &settings.cloud_hypervisor {
            Some(path) => std::path::absolute(path)?,
            None => programs::locate(PROGRAM)
                .context("cloud-hypervisor is neither on PATH nor named by BERM_CLOUD_HYPERVISOR")?,
        };
        let version =
            query_program(&program, "--version").await?.lines().next().unwrap_or_default().to_owned();
        Ok(Self {
            restore: Restore::fastest(&version, &query_program(&program, "--help").await?)?,
            version,
            program,
        })
    }
}

#[async_trait]
impl Hypervisor for CloudHypervisor {
    fn program(&self) -> &Path {
        &self.program
    }

    fn version(&self) -> &str {
        &self.version
    }

    async fn start(
        &self,
        mut launcher: Launcher,
        hardware: &Hardware,
        memory: Memory<'_>,
    ) -> Result<Box<dyn Machine>> {
        // The socket listens before the VMM runs, so the first call simply waits for it.
        let socket = launcher.vmm_folder.path("api");
        let source = format!("file://{VMM_FOLDER}");
        let listener = launcher.pass(UnixListener::bind(&socket)?);
        launcher.command.args(["--api-socket", &format!("fd={listener}"), "--seccomp", "true"]);
        let restoring = memory.files().is_some();
        if let Some(saved) = memory.files() {
            snapshot::stage(saved, &mut launcher, self.restore)?;
            if self.restore == Restore::CopyOnWrite {
                // The client crate cannot name this mode.
                launcher
                    .command
                    .arg("--restore")
                    .arg(format!("source_url={source},memory_restore_mode=copyonwrite"));
            }
        }
        let guest = Guest {
            vmm: launcher.spawn()?,
            api: socket_based_api_client(socket),
            memory_timeout: hardware.memory_timeout,
            suspended: Mutex::new(Some(restoring)),
        };

        if !restoring {
            let config = config::vm_config(hardware);
            guest.call("create the guest", API_TIMEOUT, guest.api.create_vm(config)).await?;
            guest.call("boot", API_TIMEOUT, guest.api.boot_vm()).await?;
        } else if self.restore == Restore::CopyOnWrite {
            while let Err(apis::Error::Api(_)) = guest.api.vm_info_get().await {
                sleep(POLL_EVERY).await;
            }
            ensure!(guest.is_paused().await?, "{PROGRAM} did not restore");
        } else {
            guest
                .call("restore", guest.memory_timeout, guest.api.vm_restore_put(RestoreConfig::new(source)))
                .await?;
        }
        Ok(Box::new(guest))
    }
}

impl Guest {
    /// The client crate has no timeouts of its own.
    async fn call<T>(
        &self,
        step: &str,
        limit: Duration,
        call: impl Future<Output = Result<T, apis::Error>>,
    ) -> Result<T> {
        let result = match timeout(limit, call).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(apis::Error::Api(refusal))) => {
                Err(anyhow!("{PROGRAM} refused to {step}: {:.500}", refusal.body))
            }
            Ok(Err(_)) => Err(anyhow!("{PROGRAM} ended when it was to {step}")),
            Err(_) => Err(anyhow!("{PROGRAM} did not {step} within {} s", limit.as_secs())),
        };
        self.vmm.console.explain(result).await
    }

    async fn is_paused(&self) -> Result<bool> {
        Ok(self.call("tell its state", API_TIMEOUT, self.api.vm_info_get()).await?.state == VmState::Paused)
    }

    /// Connects to the agent's vsock port. `None` while nothing in the guest listens.
    async fn try_connect(&self) -> Result<Option<UnixStream>> {
        let socket = UnixStream::connect(self.vmm.vmm_folder.path(config::VSOCK)).await;
        let mut stream = socket.context("the guest ended or restarted before it had booted")?;
        stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
        // `OK`, a port's number and a newline.
        for _ in 0..16 {
            match stream.read_u8().await {
                Ok(b'\n') => return Ok(Some(stream)),
                Ok(_) => {}
                Err(_) => return Ok(None),
            }
        }
        bail!("{PROGRAM} broke the vsock protocol")
    }
}

#[async_trait]
impl Machine for Guest {
    async fn set_suspended(&self, suspended: bool) -> Result<()> {
        let mut known = self.suspended.lock().await;
        let was_suspended = match known.take() {
            Some(known) => known,
            None => self.is_paused().await?,
        };
        match (was_suspended, suspended) {
            (false, true) => self.call("pause", API_TIMEOUT, self.api.pause_vm()).await?,
            (true, false) => self.call("resume", API_TIMEOUT, self.api.resume_vm()).await?,
            _ => {}
        }
        *known = Some(suspended);
        Ok(())
    }

    async fn connect(&self) -> Result<UnixStream> {
        // A restore resets the guest's connections, and may swallow one that is being made.
        let mut attempt_timeout = Duration::from_millis(250);
        loop {
            match timeout(attempt_timeout, self.try_connect()).await {
                Ok(Ok(None)) => sleep(POLL_EVERY).await,
                Ok(Ok(Some(stream))) => return Ok(stream),
                Ok(Err(error)) => return Err(error),
                Err(_) => attempt_timeout *= 2,
            }
        }
    }

    /// A restore resets the guest's vsock connections, and a connection made just then may be among them.
    fn connection_attempts(&self) -> usize {
        5
    }

    /// The VMM can only write all of the RAM, so all of it counts as changed. The store still takes only the
    /// chunks that differ.
    async fn save_memory(&self, target: &MemoryFiles) -> Result<Vec<Range<u64>>> {
        let destination = VmSnapshotConfig { destination_url: Some(format!("file://{VMM_FOLDER}")) };
        snapshot::unstage(&self.vmm.vmm_folder);
        self.call("take a snapshot", self.memory_timeout, self.api.vm_snapshot_put(destination)).await?;
        block_in_place(|| snapshot::collect(&self.vmm.vmm_folder, target))?;
        let all_ram = 0..target.ram.metadata()?.len();
        Ok(vec![all_ram])
    }

    async fn shut_down(&self) {
        timeout(SHUTDOWN_TIMEOUT, self.api.shutdown_vmm()).await.ok();
    }

    fn console(&self) -> &Console {
        &self.vmm.console
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_gets_the_fastest_restore_that_it_has() {
        let fastest = |version, modes| Restore::fastest(&format!("cloud-hypervisor {version}"), modes);
        assert!(fastest("v51.2", "copy").unwrap_err().to_string().contains("install v52 or later"));
        assert_eq!(fastest("v52.0.0", "copy|ondemand").unwrap(), Restore::AsZone);
        assert_eq!(fastest("v53.0", "copy|ondemand").unwrap(), Restore::AsZone);
        assert_eq!(
            fastest("v53.0-239-g59b562884", "copy|ondemand|copyonwrite").unwrap(),
            Restore::CopyOnWrite
        );
        assert_eq!(fastest("v54.0", "copy|ondemand").unwrap(), Restore::Copy);
        assert!(Restore::fastest("true (GNU coreutils) 9.1", "").is_err());
    }
}
