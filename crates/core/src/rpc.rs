//! Calls from the API straight to the worker that holds a sandbox. Each is a TLS connection on
//! which both ends prove that they have the master key.
//!
//! The API sends a [`Call`], and gets the agent's replies up to a `Done`. A worker that cannot
//! serve the sandbox just now closes the connection without one.

use std::sync::Arc;

use anyhow::{Context, Result};
use berm_protocol::agent::Size;
use berm_protocol::files::Query;
use berm_protocol::link::Channel;
use rcgen::CertificateParams;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::db::master_key::MasterKey;
use crate::id::{RunId, SandboxId};
use crate::network::keep_alive;

/// Names the protocol and its version.
const PROTOCOL: &[u8] = b"berm-call/1";
const PEER_NAME: &str = "berm.invalid";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    pub sandbox: SandboxId,
    pub ask: Ask,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ask {
    Files(Query),
    /// Answered by `Output`, and a `Count` of 1 if that was cut.
    Git(GitMode),
    /// A running Run's output from `offset` on: all there is now, or up to its end.
    Output {
        run: RunId,
        offset: u64,
        follow: bool,
    },
    /// These two go on as the agent's `Connect` and `Terminal` do.
    Connect,
    Terminal {
        command: String,
        size: Size,
    },
}

names! {
    GitMode { Status, Diff, Stat, History }
}

#[derive(Clone)]
pub struct Calls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl Calls {
    /// Every process derives the same key pair, and trusts no other.
    pub fn new(key: &MasterKey) -> Result<Self> {
        let pair = key.derive_pair("berm calls 1")?;
        let private = PrivatePkcs8KeyDer::from(pair.serialize_der());
        let certificate = CertificateParams::new([PEER_NAME.into()])?.self_signed(&pair)?.der().clone();
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let (roots, chain) = (Arc::new(roots), vec![certificate]);

        let provider = Arc::new(aws_lc_rs::default_provider());
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.clone());
        let mut client = client.with_client_auth_cert(chain.clone(), private.clone_key().into())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier);
        let mut server = server.with_single_cert(chain, private.into())?;
        (client.alpn_protocols, server.alpn_protocols) = (vec![PROTOCOL.into()], vec![PROTOCOL.into()]);
        Ok(Self { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }

    pub async fn make(&self, address: &str, call: &Call) -> Result<Channel> {
        let stream = TcpStream::connect(address)
            .await
            .with_context(|| format!("connect to the worker at {address}"))?;
        stream.set_nodelay(true)?;
        keep_alive(&stream)?;
        let mut channel = Channel::new(self.connector.connect(PEER_NAME.try_into()?, stream).await?);
        channel.send(call).await.map(|()| channel)
    }

    pub async fn take(&self, stream: TcpStream) -> Result<(Call, Channel)> {
        stream.set_nodelay(true)?;
        keep_alive(&stream)?;
        let mut channel = Channel::new(self.acceptor.accept(stream).await?);
        Ok((channel.receive().await?, channel))
    }
}
