//! Drivers: the ways to run a guest. Each gives the same agent an image, a volume and one byte
//! stream.

mod console;
mod container;
mod microvm;
mod selection;
pub(crate) mod spares;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use berm_protocol::agent::{GREETING, Prepare};
use berm_sandbox_os::interceptor::Interceptor;
use berm_sandbox_os::volume::Filesystem;
use berm_types::sandboxes::Resources;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use self::console::Console;
pub use self::container::check_host as check_containers;
pub use self::microvm::{MicroVms, NoEmulation, NoKvm, check_cgroups, check_landlock, forget_passed_trials};
pub use self::selection::DriverChoice;
use crate::disk::MemoryFiles;

/// A guest's image and size. Guests with equal specs can share a boot snapshot.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct GuestSpec {
    /// The image's file, which is named by its digest.
    pub image: PathBuf,
    pub resources: Resources,
}

/// Everything that a driver needs to launch one guest.
pub(crate) struct LaunchConfig<'a> {
    pub guest_spec: &'a GuestSpec,
    pub volume: &'a Path,
    pub sandbox: &'a Prepare,
}

#[async_trait]
pub(crate) trait Driver: Send + Sync {
    /// Starts a guest. The stream leads to its agent, which has greeted and awaits `Prepare`.
    async fn launch(&self, config: &LaunchConfig<'_>) -> Result<(Box<dyn Machine>, UnixStream)>;

    /// Makes later launches with this spec fast.
    async fn warm_up(&self, _guest_spec: &GuestSpec) -> Result<()> {
        Ok(())
    }

    /// Discards what [`Self::warm_up`] made, because a guest launched from it did not work.
    fn discard_warm_up(&self, _guest_spec: &GuestSpec) {}

    /// Identifies everything that saved memory depends on besides its sandbox, such as the VMM's version.
    /// `None` if this driver cannot save memory.
    fn platform(&self) -> Option<&str> {
        None
    }

    /// Loads what [`Machine::save_memory`] wrote. The guest is suspended, and has not run.
    async fn load(&self, _config: &LaunchConfig<'_>, _memory: &MemoryFiles) -> Result<Box<dyn Machine>> {
        bail!("this driver cannot load memory")
    }
}

/// A guest's VM or container. Dropping it ends the guest, and waits until the volume is released.
#[async_trait]
pub(crate) trait Machine: Send + Sync {
    /// Halts or resumes everything in the guest. Idempotent.
    async fn set_suspended(&self, suspended: bool) -> Result<()>;

    /// A stream to the agent, which must be waiting for a worker.
    async fn connect(&self) -> Result<UnixStream>;

    /// How many streams to try, if each ends before the agent has greeted.
    fn connection_attempts(&self) -> usize {
        1
    }

    /// Overwrites what the guest's kernel still holds of the worker's messages, which may include secrets. The
    /// guest must be running, and its agent must have detached.
    async fn overwrite_link_buffers(&self) -> Result<()> {
        Ok(())
    }

    /// Writes the memory of a suspended guest into empty files. Returns the ranges of the RAM that may differ from
    /// the memory that the guest was loaded from.
    async fn save_memory(&self, _target: &MemoryFiles) -> Result<Vec<Range<u64>>> {
        bail!("this driver cannot save memory")
    }

    /// Lets the VMM finish its writes and exit by itself.
    async fn shut_down(&self) {}

    /// The volume's filesystem, if the host has it mounted.
    fn filesystem(&self) -> Option<&Filesystem> {
        None
    }

    /// The guest's interceptor, if the worker runs it and not the agent.
    fn interceptor(&self) -> Option<Arc<Interceptor>> {
        None
    }

    /// What the guest and its runtime print.
    fn console(&self) -> &Console;
}

/// How long a guest's memory may take to be written or read: 200 s or as long as a boot, and a second
/// more for each 50 MiB.
pub(crate) fn memory_timeout(boot: Duration, resources: Resources) -> Duration {
    Duration::from_secs(boot.as_secs().max(200) + u64::from(resources.memory_mib.unsigned_abs()) / 50)
}

/// Waits for the agent of a running guest, and exchanges greetings with it.
pub(crate) async fn greet(machine: &dyn Machine) -> Result<UnixStream> {
    for _ in 0..machine.connection_attempts() {
        let mut stream = machine.connect().await?;
        let mut answer = [0; GREETING.len()];
        if stream.write_all(GREETING).await.is_ok() && stream.read_exact(&mut answer).await.is_ok() {
            ensure!(&answer == GREETING, "the guest speaks another protocol");
            return Ok(stream);
        }
    }
    bail!("the guest ended before it had booted")
}

/// The worker's end of a connected pair of sockets.
struct ChildSocket(std::os::unix::net::UnixStream);

impl ChildSocket {
    /// Also returns the end to hand to a child.
    fn pair() -> Result<(Self, std::os::fd::OwnedFd)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((Self(ours), theirs.into()))
    }

    fn stream(&self) -> Result<UnixStream> {
        Ok(UnixStream::from_std(self.0.try_clone()?)?)
    }
}
