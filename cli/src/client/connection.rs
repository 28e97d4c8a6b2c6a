//! Finds the API's address and a token, from flags or from `client.json`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};
use url::Url;

pub const LOGIN_FILE: &str = "client.json";

/// The content of [`LOGIN_FILE`], which `berm dev` writes.
#[derive(Serialize, Deserialize)]
pub struct Login {
    pub url: String,
    pub token: String,
}

impl Login {
    pub fn read(file: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(file)?)?)
    }
}

#[derive(Args)]
pub struct Connection {
    /// The API's URL [default: the URL in `client.json`]
    #[arg(long, env = "BERM_URL", global = true)]
    url: Option<String>,

    /// The token for the API [default: the token in `client.json`]
    #[arg(long, env = "BERM_TOKEN", global = true, hide_env_values = true)]
    token: Option<String>,

    /// An idempotency key. Repeating the command with the same key within 30 days does nothing twice
    #[arg(long, global = true, value_parser = parse_key)]
    pub key: Option<String>,

    /// How long to keep retrying when the API stops answering
    #[arg(long, env = "BERM_RETRY_SECONDS", global = true, default_value_t = 120)]
    pub retry_seconds: u32,
}

fn parse_key(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=100).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
    if is_valid { Ok(text.into()) } else { Err("expected 1 to 100 ASCII characters, with no space") }
}

/// Trims a setting, and treats a blank setting as unset.
fn non_blank(setting: &Option<String>) -> Option<String> {
    setting.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(String::from)
}

impl Connection {
    /// The token in [`LOGIN_FILE`] is only ever sent to the address in that file.
    pub fn url_and_token(&self, data_dir: &Path) -> Result<(Url, String)> {
        let (url, token) = match (non_blank(&self.url), non_blank(&self.token)) {
            (Some(url), Some(token)) => (url, token),
            (Some(_), None) => bail!("BERM_URL is set, so BERM_TOKEN must be too"),
            (None, token) => {
                let file = data_dir.join(LOGIN_FILE);
                let saved = Login::read(&file).with_context(|| {
                    format!(
                        "start `berm dev`, or set BERM_URL and BERM_TOKEN; cannot read {}",
                        file.display()
                    )
                })?;
                (saved.url, token.unwrap_or(saved.token))
            }
        };
        ensure!(
            token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the token has a space or a character that no token has"
        );
        let parsed = Url::parse(&url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let parsed = parsed.with_context(|| format!("{url:?} is no address like http://127.0.0.1:7070"))?;
        Ok((parsed, token))
    }
}
