//! A byte stream that can be cut from outside.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::Duplex;

/// Once its token is cancelled, every read and write fails, and so does one that is waiting.
pub struct Severable<S> {
    stream: S,
    // Reading and writing may wait in different tasks, so each has its own future.
    reading_severed: Pin<Box<WaitForCancellationFutureOwned>>,
    writing_severed: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl<S: Duplex> Severable<S> {
    pub fn new(stream: S, token: &CancellationToken) -> Self {
        let severed = || Box::pin(token.clone().cancelled_owned());
        Self { stream, reading_severed: severed(), writing_severed: severed() }
    }
}

fn require_intact(
    severed: &mut Pin<Box<WaitForCancellationFutureOwned>>,
    cx: &mut Context,
) -> io::Result<()> {
    match severed.as_mut().poll(cx) {
        Poll::Ready(()) => Err(io::ErrorKind::ConnectionReset.into()),
        Poll::Pending => Ok(()),
    }
}

impl<S: Duplex> AsyncRead for Severable<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        require_intact(&mut self.reading_severed, cx)?;
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: Duplex> AsyncWrite for Severable<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        require_intact(&mut self.writing_severed, cx)?;
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        require_intact(&mut self.writing_severed, cx)?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        require_intact(&mut self.writing_severed, cx)?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
