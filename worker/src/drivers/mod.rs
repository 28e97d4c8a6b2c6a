//! Drivers: the ways to run a guest. Each gives the same agent an image, a volume and one byte
//! stream.

mod boot_snapshots;
mod choice;
mod container;
mod qemu;
mod vmm;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use berm_core::sandboxes::Resources;
use berm_guest::protocol::{GREETING, Prepare};
use berm_guest::volume::Filesystem;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

pub use self::choice::{Choice, DriverName};

/// What guests must have in common to share a boot snapshot.
#[derive(Debug, Clone)]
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
}

/// A guest. Dropping it ends the guest, and waits until it has let go of its volume.
#[async_trait]
pub(crate) trait Machine: Send + Sync {
    /// Halts or resumes everything in the guest.
    async fn set_suspended(&self, suspended: bool) -> Result<()>;

    /// The volume's filesystem, if it is the host that has it mounted.
    fn filesystem(&self) -> Option<&Filesystem> {
        None
    }

    /// The last that the guest and its runtime printed, to explain a failure.
    async fn last_words(&self) -> String;
}

async fn await_greeting(stream: &mut UnixStream) -> Result<()> {
    let mut greeting = [0; GREETING.len()];
    ensure!(stream.read_exact(&mut greeting).await.is_ok(), "the guest ended before it had booted");
    ensure!(&greeting == GREETING, "the guest speaks another protocol");
    Ok(())
}

/// A connected pair: the worker's end, and the one to hand to a child.
fn socket_pair() -> Result<(UnixStream, std::os::fd::OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}
