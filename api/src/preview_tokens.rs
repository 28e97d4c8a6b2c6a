//! Preview tokens. Each has an expiry time, the id of the API token that asked for it, and a signature over
//! those and the App's id. It stops working when that API token is revoked.

use berm_types::apps::Preview;
use berm_types::id::{AppId, TokenId};
use chrono::{DateTime, SubsecRound, TimeDelta, Utc};

use crate::state::Api;

/// The query parameter that carries a preview token in a link.
pub const PARAMETER: &str = "berm_token";
const LINK_LIFE: TimeDelta = TimeDelta::minutes(5);

pub fn link(api: &Api, app: &AppId, token: &TokenId, host: &str, issued_at: DateTime<Utc>) -> Preview {
    let expires_at = (issued_at + LINK_LIFE).trunc_subsecs(0);
    let preview_token = Signer::new(api, PARAMETER, app).pass(expires_at.timestamp(), token);
    Preview { url: format!("{}/?{PARAMETER}={preview_token}", api.origin_of(host)), expires_at }
}

pub struct Signer([u8; 32]);

impl Signer {
    /// A pass for one carrier is none for the other.
    pub fn new(api: &Api, carrier: &str, app: &AppId) -> Self {
        Self(api.key.derive(&format!("berm previews 2 {carrier} {app}")))
    }

    fn signature(&self, until: i64, token: &TokenId) -> blake3::Hash {
        blake3::keyed_hash(&self.0, format!("{until}.{token}").as_bytes())
    }

    pub fn pass(&self, until: i64, token: &TokenId) -> String {
        format!("{until}.{token}.{}", self.signature(until, token))
    }

    /// The token of a pass that is genuine and has not expired.
    pub fn accept(&self, pass: &str, now: i64) -> Option<TokenId> {
        let mut parts = pass.splitn(3, '.');
        let (until, token) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let signature: blake3::Hash = parts.next()?.parse().ok()?;
        // Hashes are compared in constant time.
        (now < until && signature == self.signature(until, &token)).then_some(token)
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
        fn a_pass_holds_only_unchanged_with_its_key_and_until_its_time(until in 1..1i64 << 40, at: prop::sample::Index, digit in b'0'..=b'9') {
            let (signer, token) = (Signer([1; 32]), TokenId::random());
            let pass = signer.pass(until, &token);
            prop_assert_eq!(signer.accept(&pass, until - 1), Some(token));
            prop_assert!(signer.accept(&pass, until).is_none() && Signer([2; 32]).accept(&pass, 0).is_none());
            let mut changed = pass.clone().into_bytes();
            *at.get_mut(&mut changed) = digit;
            prop_assert_eq!(signer.accept(str::from_utf8(&changed).unwrap(), 0).is_some(), changed == pass.as_bytes());
        }
    }
}
