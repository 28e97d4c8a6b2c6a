//! The certificate authority that an account's Environments trust, so that the worker can read HTTPS requests
//! and add credentials to them. The authority's key never leaves a worker.

use std::sync::Arc;

use anyhow::Result;
use berm_core::db::root_key::RootKey;
use berm_types::id::AccountId;
use chrono::{Datelike, Utc};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    /// Derived from the master key, so every worker has the same authority for an account.
    pub fn of(account: &AccountId, key: &RootKey) -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "berm egress");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key_pair = key.derive_pair(&format!("berm egress 1 {account}"))?;
        Ok(Self(CertifiedIssuer::self_signed(authority, key_pair)?))
    }

    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    /// A TLS acceptor with a fresh certificate for the host `name`.
    pub(super) fn acceptor(&self, name: &str) -> Result<TlsAcceptor> {
        let mut server = CertificateParams::new([name.into()])?;
        let key = KeyPair::generate()?;
        let year = Utc::now().year();
        server.distinguished_name.push(DnType::CommonName, "berm");
        server.not_before = rcgen::date_time_ymd(year - 1, 12, 1);
        server.not_after = rcgen::date_time_ymd(year + 1, 2, 1);
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        server.use_authority_key_identifier_extension = true;
        let chain = vec![server.signed_by(&key, &self.0)?.into()];
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        let private_key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let config = config.with_single_cert(chain, private_key.into())?;
        Ok(Arc::new(config).into())
    }
}
