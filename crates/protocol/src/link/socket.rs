//! One end of a TCP connection that is relayed.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

/// Dropping a socket that was not shut down resets the connection, so that a truncated transfer never
/// looks complete.
pub struct Socket {
    pub stream: TcpStream,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Socket {
    /// `permit` is released when the socket is dropped.
    pub fn new(stream: TcpStream, permit: Option<OwnedSemaphorePermit>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        set_socket_linger(&stream, Some(Duration::ZERO))?;
        Ok(Self { stream, _permit: permit })
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        set_socket_linger(&self.stream, None)?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
