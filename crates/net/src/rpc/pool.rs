//! The API's idle connections to workers.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::Result;
use berm_protocol::agent::Reply;
use berm_protocol::agent::processes::Control;
use berm_protocol::link::Channel;
use berm_protocol::rpc::{Call, Request};
use rcgen::KeyPair;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::timeout;

use super::API_IDLE_LIMIT;
use super::tls::Connector;

/// Idle connections to all workers together. Past this, the oldest is closed.
const IDLE_CONNECTIONS_LIMIT: usize = 256;
/// How long to wait for the answer to a ping, and for the end of a call whose connection is to be reused.
const ROUND_TRIP_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ConnectionPool {
    connector: Connector,
    /// Oldest first.
    idle: Mutex<Vec<IdleConnection>>,
}

struct IdleConnection {
    address: String,
    channel: Channel,
    since: Instant,
}

impl ConnectionPool {
    pub fn new(key: &KeyPair) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { connector: Connector::new(key)?, idle: Mutex::default() }))
    }

    /// Sends a call to the worker at `address`, and returns the connection on which the replies come.
    pub async fn call(self: &Arc<Self>, address: &str, call: &Call) -> Result<Connection> {
        let mut channel = match self.take_live_connection(address).await {
            Some(channel) => channel,
            None => self.connector.connect(address).await?,
        };
        channel.send(&Request::Call(call.clone())).await?;
        let is_byte_stream = call.operation.becomes_byte_stream();
        Ok(Connection { channel, is_byte_stream, address: address.into(), pool: self.clone() })
    }

    /// Takes an idle connection that answers a ping. Pinging first means that a call is never sent twice.
    async fn take_live_connection(&self, address: &str) -> Option<Channel> {
        let mut channel = {
            let mut idle = self.lock_idle();
            let newest = idle.iter().rposition(|connection| connection.address == address)?;
            idle.remove(newest).channel
        };
        let pinging = async {
            channel.send(&Request::Ping).await?;
            channel.receive::<Request>().await
        };
        if let Ok(Ok(Request::Ping)) = timeout(ROUND_TRIP_TIMEOUT, pinging).await {
            return Some(channel);
        }
        // The worker has restarted or hangs, so its other connections are of no use either.
        self.lock_idle().retain(|connection| connection.address != address);
        None
    }

    async fn put_back(self: Arc<Self>, address: String, mut channel: Channel) {
        if let Ok(Ok(())) = timeout(ROUND_TRIP_TIMEOUT, channel.finish_exchange()).await {
            let mut idle = self.lock_idle();
            if idle.len() == IDLE_CONNECTIONS_LIMIT {
                idle.remove(0);
            }
            idle.push(IdleConnection { address, channel, since: Instant::now() });
        }
    }

    /// Locks the list of idle connections, and closes any that have been idle for too long.
    fn lock_idle(&self) -> MutexGuard<'_, Vec<IdleConnection>> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        idle.retain(|connection| connection.since.elapsed() < API_IDLE_LIMIT);
        idle
    }
}

/// The connection of one call. When it is dropped, it returns to the pool if the call ended cleanly.
pub struct Connection {
    channel: Channel,
    is_byte_stream: bool,
    address: String,
    pool: Arc<ConnectionPool>,
}

impl Connection {
    /// Safe to cancel: no part of a reply is lost.
    pub async fn receive(&mut self) -> Result<Reply> {
        self.channel.receive().await
    }

    pub async fn send_control(&mut self, control: &Control) -> Result<()> {
        self.channel.send(control).await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An unfinished byte stream must be closed, so that the other end cannot mistake it for complete.
        if self.is_byte_stream && !self.channel.has_ended() {
            return;
        }
        let channel = std::mem::replace(&mut self.channel, Channel::new(tokio::io::empty()));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let address = std::mem::take(&mut self.address);
            runtime.spawn(self.pool.clone().put_back(address, channel));
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.channel).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_shutdown(cx)
    }
}
