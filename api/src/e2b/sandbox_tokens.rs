//! A sandbox's own tokens. They are derived and never stored, so they stay the same across pauses. Each holds
//! the id of the API token that it was issued to, and stops working when that token is revoked.

use axum::http::HeaderMap;
use berm_types::id::TokenId;

use crate::state::Api;

#[derive(Clone, Copy)]
pub enum TokenKind {
    /// Gives all access: to processes, to files, and to ports.
    Access,
    /// Gives access to the ports only.
    Traffic,
}

pub struct Issuer([u8; 32]);

impl TokenKind {
    pub fn header(self) -> &'static str {
        match self {
            Self::Access => "x-access-token",
            Self::Traffic => "e2b-traffic-access-token",
        }
    }

    pub fn issuer(self, api: &Api) -> Issuer {
        Issuer(api.key.derive(&format!("berm e2b tokens 1 {}", self.header())))
    }

    /// If the request has a token of this kind for the sandbox, returns the API token that it was issued to. The
    /// caller must check that the API token still exists.
    pub fn verify(self, api: &Api, sandbox: &str, headers: &HeaderMap) -> Option<TokenId> {
        let (token, signature) = headers.get(self.header())?.to_str().ok()?.split_once('.')?;
        let token = token.parse().ok()?;
        // Hashes are compared in constant time.
        (signature.parse::<blake3::Hash>().ok()? == self.issuer(api).signature(sandbox, &token))
            .then_some(token)
    }
}

impl Issuer {
    pub fn issue(&self, sandbox: &str, token: &TokenId) -> String {
        format!("{token}.{}", self.signature(sandbox, token))
    }

    fn signature(&self, sandbox: &str, token: &TokenId) -> blake3::Hash {
        blake3::keyed_hash(&self.0, format!("{token}.{sandbox}").as_bytes())
    }
}
