//! The connections that carry the API's calls to workers. Each is TLS in which both ends prove that they
//! have the master key. A connection carries one call at a time, and is reused afterwards.

mod pool;
mod tls;

use std::time::Duration;

use anyhow::Result;
use berm_protocol::link::Channel;
use berm_protocol::rpc::{Call, Request};
use tokio::time::timeout;

pub use self::pool::{Connection, ConnectionPool};
pub use self::tls::Acceptor;

/// The API stops using an idle connection well before the worker closes it.
const API_IDLE_LIMIT: Duration = Duration::from_secs(30);
const WORKER_IDLE_LIMIT: Duration = Duration::from_secs(60);

/// The worker's side: answers pings until a call comes.
pub async fn next_call(channel: &mut Channel) -> Result<Call> {
    loop {
        match timeout(WORKER_IDLE_LIMIT, channel.receive()).await?? {
            Request::Ping => channel.send(&Request::Ping).await?,
            Request::Call(call) => return Ok(call),
        }
    }
}
