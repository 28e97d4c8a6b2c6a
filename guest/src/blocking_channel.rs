//! A channel to the worker as a blocking `Read` and `Write`, for requests that run on a blocking thread.

use std::io::{self, Read, Write};

use anyhow::Result;
use berm_protocol::agent::{Input, Reply};
use berm_protocol::link::{Channel, MAX_PAYLOAD_BYTES};
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

/// Reading yields the content that the worker uploads. Writing sends [`Reply::Output`].
pub struct BlockingChannel {
    channel: Channel,
    runtime: Handle,
    /// The unread part of the latest piece. `None` unless content was requested and has not ended.
    incoming: Option<Bytes>,
}

impl BlockingChannel {
    /// Runs `work` on a blocking thread, and sends its result as the final reply.
    pub fn answer(channel: Channel, work: impl FnOnce(&mut Self) -> Result<Reply> + Send + 'static) {
        let mut channel = Self { channel, runtime: Handle::current(), incoming: None };
        tokio::task::spawn_blocking(move || {
            let reply = work(&mut channel).unwrap_or_else(Reply::from);
            // Drain unread content, because the worker reads the reply only once it has sent everything.
            io::copy(&mut channel, &mut io::sink()).ok();
            channel.send(&reply).ok();
        });
    }

    pub fn send(&mut self, reply: &Reply) -> Result<()> {
        self.runtime.block_on(self.channel.send(reply))
    }

    /// Waits for `event`. Returns `None` if the worker hangs up first. The worker must have nothing to send.
    pub fn wait_unless_closed<T>(&mut self, event: impl Future<Output = T>) -> Option<T> {
        self.runtime.block_on(async {
            tokio::select! {
                value = event => Some(value),
                _ = self.channel.receive::<Input>() => None,
            }
        })
    }

    /// Tells the worker to start its upload.
    pub fn request_content(&mut self) -> Result<()> {
        self.incoming = Some(Bytes::new());
        self.send(&Reply::Ready)
    }
}

impl Read for BlockingChannel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.incoming.as_ref().is_some_and(Bytes::is_empty) {
            self.incoming = match self.runtime.block_on(self.channel.receive()).map_err(io::Error::other)? {
                Input::Data(piece) => Some(piece),
                _ => None,
            };
        }
        self.incoming.as_mut().map_or(Ok(0), |piece| piece.reader().read(buffer))
    }
}

impl Write for BlockingChannel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_PAYLOAD_BYTES)];
        self.send(&Reply::Output(Bytes::copy_from_slice(piece))).map_err(io::Error::other)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
