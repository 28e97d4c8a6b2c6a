//! Intercepts a guest's DNS lookups and outbound connections. A guest has no network card: every name
//! resolves to a placeholder address, and every outbound TCP connection arrives at one socket here.
//!
//! In a MicroVM the agent runs the interceptor. For a container the worker runs it, because the setup
//! needs privileges on the host's kernel.

mod dns;
mod netlink;
mod redirect;

use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_protocol::agent::NetworkRequest;
use berm_protocol::link::{Duplex, Socket};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{Semaphore, watch};

use self::dns::{NameTable, Question};
use self::netlink::AddressChange;
use self::redirect::Redirect;

/// In the range for benchmarks (RFC 2544). Docker would not pass a loopback address on to its containers.
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 53);
/// Where outbound connections are accepted.
const LISTENER: (Ipv4Addr, u16) = (Ipv4Addr::new(127, 0, 0, 53), 1);
/// Concurrent outbound connections per guest. Further connections are reset.
pub const CONNECTION_LIMIT: usize = 256;
/// Concurrent DNS lookups per guest. Further queries are dropped, and their senders retry.
pub const LOOKUP_LIMIT: usize = 64;

/// The sockets of an [`Interceptor`], which can be opened before there is an async runtime.
pub struct Sockets {
    listener: std::net::TcpListener,
    name_server: std::net::UdpSocket,
    address_changes: File,
    redirect: Redirect,
}

impl Sockets {
    /// Sets up the network namespace of this thread.
    pub fn open() -> Result<Self> {
        let address_changes = netlink::watch_addresses()?;
        netlink::route_to_loopback().context("set up the guest's routes")?;
        let listener = std::net::TcpListener::bind(LISTENER)?;
        let name_server = std::net::UdpSocket::bind((NAME_SERVER, 53))?;
        rustix::net::listen(&listener, 4096)?;
        listener.set_nonblocking(true)?;
        name_server.set_nonblocking(true)?;
        let redirect = Redirect::to(&listener).context("steer the guest's connections, which needs BPF")?;
        Ok(Self { listener, name_server, address_changes, redirect })
    }
}

pub struct Interceptor {
    listener: TcpListener,
    name_server: Arc<UdpSocket>,
    names: Arc<Mutex<NameTable>>,
    hostname: watch::Sender<Option<String>>,
    connections: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
    address_changes: AsyncFd<File>,
    redirect: Redirect,
}

impl Interceptor {
    pub fn new(Sockets { listener, name_server, address_changes, redirect }: Sockets) -> io::Result<Self> {
        Ok(Self {
            listener: TcpListener::from_std(listener)?,
            name_server: Arc::new(UdpSocket::from_std(name_server)?),
            names: Arc::default(),
            hostname: watch::Sender::default(),
            connections: Arc::new(Semaphore::new(CONNECTION_LIMIT)),
            lookups: Arc::new(Semaphore::new(LOOKUP_LIMIT)),
            // SAFETY: the `AsyncFd` owns the descriptor, which nothing closes or replaces.
            address_changes: unsafe { AsyncFd::register(address_changes) }?,
            redirect,
        })
    }

    /// Makes the sandbox's own name resolve to loopback, whatever its image and its policy.
    pub fn set_hostname(&self, hostname: &str) {
        self.hostname.send_replace(Some(hostname.into()));
    }

    /// Waits for the guest's next lookup or connection, and returns it with its byte stream.
    pub async fn next(&self) -> (NetworkRequest, Box<dyn Duplex>) {
        let mut packet = [0; 512];
        loop {
            let intercepted = tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((stream, _)) => self.handle_connection(stream).map(Some),
                    Err(error) => Err(error),
                },
                received = self.name_server.recv_from(&mut packet) => match received {
                    Ok((length, sender)) => Ok(self.handle_query(&packet[..length], sender)),
                    Err(error) => Err(error),
                },
                noted = self.note_next_address_change() => noted.map(|()| None),
            };
            match intercepted {
                Ok(Some(request)) => return request,
                Ok(None) => {}
                // For example, the process is out of file descriptors.
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    async fn note_next_address_change(&self) -> io::Result<()> {
        let mut message = [0; 512];
        let length =
            self.address_changes.async_io(Interest::READABLE, |mut socket| socket.read(&mut message)).await?;
        AddressChange::parse(&message[..length]).map_or(Ok(()), |change| self.redirect.note(change))
    }

    fn handle_connection(
        &self,
        stream: tokio::net::TcpStream,
    ) -> io::Result<(NetworkRequest, Box<dyn Duplex>)> {
        // The redirect keeps the address that the guest dialled as the socket's local address.
        let target = stream.local_addr()?;
        let permit = self.connections.clone().try_acquire_owned().ok();
        let name = self.names.lock().unwrap_or_else(PoisonError::into_inner).name_at(target.ip());
        let is_over_limit = permit.is_none();
        let socket = Socket::new(stream, permit)?;
        if is_over_limit {
            // Dropping `socket` resets the connection.
            return Ok((NetworkRequest::Overflow, Box::new(tokio::io::empty())));
        }
        let host = name.unwrap_or(target.ip().to_string());
        Ok((NetworkRequest::Connect { host, port: target.port() }, Box::new(socket)))
    }

    /// Returns `None` if the DNS query was answered locally, or dropped.
    fn handle_query(&self, packet: &[u8], sender: SocketAddr) -> Option<(NetworkRequest, Box<dyn Duplex>)> {
        let question = Question::parse(packet)?;
        let local_answer = question.local_answer(self.hostname.borrow().as_ref());
        if let Some(answer) = local_answer {
            self.name_server.try_send_to(&answer, sender).ok();
            return None;
        }
        let permit = self.lookups.clone().try_acquire_owned().ok()?;
        let request = NetworkRequest::Lookup(question.name.clone());
        let (mut lookup_result, stream) = tokio::io::duplex(1);
        let socket = self.name_server.clone();
        let names = self.names.clone();
        tokio::spawn(async move {
            let name_exists = lookup_result.read_u8().await.is_ok();
            let address = if name_exists {
                Some(names.lock().unwrap_or_else(PoisonError::into_inner).address_of(&question.name))
            } else {
                None
            };
            socket.send_to(&question.answer(address), sender).await.ok();
            drop(permit);
        });
        Some((request, Box::new(stream)))
    }
}
