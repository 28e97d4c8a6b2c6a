//! Connections from outside the sandbox to its ports.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, LazyLock};

use berm_protocol::link::{INBOUND_LIMIT, Socket};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

static CONNECTIONS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(INBOUND_LIMIT)));

/// Connects to whatever listens on the port. A server that binds `localhost` may get either address.
pub async fn connect(port: u16) -> io::Result<Socket> {
    let addresses: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let permit = CONNECTIONS.clone().try_acquire_owned().map_err(io::Error::other)?;
    Socket::new(TcpStream::connect(&addresses[..]).await?, Some(permit))
}
