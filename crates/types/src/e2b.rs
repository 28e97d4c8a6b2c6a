//! A token in the spelling that E2B's older SDKs demand of an API key: `e2b_`, and then the token in hex.

const PREFIX: &str = "e2b_";

pub fn api_key_of(token: &str) -> String {
    format!("{PREFIX}{}", hex::encode(token))
}

/// Returns `None` if the key is not in this spelling.
pub fn token_of(api_key: &str) -> Option<String> {
    String::from_utf8(hex::decode(api_key.strip_prefix(PREFIX)?).ok()?).ok()
}
