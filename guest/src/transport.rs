//! The byte stream to the worker: a virtio-serial port, a vsock connection or a Unix socket.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::Result;
use berm_protocol::agent::{GREETING, VSOCK_PORT};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::async_file::AsyncFile;
use crate::microvm;

const SKIPPED_AT_ONCE: usize = 8 << 10;

/// How workers connect to the agent.
pub enum Transport {
    /// A stream that is already connected: a container's standard input, or a virtio-serial port.
    Stream(File),
    /// A listening vsock socket.
    Listener(OwnedFd),
}

impl Transport {
    pub fn stdin() -> Result<Self> {
        Ok(Self::Stream(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    /// Waits for the virtio-serial port to get its name, which happens once the host has announced the port.
    pub fn serial() -> Result<Self> {
        let find_named_port = || {
            fs::read_dir("/sys/class/virtio-ports")
                .ok()?
                .flatten()
                .find(|port| port.path().join("name").exists())
        };
        let port = microvm::wait_for("the worker's port", find_named_port)?;
        let device = Path::new("/dev").join(port.file_name());
        Ok(Self::Stream(File::options().read(true).write(true).open(device)?))
    }

    pub fn vsock() -> Result<Self> {
        let socket = net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let address = libc::sockaddr_vm {
            svm_family: libc::AF_VSOCK as _,
            svm_reserved1: 0,
            svm_port: VSOCK_PORT,
            svm_cid: libc::VMADDR_CID_ANY,
            svm_zero: [0; 4],
        };
        // SAFETY: the address is a live `sockaddr_vm`, and the length is its size.
        let status = unsafe {
            libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _)
        };
        if status != 0 {
            return Err(io::Error::last_os_error().into());
        }
        net::listen(&socket, 8)?;
        Ok(Self::Listener(socket))
    }

    /// Returns the stream to the next worker, after the handshake. Accepting on a listener blocks the
    /// runtime, which does no harm: nothing runs without a worker.
    pub async fn await_worker(&self) -> Result<AsyncFile> {
        loop {
            match self {
                Self::Stream(file) => return Ok(handshake(file.try_clone()?).await?),
                Self::Listener(socket) => {
                    // A worker may have given up on a connection before it was accepted.
                    if let Ok(stream) = net::accept_with(socket, SocketFlags::CLOEXEC)
                        && let Ok(connection) = handshake(stream.into()).await
                    {
                        return Ok(connection);
                    }
                }
            }
        }
    }
}

/// Waits for the worker's greeting and answers it. Skips any bytes left over from the previous worker.
/// A worker sends nothing after its greeting until it has the answer.
async fn handshake(file: File) -> io::Result<AsyncFile> {
    let mut stream = AsyncFile::new(file)?;
    let mut received = Vec::with_capacity(SKIPPED_AT_ONCE);
    while !received.ends_with(GREETING) {
        received.drain(..received.len().saturating_sub(GREETING.len()));
        if stream.read_buf(&mut received).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    stream.write_all(GREETING).await?;
    Ok(stream)
}
