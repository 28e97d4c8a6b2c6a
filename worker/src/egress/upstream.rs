//! Connects to an origin, directly or through the operator's proxy.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use berm_net::address_guard::{self, Route};
use berm_net::{forwarding, keep_alive};
use berm_protocol::link::{Duplex, Socket};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::header::{HOST, HeaderName, HeaderValue, PROXY_AUTHORIZATION};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpSocket, TcpStream, ToSocketAddrs, lookup_host};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::{Egress, Target};

pub const LOOKUPS_AT_ONCE: usize = 8;
/// Shorter than a guest's resolver waits for its answer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ADDRESSES_TRIED: usize = 4;

impl Egress {
    /// The addresses of `host`. There are none if the lookup fails or takes too long.
    pub(super) async fn resolve(&self, host: &str) -> Result<Vec<IpAddr>> {
        let permit = timeout(CONNECT_TIMEOUT, self.lookups.clone().acquire_owned()).await??;
        let host = host.to_owned();
        let (sender, addresses) = tokio::sync::oneshot::channel();
        // A lookup cannot be cancelled, so it gets its own thread. Slow lookups must not fill the blocking
        // pool, which checkpoints need.
        std::thread::Builder::new().spawn(move || {
            sender.send(address_guard::resolve(&host)).ok();
            drop(permit);
        })?;
        let limit = if self.address_guard.proxy.is_some() { LOOKUP_TIMEOUT } else { 3 * CONNECT_TIMEOUT };
        Ok(timeout(limit, addresses).await.unwrap_or(Ok(Vec::new()))?)
    }
}

/// A byte stream to the target.
pub async fn dial(route: &Route, target: &Target) -> Result<Box<dyn Duplex>> {
    let addresses = match route {
        Route::Proxy(proxy) => {
            return timeout(3 * CONNECT_TIMEOUT, tunnel(proxy, target))
                .await
                .context("the proxy did not answer")?;
        }
        Route::Direct(addresses) => addresses,
    };
    let mut dialled = Err(anyhow!("it has no address"));
    for address in addresses.iter().take(ADDRESSES_TRIED) {
        dialled = open((*address, target.port)).await;
        if dialled.is_ok() {
            break;
        }
    }
    dialled
}

async fn open(address: impl ToSocketAddrs) -> Result<Box<dyn Duplex>> {
    let stream = timeout(CONNECT_TIMEOUT, connect(address)).await.context("it did not answer")??;
    Ok(Box::new(Socket::new(stream, None)?))
}

/// Keepalives are turned on before the socket connects, which distinguishes it from this worker's connections
/// to Postgres.
async fn connect(host: impl ToSocketAddrs) -> io::Result<TcpStream> {
    let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in lookup_host(host).await? {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        keep_alive(&socket)?;
        connected = socket.connect(address).await;
        if connected.is_ok() {
            break;
        }
    }
    connected
}

pub async fn dial_proxy(proxy: &Url) -> Result<Box<dyn Duplex>> {
    let address =
        format!("{}:{}", proxy.host_str().unwrap_or_default(), proxy.port_or_known_default().unwrap_or(80));
    open(address).await.context("the worker's proxy cannot be reached")
}

pub fn proxy_authorization(proxy: &Url) -> Option<(HeaderName, HeaderValue)> {
    if proxy.username().is_empty() {
        return None;
    }
    let credentials = format!("{}:{}", proxy.username(), proxy.password().unwrap_or_default());
    let encoded = base64::prelude::BASE64_STANDARD
        .encode(percent_encoding::percent_decode_str(&credentials).collect::<Vec<_>>());
    Some((PROXY_AUTHORIZATION, format!("Basic {encoded}").try_into().ok()?))
}

async fn tunnel(proxy: &Url, target: &Target) -> Result<Box<dyn Duplex>> {
    let (mut sender, connection) = forwarding::connect(dial_proxy(proxy).await?).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let mut request =
        Request::connect(target.to_string()).header(HOST, target.to_string()).body(Empty::<Bytes>::new())?;
    request.headers_mut().extend(proxy_authorization(proxy));
    let response = sender.send_request(request).await?;
    ensure!(response.status().is_success(), "the worker's proxy answered {}", response.status());
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}
