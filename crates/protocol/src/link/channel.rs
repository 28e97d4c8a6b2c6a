//! A channel carries messages, and from any point on can be used as a byte stream instead.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use anyhow::{Context as _, Result};
use bytes::{Bytes, BytesMut};
use futures::{Sink, SinkExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::{Duplex, MAX_PAYLOAD_BYTES, MESSAGE_LIMIT};

/// How many frames [`Channel::finish_exchange`] reads while it looks for the other side's empty frame.
const SKIPPED_FRAMES_LIMIT: usize = 4;

/// When used as a byte stream, a channel ends with an empty frame. Closing without that frame is a reset,
/// so that a truncated transfer never looks complete.
pub struct Channel {
    pub(super) frames: Framed<Box<dyn Duplex>, LengthDelimitedCodec>,
    /// The rest of the last frame received. `None` once the other side's byte stream has ended.
    unread: Option<BytesMut>,
    /// Whether this side has sent its empty frame.
    ended: bool,
}

fn encode(message: &impl Serialize) -> Result<Bytes> {
    Ok(postcard::to_stdvec(message)?.into())
}

fn decode<T: DeserializeOwned>(frame: io::Result<BytesMut>) -> Result<T> {
    postcard::from_bytes(&frame?).context("the other side sent a malformed message")
}

impl Channel {
    pub fn new(stream: impl Duplex + 'static) -> Self {
        let frames =
            LengthDelimitedCodec::builder().max_frame_length(MESSAGE_LIMIT).new_framed(Box::new(stream) as _);
        Self { frames, unread: Some(BytesMut::new()), ended: false }
    }

    pub async fn send(&mut self, message: &(impl Serialize + Sync)) -> Result<()> {
        Ok(self.frames.send(encode(message)?).await?)
    }

    /// Safe to cancel: no part of a message is lost.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        decode(self.frames.next().await.context("the other side closed the channel")?)
    }

    /// Whether this side has ended its byte stream.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// Makes the channel ready for a new exchange. Each side sends an empty frame, and skips the few unread
    /// frames that come before the other side's. After an error the channel must be closed.
    pub async fn finish_exchange(&mut self) -> Result<()> {
        tokio::io::AsyncWriteExt::shutdown(self).await?;
        let mut skipped = 0;
        while self.unread.is_some() {
            anyhow::ensure!(skipped < SKIPPED_FRAMES_LIMIT, "the other side is still sending");
            let frame = self.frames.next().await.context("the other side closed the channel")??;
            if frame.is_empty() {
                self.unread = None;
            }
            skipped += 1;
        }
        self.unread = Some(BytesMut::new());
        self.ended = false;
        Ok(())
    }

    /// Splits the channel, for sending and receiving at once within one task.
    pub fn halves<S: Serialize, R: DeserializeOwned>(
        self,
    ) -> (impl Sink<S, Error = anyhow::Error> + Unpin, impl Stream<Item = Result<R>> + Unpin) {
        let (sink, stream) = self.frames.split();
        (sink.with(|message: S| std::future::ready(encode(&message))), stream.map(decode))
    }

    fn sink(&mut self) -> Pin<&mut (impl Sink<Bytes, Error = io::Error> + use<>)> {
        Pin::new(&mut self.frames)
    }
}

impl AsyncRead for Channel {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.unread.as_ref().is_some_and(BytesMut::is_empty) {
            let frame = ready!(self.frames.poll_next_unpin(cx)).ok_or(io::ErrorKind::ConnectionReset)??;
            self.unread = if frame.is_empty() { None } else { Some(frame) };
        }
        if let Some(unread) = &mut self.unread {
            let length = unread.len().min(buffer.remaining());
            buffer.put_slice(&unread.split_to(length));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let piece = &bytes[..bytes.len().min(MAX_PAYLOAD_BYTES)];
        if !piece.is_empty() {
            ready!(self.sink().poll_ready(cx))?;
            self.sink().start_send(Bytes::copy_from_slice(piece))?;
        }
        Poll::Ready(Ok(piece.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.sink().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if !self.ended {
            ready!(self.sink().poll_ready(cx))?;
            self.sink().start_send(Bytes::new())?;
            self.ended = true;
        }
        self.poll_flush(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bytes_follow_messages_whole_and_a_cut_is_not_an_end(pieces: Vec<Vec<u8>>, room in 1..64usize, ends: bool) {
            let (near, far) = tokio::io::duplex(room);
            let writing = async {
                let mut near = Channel::new(near);
                near.send(&7u8).await.unwrap();
                for piece in &pieces {
                    near.write_all(piece).await.unwrap();
                }
                if ends { near.shutdown().await } else { near.flush().await }.unwrap();
            };
            let reading = async {
                let (mut far, mut bytes) = (Channel::new(far), Vec::new());
                (far.receive::<u8>().await.unwrap(), far.read_to_end(&mut bytes).await.is_ok(), bytes)
            };
            let ((), read) = futures::executor::block_on(async { futures::join!(writing, reading) });
            prop_assert_eq!(read, (7, ends, pieces.concat()));
        }
    }
}
