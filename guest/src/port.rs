//! The byte stream to the worker: a virtio-serial port, a vsock connection or a Unix socket.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anyhow::Result;
use berm_protocol::agent::{GREETING, VSOCK_PORT};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::machine;

/// Where workers come in.
pub enum Door {
    Stream(File),
    Listener(OwnedFd),
}

impl Door {
    pub fn stdin() -> Result<Self> {
        Ok(Self::Stream(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    /// The port is named only once the host has announced it.
    pub fn serial() -> Result<Self> {
        let named = || {
            fs::read_dir("/sys/class/virtio-ports")
                .ok()?
                .flatten()
                .find(|port| port.path().join("name").exists())
        };
        let device = Path::new("/dev").join(machine::wait_for("the worker's port", named)?.file_name());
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
        if unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _) }
            != 0
        {
            return Err(io::Error::last_os_error().into());
        }
        net::listen(&socket, 8)?;
        Ok(Self::Listener(socket))
    }

    /// Blocks the runtime on a listener, which does no harm: nothing runs without a worker.
    pub async fn await_worker(&self) -> Result<Port> {
        loop {
            match self {
                Self::Stream(file) => return Ok(Port::greeted(file.try_clone()?).await?),
                Self::Listener(socket) => {
                    // A worker may have given up on a connection before it was accepted.
                    if let Ok(stream) = net::accept_with(socket, SocketFlags::CLOEXEC)
                        && let Ok(port) = Port::greeted(stream.into()).await
                    {
                        return Ok(port);
                    }
                }
            }
        }
    }
}

/// A device or a socket, read and written without blocking.
pub struct Port(AsyncFd<File>);

impl Port {
    pub fn new(file: File) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&file, true)?;
        // SAFETY: the `File` owns its descriptor, and nothing replaces or closes it.
        Ok(Self(unsafe { AsyncFd::register(file) }?))
    }

    /// Skips what the last worker may still have sent.
    async fn greeted(file: File) -> io::Result<Self> {
        let (mut port, mut last) = (Self::new(file)?, [0; GREETING.len()]);
        port.read_exact(&mut last).await?;
        while last != *GREETING {
            last.rotate_left(1);
            last[GREETING.len() - 1] = port.read_u8().await?;
        }
        port.write_all(GREETING).await.map(|()| port)
    }
}

impl AsyncRead for Port {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.0.poll_read_ready(cx))?;
            if let Ok(result) = ready.try_io(|file| file.get_ref().read(buffer.initialize_unfilled())) {
                return Poll::Ready(result.map(|length| buffer.advance(length)));
            }
        }
    }
}

impl AsyncWrite for Port {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.0.poll_write_ready(cx))?;
            if let Ok(result) = ready.try_io(|file| file.get_ref().write(bytes)) {
                return Poll::Ready(result);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
