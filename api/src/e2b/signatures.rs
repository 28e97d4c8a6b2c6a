//! Signed URLs for `/files`. The client makes the signature, as a SHA-256 hash over the request and the
//! sandbox's access token. Such a URL may name no sandbox, so the signature is tried against each.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use berm_core::environments::e2b::grants::{self, Grant};
use berm_types::failure::{Code, Failure};
use chrono::Utc;
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use super::sandbox_tokens::TokenKind;
use crate::http::reply::Result;
use crate::state::Api;

/// How many grants one search tries.
const GRANT_LIMIT: i64 = 20_000;
/// For each API process. A further search waits for [`SEARCH_WAIT_LIMIT`], and is then refused.
pub const SEARCHES_AT_ONCE: usize = 2;
const SEARCH_WAIT_LIMIT: Duration = Duration::from_secs(2);

pub struct SignedRequest<'a> {
    /// Empty if the URL has none, and so is `user`.
    pub path: &'a str,
    pub user: &'a str,
    /// `read` or `write`.
    pub operation: &'static str,
    /// In Unix seconds.
    pub expiration: Option<i64>,
    pub signature: &'a str,
}

impl SignedRequest<'_> {
    /// Finds the grant whose access token made the signature. `sandbox` is the id that the request names, if any.
    pub async fn find_grant(&self, api: &Api, sandbox: Option<&str>) -> Result<Grant> {
        let refuse = |message| Failure::new(Code::Unauthenticated, message);
        let invalid = || refuse("The signature is not that of a running sandbox.");
        if self.expiration.is_some_and(|expiration| expiration < Utc::now().timestamp()) {
            // These are E2B's words, which its clients compare.
            return Err(refuse("signature is already expired").into());
        }
        let given = self.digest().ok_or_else(invalid)?;

        let busy =
            |_| Failure::new(Code::TooManyConnections, "Too many signed URLs are being checked. Try again.");
        let _slot = timeout(SEARCH_WAIT_LIMIT, api.signature_searches.acquire()).await.map_err(busy)??;
        let candidates = grants::of_reachable_sandboxes(&api.pool, sandbox, GRANT_LIMIT).await?;

        let issuer = TokenKind::Access.issuer(api);
        let start = Sha256::new_with_prefix(format!("{}:{}:{}:", self.path, self.operation, self.user));
        let end = self.expiration.map(|expiration| format!(":{expiration}")).unwrap_or_default();
        let is_signer = |grant: &Grant| {
            let hash =
                start.clone().chain_update(issuer.issue(&grant.sandbox, &grant.token)).chain_update(&end);
            blake3::Hash::from_bytes(hash.finalize().into()) == given
        };
        Ok(candidates.into_iter().find(is_signer).ok_or_else(invalid)?)
    }

    /// The hash in the signature, in a type that is compared in constant time.
    fn digest(&self) -> Option<blake3::Hash> {
        // In a URL that was not encoded, a `+` has become a space.
        let encoded = self.signature.strip_prefix("v1_")?.replace(' ', "+");
        blake3::Hash::from_slice(&BASE64_STANDARD_NO_PAD.decode(encoded).ok()?).ok()
    }
}
