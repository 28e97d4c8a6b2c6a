//! Signed tokens that grant access to a private site: an App's preview, or a port of an Environment. Each
//! holds an expiry time, the id of the API token that requested it, and a signature over both and the site.
//! Revoking the API token invalidates the link token.

use berm_types::apps::Preview;
use berm_types::id::{AppId, TokenId};
use chrono::{DateTime, SubsecRound, TimeDelta, Utc};

use crate::state::Api;

/// The query parameter that carries the token in a link.
pub const PARAMETER: &str = "berm_token";
const PREVIEW_LINK_LIFETIME: TimeDelta = TimeDelta::minutes(5);

/// Makes a short-lived link to an App's preview.
pub fn preview(api: &Api, app: &AppId, token: &TokenId, host: &str, issued_at: DateTime<Utc>) -> Preview {
    let expires_at = (issued_at + PREVIEW_LINK_LIFETIME).trunc_subsecs(0);
    Preview { url: url(api, app.as_str(), token, host, expires_at), expires_at }
}

/// `site` is the id of an App, or the label of a port.
pub fn url(api: &Api, site: &str, token: &TokenId, host: &str, expires_at: DateTime<Utc>) -> String {
    let link_token = Signer::new(api, PARAMETER, site).sign(expires_at.timestamp(), token);
    format!("{}/?{PARAMETER}={link_token}", api.origin_of(host))
}

/// Signs and verifies the link tokens of one site.
pub struct Signer([u8; 32]);

impl Signer {
    /// `carrier` is the name of the query parameter or cookie that holds the token. A token signed for one
    /// carrier is invalid in the other.
    pub fn new(api: &Api, carrier: &str, site: &str) -> Self {
        Self(api.key.derive(&format!("berm previews 2 {carrier} {site}")))
    }

    fn signature(&self, expires_at: i64, token: &TokenId) -> blake3::Hash {
        blake3::keyed_hash(&self.0, format!("{expires_at}.{token}").as_bytes())
    }

    pub fn sign(&self, expires_at: i64, token: &TokenId) -> String {
        format!("{expires_at}.{token}.{}", self.signature(expires_at, token))
    }

    /// Returns the API token's id, if the link token is authentic and has not expired.
    pub fn verify(&self, link_token: &str, now: i64) -> Option<TokenId> {
        let mut parts = link_token.splitn(3, '.');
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
            let link_token = signer.sign(expires_at, &token);
            prop_assert_eq!(signer.verify(&link_token, expires_at - 1), Some(token));
            prop_assert!(signer.verify(&link_token, expires_at).is_none() && Signer([2; 32]).verify(&link_token, 0).is_none());
            let mut changed = link_token.clone().into_bytes();
            *at.get_mut(&mut changed) = digit;
            prop_assert_eq!(signer.verify(str::from_utf8(&changed).unwrap(), 0).is_some(), changed == link_token.as_bytes());
        }
    }
}
