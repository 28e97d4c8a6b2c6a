//! Mutual TLS. Every process derives the same key pair from the master key, and trusts no other key.

use std::sync::Arc;

use anyhow::{Context, Result};
use berm_protocol::link::Channel;
use rcgen::{CertificateParams, KeyPair};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::keep_alive;

/// Names the protocol and its version.
const PROTOCOL: &[u8] = b"berm-call/2";
const PEER_NAME: &str = "berm.invalid";

/// The one certificate that both ends present, and both ends trust.
struct Identity {
    chain: Vec<CertificateDer<'static>>,
    private_key: PrivateKeyDer<'static>,
    roots: Arc<RootCertStore>,
}

impl Identity {
    fn new(key: &KeyPair) -> Result<Self> {
        let certificate = CertificateParams::new([PEER_NAME.into()])?.self_signed(key)?.der().clone();
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let private_key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        Ok(Self { chain: vec![certificate], private_key, roots: roots.into() })
    }
}

/// The API's end.
pub struct Connector(TlsConnector);

impl Connector {
    pub fn new(key: &KeyPair) -> Result<Self> {
        let identity = Identity::new(key)?;
        let mut config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(identity.roots)
            .with_client_auth_cert(identity.chain, identity.private_key)?;
        config.alpn_protocols = vec![PROTOCOL.into()];
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn connect(&self, address: &str) -> Result<Channel> {
        let stream = TcpStream::connect(address)
            .await
            .with_context(|| format!("connect to the worker at {address}"))?;
        stream.set_nodelay(true)?;
        keep_alive(&stream)?;
        Ok(Channel::new(self.0.connect(PEER_NAME.try_into()?, stream).await?))
    }
}

/// The worker's end.
#[derive(Clone)]
pub struct Acceptor(TlsAcceptor);

impl Acceptor {
    pub fn new(key: &KeyPair) -> Result<Self> {
        let identity = Identity::new(key)?;
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier =
            WebPkiClientVerifier::builder_with_provider(identity.roots, provider.clone()).build()?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(identity.chain, identity.private_key)?;
        config.alpn_protocols = vec![PROTOCOL.into()];
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn accept(&self, stream: TcpStream) -> Result<Channel> {
        stream.set_nodelay(true)?;
        keep_alive(&stream)?;
        Ok(Channel::new(self.0.accept(stream).await?))
    }
}
