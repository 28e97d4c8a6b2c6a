//! Encryption for the store.
//!
//! A *sealed frame* is a version byte, a random salt, and the content under AES-256-GCM. Each frame has a key of
//! its own, which is a keyed BLAKE3 hash of its salt. So there is no limit on how many frames one key can seal,
//! as there would be with GCM's short nonces.

use anyhow::{Result, anyhow};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

const VERSION: u8 = 2;
const SALT_BYTES: usize = 24;
const TAG_BYTES: usize = 16;
/// How much longer a sealed frame is than its content.
pub(crate) const FRAME_OVERHEAD: usize = 1 + SALT_BYTES + TAG_BYTES;

/// The key of one account's objects, or of the objects that all accounts share.
#[derive(Clone)]
pub struct StoreKey {
    for_frames: [u8; 32],
    for_names: [u8; 32],
}

impl StoreKey {
    pub fn new(secret: &[u8; 32]) -> Self {
        Self {
            for_frames: blake3::derive_key("berm store frames 2", secret),
            for_names: blake3::derive_key("berm store names 2", secret),
        }
    }

    /// The frame opens only with the same `context`.
    pub fn seal(&self, context: &[u8], content: &[u8]) -> Result<Vec<u8>> {
        let salt: [u8; SALT_BYTES] = rand::random();
        let mut frame = Vec::with_capacity(content.len() + FRAME_OVERHEAD);
        frame.push(VERSION);
        frame.extend_from_slice(&salt);
        frame.extend_from_slice(content);
        let encrypted = &mut frame[1 + SALT_BYTES..];
        let tag = self
            .cipher(&salt)
            .and_then(|cipher| cipher.seal_in_place_separate_tag(nonce(), Aad::from(context), encrypted).ok())
            .ok_or_else(|| anyhow!("encryption failed"))?;
        frame.extend_from_slice(tag.as_ref());
        Ok(frame)
    }

    /// Returns `None` if the frame is damaged, or was sealed with another key or context.
    pub fn open(&self, context: &[u8], frame: &[u8]) -> Option<Vec<u8>> {
        let (salt, encrypted) = frame.strip_prefix(&[VERSION])?.split_first_chunk()?;
        let mut content = encrypted.to_vec();
        let length = self.cipher(salt)?.open_in_place(nonce(), Aad::from(context), &mut content).ok()?.len();
        content.truncate(length);
        Some(content)
    }

    /// A name for the object that tells nothing to someone without the key.
    pub(crate) fn hide_name(&self, name: &str) -> String {
        blake3::keyed_hash(&self.for_names, name.as_bytes()).to_string()
    }

    fn cipher(&self, salt: &[u8; SALT_BYTES]) -> Option<LessSafeKey> {
        let key = blake3::keyed_hash(&self.for_frames, salt);
        UnboundKey::new(&AES_256_GCM, key.as_bytes()).ok().map(LessSafeKey::new)
    }
}

/// A constant nonce is safe, because each key encrypts one frame.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_frame_opens_only_whole_with_its_key_and_context(content: Vec<u8>, flipped: prop::sample::Index) {
            let key = StoreKey::new(&[1; 32]);
            let mut frame = key.seal(b"here", &content).unwrap();
            prop_assert_eq!(frame.len(), content.len() + FRAME_OVERHEAD);
            prop_assert_ne!(&key.seal(b"here", &content).unwrap(), &frame);
            prop_assert_eq!(key.open(b"here", &frame), Some(content));
            prop_assert_eq!(key.open(b"there", &frame), None);
            prop_assert_eq!(StoreKey::new(&[2; 32]).open(b"here", &frame), None);
            prop_assert_eq!(key.open(b"here", &frame[..flipped.index(frame.len())]), None);
            *flipped.get_mut(&mut frame) ^= 1;
            prop_assert_eq!(key.open(b"here", &frame), None);
        }
    }
}
