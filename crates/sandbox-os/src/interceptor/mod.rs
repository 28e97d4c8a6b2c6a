//! A guest's only way out. It has no network card: every name resolves to a stand-in address, and
//! every TCP connection that would leave arrives at one socket here.
//!
//! The agent keeps the interceptor of a MicroVM. The worker keeps that of a container, because setting one
//! up takes privileges on the kernel that they share.

mod dns;
mod redirect;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_protocol::agent::NetworkRequest;
use berm_protocol::link::{Duplex, Socket};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::Semaphore;

use self::dns::{Names, Question};

pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
pub const CONNECTION_LIMIT: usize = 256;
/// Further questions are dropped, and their senders ask again.
pub const LOOKUP_LIMIT: usize = 64;

/// An interceptor that needs no runtime yet.
pub struct Sockets {
    listener: std::net::TcpListener,
    name_server: std::net::UdpSocket,
    steering: OwnedFd,
}

impl Sockets {
    /// Sets up the network namespace of this thread.
    pub fn open() -> Result<Self> {
        redirect::route_to_loopback().context("set up the guest's routes")?;
        let (listener, name_server) =
            (std::net::TcpListener::bind((NAME_SERVER, 1))?, std::net::UdpSocket::bind((NAME_SERVER, 53))?);
        rustix::net::listen(&listener, 4096)?;
        listener.set_nonblocking(true).and(name_server.set_nonblocking(true))?;
        let steering =
            redirect::steer_to(&listener).context("steer the guest's connections, which needs BPF")?;
        Ok(Self { listener, name_server, steering })
    }
}

pub struct Interceptor {
    listener: TcpListener,
    name_server: Arc<UdpSocket>,
    names: Arc<Mutex<Names>>,
    hostname: OnceLock<String>,
    connections: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
    _steering: OwnedFd,
}

impl Interceptor {
    pub fn new(Sockets { listener, name_server, steering }: Sockets) -> io::Result<Self> {
        Ok(Self {
            listener: TcpListener::from_std(listener)?,
            name_server: Arc::new(UdpSocket::from_std(name_server)?),
            names: Arc::default(),
            hostname: OnceLock::new(),
            connections: Arc::new(Semaphore::new(CONNECTION_LIMIT)),
            lookups: Arc::new(Semaphore::new(LOOKUP_LIMIT)),
            _steering: steering,
        })
    }

    /// Makes the sandbox's own name resolve to loopback, whatever its image and its policy.
    pub fn set_hostname(&self, hostname: &str) {
        self.hostname.set(hostname.into()).ok();
    }

    pub async fn next(&self) -> (NetworkRequest, Box<dyn Duplex>) {
        let mut packet = [0; 512];
        loop {
            let wish = tokio::select! {
                accepted = self.listener.accept() => accepted.and_then(|(stream, _)| self.connection(stream)).map(Some),
                received = self.name_server.recv_from(&mut packet) => received.map(|(length, sender)| self.question(&packet[..length], sender)),
            };
            match wish {
                Ok(Some(wish)) => return wish,
                Ok(None) => {}
                // Such as having no descriptor to spare.
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    fn connection(&self, stream: tokio::net::TcpStream) -> io::Result<(NetworkRequest, Box<dyn Duplex>)> {
        let (target, place) = (stream.local_addr()?, self.connections.clone().try_acquire_owned().ok());
        let name = self.names.lock().unwrap_or_else(PoisonError::into_inner).behind(target.ip());
        let wish =
            NetworkRequest::Connect { host: name.unwrap_or(target.ip().to_string()), port: target.port() };
        let (has_place, socket) = (place.is_some(), Socket::new(stream, place)?);
        Ok(if has_place {
            (wish, Box::new(socket))
        } else {
            (NetworkRequest::Overflow, Box::new(tokio::io::empty()))
        })
    }

    fn question(&self, packet: &[u8], sender: SocketAddr) -> Option<(NetworkRequest, Box<dyn Duplex>)> {
        let question = Question::parse(packet)?;
        if let Some(answer) = question.local_answer(self.hostname.get()) {
            self.name_server.try_send_to(&answer, sender).ok();
            return None;
        }
        let (place, wish) =
            (self.lookups.clone().try_acquire_owned().ok()?, NetworkRequest::Lookup(question.name.clone()));
        let ((mut verdict, stream), socket, names) =
            (tokio::io::duplex(1), self.name_server.clone(), self.names.clone());
        tokio::spawn(async move {
            let exists = verdict.read_u8().await.is_ok();
            let address = exists
                .then(|| names.lock().unwrap_or_else(PoisonError::into_inner).address_of(&question.name));
            socket.send_to(&question.answer(address), sender).await.ok();
            drop(place);
        });
        Some((wish, Box::new(stream)))
    }
}
