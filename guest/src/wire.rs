//! A channel as a reader and a writer, for work on a blocking thread.

use std::io::{self, Read, Write};

use anyhow::Result;
use berm_protocol::agent::{Input, Reply};
use berm_protocol::link::{Channel, PIECE_BYTES};
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

pub struct Wire {
    channel: Channel,
    runtime: Handle,
    /// `None` unless content was asked for and has not ended.
    incoming: Option<Bytes>,
}

impl Wire {
    /// Does `work` on a blocking thread, and sends what it comes to.
    pub fn answer(channel: Channel, work: impl FnOnce(&mut Self) -> Result<Reply> + Send + 'static) {
        let mut wire = Self { channel, runtime: Handle::current(), incoming: None };
        tokio::task::spawn_blocking(move || {
            let reply = work(&mut wire).unwrap_or_else(Reply::from);
            // The worker reads the answer once it has sent everything.
            io::copy(&mut wire, &mut io::sink()).ok();
            wire.send(&reply).ok();
        });
    }

    pub fn send(&mut self, reply: &Reply) -> Result<()> {
        self.runtime.block_on(self.channel.send(reply))
    }

    pub fn ask_for_content(&mut self) -> Result<()> {
        self.incoming = Some(Bytes::new());
        self.send(&Reply::Ready)
    }
}

impl Read for Wire {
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

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.send(&Reply::Output(Bytes::copy_from_slice(piece)))
            .map(|()| piece.len())
            .map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
