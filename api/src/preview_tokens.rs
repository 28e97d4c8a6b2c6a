//! Signed tokens that grant access to an App's preview. Each holds an expiry time, the id of the API token
//! that requested it, and a signature over both and the App's id. Revoking the API token invalidates the
//! preview token.

use berm_types::apps::Preview;
use berm_types::id::{AppId, TokenId};
use chrono::{DateTime, SubsecRound, TimeDelta, Utc};

use crate::state::Api;

/// The query parameter that carries a preview token in a link.
pub const PARAMETER: &str = "berm_token";
const LINK_LIFETIME: TimeDelta = TimeDelta::minutes(5);

/// Makes a short-lived preview URL.
pub fn link(api: &Api, app: &AppId, token: &TokenId, host: &str, issued_at: DateTime<Utc>) -> Preview {
    let expires_at = (issued_at + LINK_LIFETIME).trunc_subsecs(0);
    let preview_token = Signer::new(api, PARAMETER, app).sign(expires_at.timestamp(), token);
    Preview { url: format!("{}/?{PARAMETER}={preview_token}", api.origin_of(host)), expires_at }
}

/// Signs and verifies the preview tokens of one App.
pub struct Signer([u8; 32]);

impl Signer {
    /// `carrier` is the name of the query parameter or cookie that holds the token. A token signed for one
    /// carrier is invalid in the other.
    pub fn new(api: &Api, carrier: &str, app: &AppId) -> Self {
        Self(api.key.derive(&format!("berm previews 2 {carrier} {app}")))
    }

    fn signature(&self, expires_at: i64, token: &TokenId) -> blake3::Hash {
        blake3::keyed_hash(&self.0, format!("{expires_at}.{token}").as_bytes())
    }

    pub fn sign(&self, expires_at: i64, token: &TokenId) -> String {
        format!("{expires_at}.{token}.{}", self.signature(expires_at, token))
    }

    /// Returns the API token's id, if the preview token is authentic and has not expired.
    pub fn verify(&self, preview_token: &str, now: i64) -> Option<TokenId> {
        let mut parts = preview_token.splitn(3, '.');
        let expires_at = parts.next()?.parse().ok()?;
        let token = parts.next()?.parse().ok()?;
        let signature: blake3::Hash = parts.next()?.parse().ok()?;
        // Hashes are compared in constant time.
        (now < expires_at && signature == self.signature(expires_at, &token)).then_some(token)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_pass_holds_only_unchanged_with_its_key_and_until_its_time(expires_at in 1..1i64 << 40, at: prop::sample::Index, digit in b'0'..=b'9') {
            let (signer, token) = (Signer([1; 32]), TokenId::random());
            let preview_token = signer.sign(expires_at, &token);
            prop_assert_eq!(signer.verify(&preview_token, expires_at - 1), Some(token));
            prop_assert!(signer.verify(&preview_token, expires_at).is_none() && Signer([2; 32]).verify(&preview_token, 0).is_none());
            let mut changed = preview_token.clone().into_bytes();
            *at.get_mut(&mut changed) = digit;
            prop_assert_eq!(signer.verify(str::from_utf8(&changed).unwrap(), 0).is_some(), changed == preview_token.as_bytes());
        }
    }
}
