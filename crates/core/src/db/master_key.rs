//! The master key. It is kept in a file and never in the database, which holds only a fingerprint.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::PgPool;

/// A sealed value is this byte, a nonce, and JSON under XChaCha20-Poly1305.
const SEALED_VERSION: u8 = 1;
const NONCE_BYTES: usize = 24;
/// What PKCS #8 puts before the seed of an Ed25519 key (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Names with their secret values: variables or HTTP headers.
pub type SecretValues = BTreeMap<String, String>;

#[derive(Clone)]
pub struct MasterKey([u8; 32]);

impl MasterKey {
    /// Reads the key and checks that it belongs to this database. The first process to do so records the
    /// key's fingerprint, after creating the key file if there is none.
    pub async fn open(path: &Path, pool: &PgPool) -> Result<Self> {
        let mut db = pool.begin().await?;
        sqlx::query!("LOCK master_key").execute(&mut *db).await?;
        let recorded: Option<Vec<u8>> =
            sqlx::query_scalar!("SELECT fingerprint FROM master_key").fetch_optional(&mut *db).await?;
        if recorded.is_none() && !path.exists() {
            create(path).with_context(|| format!("cannot create the master key {}", path.display()))?;
        }
        let hint = "set BERM_MASTER_KEY_FILE to the file that this database was set up with";
        let text = fs::read_to_string(path)
            .with_context(|| format!("cannot read the master key {} ({hint})", path.display()))?;
        let key = hex::FromHex::from_hex(text.trim_start_matches('\u{feff}').trim());
        let key =
            Self(key.map_err(|_| anyhow!("{} is not a master key, which is 64 hex digits", path.display()))?);
        let fingerprint = key.derive("berm fingerprint 1");
        ensure!(
            recorded.is_none_or(|recorded| recorded == fingerprint),
            "{} is another master key; {hint}",
            path.display()
        );
        sqlx::query!(
            "INSERT INTO master_key (fingerprint) VALUES ($1) ON CONFLICT DO NOTHING",
            &fingerprint[..]
        )
        .execute(&mut *db)
        .await?;
        db.commit().await?;
        Ok(key)
    }

    /// Derives a subkey. Stored data depends on the `purpose` strings, so never change them.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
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

fn create(path: &Path) -> Result<()> {
    let folder = std::path::absolute(path)?.with_file_name("");
    fs::create_dir_all(&folder)?;
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    writeln!(file, "{}", hex::encode(rand::random::<[u8; 32]>()))?;
    file.sync_all()?;
    Ok(File::open(folder)?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_sealed_value_opens_only_whole_with_its_key_and_for_its_holder(value: String, flipped: prop::sample::Index) {
            let key = MasterKey([1; 32]);
            let mut sealed = key.seal("row", &value).unwrap();
            prop_assert_eq!(key.unseal::<String>("row", &sealed).unwrap(), value);
            prop_assert!(key.unseal::<String>("other", &sealed).is_err());
            prop_assert!(MasterKey([2; 32]).unseal::<String>("row", &sealed).is_err());
            *flipped.get_mut(&mut sealed) ^= 1;
            prop_assert!(key.unseal::<String>("row", &sealed).is_err());
        }
    }
}
