//! Channels of bounded messages, multiplexed over one byte stream with yamux.

mod channel;
mod relay;
mod severable;
mod socket;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncWrite, BufWriter};
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::channel::Channel;
pub use self::relay::relay;
use self::severable::Severable;
pub use self::socket::Socket;

/// The largest message, in bytes. With the limits below, this bounds what a guest can make the worker buffer.
pub const MESSAGE_LIMIT: usize = 1 << 20;
/// How much content goes in one message.
pub const MAX_PAYLOAD_BYTES: usize = 128 << 10;
/// Concurrent connections to a sandbox's ports, and terminals.
pub const INBOUND_LIMIT: usize = 128;
pub const TERMINAL_LIMIT: usize = 16;
/// Open channels per link. Exceeding this ends the link, so each use of channels has its own lower limit,
/// on both sides.
const CHANNEL_LIMIT: usize = 896;
/// The receive window of a link. yamux gives each channel 256 KiB, and shares the rest among busy channels.
const WINDOW_LIMIT: usize = (CHANNEL_LIMIT + 64) << 18;

fn connect<S>(stream: S, mode: yamux::Mode) -> yamux::Connection<Compat<BufWriter<S>>>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let mut config = yamux::Config::default();
    config.set_max_num_streams(CHANNEL_LIMIT).set_max_connection_receive_window(Some(WINDOW_LIMIT));
    config.set_split_send_size(2 * MAX_PAYLOAD_BYTES);
    // yamux writes a frame's header and body apart, and each write would wake the other side.
    yamux::Connection::new(BufWriter::new(stream).compat(), config, mode)
}

/// A two-way byte stream.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// The worker's end of a link. Dropping it closes the byte stream.
pub struct Client {
    requests: mpsc::UnboundedSender<oneshot::Sender<Channel>>,
    _driver: AbortOnDropHandle<()>,
}

impl Client {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Self {
        let (requests, mut incoming) = mpsc::unbounded_channel::<oneshot::Sender<Channel>>();
        let mut connection = connect(stream, yamux::Mode::Client);
        let mut waiting = VecDeque::new();
        let driver = poll_fn(move |cx| {
            while let Poll::Ready(Some(request)) = incoming.poll_recv(cx) {
                waiting.push_back(request);
            }
            while let Some(request) = waiting.pop_front() {
                match connection.poll_new_outbound(cx) {
                    Poll::Ready(Ok(stream)) => {
                        request.send(Channel::new(stream.compat())).ok();
                    }
                    Poll::Ready(Err(_)) => return Poll::Ready(()),
                    Poll::Pending => {
                        waiting.push_front(request);
                        break;
                    }
                }
            }
            // This call also moves all bytes. An agent never opens a channel, so any
            // result ends the link.
            connection.poll_next_inbound(cx).map(drop)
        });
        Self { requests, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) }
    }

    pub async fn open(&self) -> Result<Channel> {
        let (request, channel) = oneshot::channel();
        self.requests.send(request).ok();
        channel.await.ok().context("the guest is gone")
    }

    pub fn is_closed(&self) -> bool {
        self.requests.is_closed()
    }

    /// Resolves once the guest has closed the stream or broken the protocol.
    pub async fn closed(&self) {
        self.requests.closed().await;
    }
}

/// The agent's end of a link: calls `accept` with each channel that the worker opens. Returns true once
/// `detach` has resolved and the worker is told, and false if the stream ends first. Either way, the channels that
/// are still open are then reset.
pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    mut accept: impl FnMut(Channel),
    detach: impl Future<Output = ()>,
) -> bool {
    let mut connection = connect(stream, yamux::Mode::Server);
    // yamux leaves the channels of a connection that it has closed waiting for ever.
    let ended = CancellationToken::new();
    let _reset_channels = ended.drop_guard_ref();
    let serving = async {
        while let Some(Ok(stream)) = poll_fn(|cx| connection.poll_next_inbound(cx)).await {
            accept(Channel::new(Severable::new(stream.compat(), &ended)));
        }
    };
    tokio::select! {
        () = serving => false,
        () = detach => poll_fn(|cx| connection.poll_close(cx)).await.is_ok(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::agent::Reply;

    #[tokio::test]
    async fn a_message_past_the_limit_is_refused_from_its_header_alone() {
        let (worker, guest) = tokio::io::duplex(4096);
        let accept = |channel: Channel| {
            tokio::spawn(async move {
                let mut raw = channel.frames.into_inner();
                raw.write_u32(MESSAGE_LIMIT as u32 + 1).await.unwrap();
                std::future::pending::<()>().await;
            });
        };
        tokio::spawn(serve(guest, accept, std::future::pending()));
        let client = Client::new(worker);
        let mut channel = client.open().await.unwrap();
        channel.send(&Reply::Done).await.unwrap();
        let error = channel.receive::<Reply>().await.unwrap_err();
        assert!(error.to_string().contains("too big"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn random_bytes_from_a_guest_end_the_link(bytes in prop::collection::vec(0u8..4, 0..200)) {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let (worker, mut guest) = tokio::io::duplex(4096);
                let client = Client::new(worker);
                let mut channel = client.open().await.unwrap();
                guest.write_all(&bytes).await.unwrap();
                drop(guest);
                client.closed().await;
                assert!(channel.receive::<Reply>().await.is_err());
            });
        }
    }
}
