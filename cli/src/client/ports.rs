//! `berm env open` and `berm env forward`.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;

use anyhow::{Context, Result, bail};
use berm_protocol::link::{self, MAX_PAYLOAD_BYTES};
use berm_types::ports::{NewPortLink, PortLink};
use clap::Subcommand;
use futures::stream::FuturesUnordered;
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::Message;

use super::api::Api;
use super::printing::note;
use super::reply::WithJson;
use super::sandboxes::{ENVIRONMENT, Target};
use super::{Client, websocket};
use crate::signals::on_signal;

#[derive(Subcommand)]
pub enum Command {
    /// Print a private link to an HTTP server in an Environment, to open in a browser
    Open {
        #[command(flatten)]
        target: Target,
        #[arg(value_parser = parse_port)]
        port: NonZeroU16,
        /// How long the link can be opened, up to a week [default: 300]
        #[arg(long, value_name = "SECONDS")]
        expires_in: Option<u32>,
    },
    /// Carry TCP connections from a port of this machine to a port of an Environment, until Ctrl-C
    Forward {
        #[command(flatten)]
        target: Target,
        /// The port on 127.0.0.1, and the Environment's port. One number stands for both. If LOCAL is 0, a free
        /// port is chosen
        #[arg(value_name = "LOCAL:PORT", value_parser = parse_port_pair)]
        ports: PortPair,
    },
}

#[derive(Clone, Copy)]
pub struct PortPair {
    local: u16,
    remote: NonZeroU16,
}

fn parse_port(text: &str) -> Result<NonZeroU16, &'static str> {
    text.trim().parse().map_err(|_| "expected a port from 1 to 65535")
}

fn parse_port_pair(text: &str) -> Result<PortPair, &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.trim().parse(), remote.trim().parse()) {
        (Ok(local), Ok(remote)) => Ok(PortPair { local, remote }),
        _ => Err("expected two ports up to 65535, such as 15432:5432"),
    }
}

impl Command {
    pub async fn run(self, Client { api, printer }: &Client) -> Result<()> {
        match self {
            Self::Open { target, port, expires_in } => {
                let path =
                    format!("{}/ports/{port}/links", ENVIRONMENT.resolve_path(api, &target.name).await?);
                let request = NewPortLink { expires_in_seconds: expires_in.map(i64::from) };
                let link: WithJson<PortLink> = api.post(&path, &request).await?;
                printer.summary(&link, &link.url)
            }
            Self::Forward { target, ports } => {
                let environment = ENVIRONMENT.resolve_path(api, &target.name).await?;
                let wanted = SocketAddr::from((Ipv4Addr::LOCALHOST, ports.local));
                let listener =
                    TcpListener::bind(wanted).await.with_context(|| format!("cannot listen on {wanted}"))?;
                let interrupted = on_signal()?;
                let address = listener.local_addr()?.to_string();
                printer.summary(&serde_json::json!({ "address": address }), &address)?;
                note(&format!(
                    "Forwarding to port {} of {}. Press Ctrl-C to stop.",
                    ports.remote, target.name
                ));
                let tunnel = format!("{environment}/ports/{}/tunnel", ports.remote);
                interrupted.run_until_cancelled(serve(api, &listener, &tunnel)).await.unwrap_or(Ok(()))
            }
        }
    }
}

/// Carries each connection to `listener` through its own WebSocket. A connection that fails affects no other.
async fn serve(api: &Api, listener: &TcpListener, tunnel: &str) -> Result<()> {
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => connections.push(carry(api, tunnel, accepted?.0)),
            Some(carried) = connections.next() => if let Err(error) = carried {
                note(&format!("berm: a connection ended early: {error:#}"));
            },
        }
    }
}

/// An empty message ends one direction. After an error, the local connection is reset.
async fn carry(api: &Api, tunnel: &str, local: TcpStream) -> Result<()> {
    let (mut from_local, mut to_local) = tokio::io::split(link::Socket::new(local, None)?);
    let (mut to_remote, mut from_remote) = websocket::connect(api, tunnel).await?.split();
    let upload = async {
        loop {
            let mut piece = Vec::with_capacity(MAX_PAYLOAD_BYTES);
            let has_ended = from_local.read_buf(&mut piece).await? == 0;
            to_remote.send(Message::binary(piece)).await?;
            if has_ended {
                return anyhow::Ok(());
            }
        }
    };
    let download = async {
        let mut has_ended = false;
        // Reading goes on after the end, so that pings are answered and a close is noticed.
        while let Some(message) = from_remote.next().await {
            match message? {
                Message::Binary(bytes) if bytes.is_empty() => {
                    has_ended = true;
                    to_local.shutdown().await?;
                }
                Message::Binary(bytes) => to_local.write_all(&bytes).await?,
                Message::Close(Some(frame)) if !frame.reason.is_empty() => bail!("{}", frame.reason),
                Message::Close(_) if has_ended => return Ok(()),
                _ => {}
            }
        }
        bail!("the connection to berm was lost")
    };
    tokio::try_join!(upload, download)?;
    Ok(())
}
