//! How a user reaches `berm dev`: `client.json`, and a first command to try.

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berm_core::accounts::{self, Scope};
use berm_core::id::TokenId;
use berm_worker::drivers::Choice;
use berm_worker::sys::files;
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

const ACCOUNT: &str = "dev";

#[derive(Serialize, Deserialize)]
struct Client {
    url: String,
    token: String,
}

fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

/// Keeps the token of the last start, unless it was revoked.
pub async fn publish(pool: &PgPool, data_dir: &Path, address: SocketAddr) -> Result<PathBuf> {
    let file = std::path::absolute(data_dir.join("client.json"))?;
    let earlier = std::fs::read(&file).ok().and_then(|bytes| serde_json::from_slice::<Client>(&bytes).ok());
    let token = match earlier {
        Some(Client { token, .. }) if accounts::authenticate(pool, &token).await?.is_some() => token,
        _ => {
            accounts::create(pool, ACCOUNT).await?;
            let account = accounts::find(pool, ACCOUNT).await?.context("the account is gone")?;
            accounts::create_token(
                &mut *pool.acquire().await?,
                &TokenId::random(),
                &Scope::of(&account.id),
                "berm dev",
                true,
            )
            .await?
        }
    };
    files::write_private(
        &file,
        &(serde_json::to_string_pretty(&Client { url: url(address), token })? + "\n"),
    )?;
    Ok(file)
}

pub fn announce(file: &Path, address: SocketAddr, Choice { name, why, .. }: &Choice) -> Result<()> {
    let (url, file) = (url(address), file.display().to_string().replace('\'', r"'\''"));
    Ok(write!(
        stdout(),
        r#"
berm is ready at {url}
The driver is {name}: {why}.

Try this in another shell:

  api() {{ curl -sS -H "Authorization: Bearer $(jq -r .token '{file}')" -H "Content-Type: application/json" -d "$2" "{url}$1"; }}
  api "/api/apps/$(api /api/apps '{{"name": "hello"}}' | jq -r .id)/commands" '{{"command": "uname -a"}}'

Ctrl-C saves all work and stops.

"#
    )?)
}
