//! The root key, from which an installation's other keys are derived. It never changes. The database holds it,
//! sealed under each [master key](super::master_key).

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A sealed value is this byte, a nonce, and JSON under XChaCha20-Poly1305.
const SEALED_VERSION: u8 = 1;
const NONCE_BYTES: usize = 24;
/// What PKCS #8 puts before the seed of an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Names with their secret values: variables or HTTP headers.
pub type SecretValues = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct RootKey {
    secret: [u8; 32],
    /// The key of the fingerprints that are stored with idempotency keys.
    pub request_key: [u8; 32],
}

impl RootKey {
    pub fn from_secret(secret: [u8; 32]) -> Self {
        Self { secret, request_key: blake3::derive_key("berm requests 1", &secret) }
    }

    /// Derives a subkey. Stored data depends on the `purpose` strings, so never change them.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.secret)
    }

    /// Derives a key pair. Ed25519 signatures are deterministic, so every process makes the same certificate.
    pub fn derive_pair(&self, purpose: &str) -> Result<rcgen::KeyPair> {
        let private = [PKCS8_PREFIX, &self.derive(purpose)].concat();
        Ok(rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&private.into(), &rcgen::PKCS_ED25519)?)
    }

    /// The identity with which the API and the workers authenticate each other.
    pub fn rpc_key_pair(&self) -> Result<rcgen::KeyPair> {
        self.derive_pair("berm calls 1")
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new(&self.derive("berm sealed values 1").into())
    }

    /// Encrypts a value. It can be unsealed only with the same `holder`, so it is useless if copied to
    /// another row.
    pub fn seal(&self, holder: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        let nonce = rand::random::<[u8; NONCE_BYTES]>();
        let json = serde_json::to_vec(value)?;
        let sealed = self.cipher().encrypt(&nonce.into(), Payload { msg: &json, aad: holder.as_bytes() });
        Ok([&[SEALED_VERSION][..], &nonce, &sealed.map_err(|_| anyhow!("a value is too long to seal"))?]
            .concat())
    }

    pub fn unseal<T: DeserializeOwned>(&self, holder: &str, sealed: &[u8]) -> Result<T> {
        let open = || {
            let (nonce, msg) = sealed.strip_prefix(&[SEALED_VERSION])?.split_first_chunk::<NONCE_BYTES>()?;
            let json =
                self.cipher().decrypt(&XNonce::from(*nonce), Payload { msg, aad: holder.as_bytes() }).ok()?;
            serde_json::from_slice(&json).ok()
        };
        open().with_context(|| format!("a sealed value of {holder} is damaged"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_sealed_value_opens_only_whole_with_its_key_and_for_its_holder(value: String, flipped: prop::sample::Index) {
            let key = RootKey::from_secret([1; 32]);
            let mut sealed = key.seal("row", &value).unwrap();
            prop_assert_eq!(key.unseal::<String>("row", &sealed).unwrap(), value);
            prop_assert!(key.unseal::<String>("other", &sealed).is_err());
            prop_assert!(RootKey::from_secret([2; 32]).unseal::<String>("row", &sealed).is_err());
            *flipped.get_mut(&mut sealed) ^= 1;
            prop_assert!(key.unseal::<String>("row", &sealed).is_err());
        }
    }
}
