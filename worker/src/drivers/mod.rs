//! Drivers: the ways to run a guest. Each gives the same agent an image, a volume and one byte
//! stream.

mod choice;
mod console;
mod container;
mod microvm;
pub(crate) mod spares;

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

pub use self::choice::Choice;
use self::console::Console;
pub use self::container::check_host as check_containers;
pub use self::microvm::{MicroVms, NoEmulation, NoKvm, check_cgroups, check_landlock, forget_passed_trials};

/// What guests must have in common to share a boot snapshot.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Shape {
    /// Named by its digest.
    pub image: PathBuf,
    pub resources: Resources,
}

pub(crate) struct Plan<'a> {
    pub shape: &'a Shape,
    pub volume: &'a Path,
    pub sandbox: &'a Prepare,
}

#[async_trait]
pub(crate) trait Driver: Send + Sync {
    /// Starts a guest. The stream leads to its agent, which has greeted and awaits `Prepare`.
    async fn launch(&self, plan: &Plan<'_>) -> Result<(Box<dyn Machine>, UnixStream)>;

    /// Makes later launches of this shape fast.
    async fn warm_up(&self, _shape: &Shape) -> Result<()> {
        Ok(())
    }

    /// Forgets what [`Self::warm_up`] made, because a guest launched from it did not work.
    fn cool_down(&self, _shape: &Shape) {}

    /// All that a memory image depends on, beside its sandbox. `None` if this driver makes none.
    fn platform(&self) -> Option<&str> {
        None
    }

    /// Loads what [`Machine::save_memory`] wrote. The guest is suspended, and has not run.
    async fn load(&self, _plan: &Plan<'_>, _memory: &Path) -> Result<Box<dyn Machine>> {
        bail!("this driver keeps no memory images")
    }
}

/// A guest. Dropping it ends the guest, and waits until it has let go of its volume.
#[async_trait]
pub(crate) trait Machine: Send + Sync {
    /// Halts or resumes everything in the guest. Repeating it does no harm.
    async fn set_suspended(&self, suspended: bool) -> Result<()>;

    /// A stream to the agent, which must be waiting for a worker.
    async fn connect(&self) -> Result<UnixStream>;

    /// Writes the memory and devices of a suspended guest into an empty folder.
    async fn save_memory(&self, _folder: &Path) -> Result<()> {
        bail!("this driver keeps no memory images")
    }

    /// Lets the VMM finish its writes and exit by itself.
    async fn shut_down(&self) {}

    /// The volume's filesystem, if it is the host that has it mounted.
    fn filesystem(&self) -> Option<&Filesystem> {
        None
    }

    /// The guest's interceptor, if it is the host that keeps it.
    fn interceptor(&self) -> Option<Arc<Interceptor>> {
        None
    }

    /// What the guest and its runtime print.
    fn console(&self) -> &Console;
}

/// How long a guest's memory may take to be written or read: 200 s or as long as a boot, and a second
/// more for each 50 MiB.
pub(crate) fn memory_limit(boot: Duration, resources: Resources) -> Duration {
    Duration::from_secs(boot.as_secs().max(200) + u64::from(resources.memory_mib.unsigned_abs()) / 50)
}

/// Waits for the agent of a guest that runs, and exchanges greetings with it.
pub(crate) async fn greet(machine: &dyn Machine) -> Result<UnixStream> {
    let (mut stream, mut answer) = (machine.connect().await?, [0; GREETING.len()]);
    let answered = stream.write_all(GREETING).await.is_ok() && stream.read_exact(&mut answer).await.is_ok();
    ensure!(answered, "the guest ended before it had booted");
    ensure!(&answer == GREETING, "the guest speaks another protocol");
    Ok(stream)
}

/// The worker's end of a connected pair of sockets.
struct Line(std::os::unix::net::UnixStream);

impl Line {
    /// Also returns the end to hand to a child.
    fn new() -> Result<(Self, std::os::fd::OwnedFd)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((Self(ours), theirs.into()))
    }

    fn stream(&self) -> Result<UnixStream> {
        Ok(UnixStream::from_std(self.0.try_clone()?)?)
    }
}
