//! Tells the user and the client how to reach `berm dev`: `client.json`, a link to the console, and a first command to try.

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use berm_core::accounts::{self, tokens};
use berm_core::engine::scope::Scope;
use berm_types::id::TokenId;
use berm_worker::drivers::DriverChoice;
use berm_worker::sys::{files, programs};
use sqlx::PgPool;

use crate::client::connection::{self, Login};
use crate::client::e2b;
use crate::installation::default_data_dir;

const ACCOUNT: &str = "dev";

fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

/// Writes `client.json`. The token of the previous start is reused, unless it was revoked.
pub async fn write_login(pool: &PgPool, data_dir: &Path, address: SocketAddr) -> Result<Login> {
    let file = data_dir.join(connection::LOGIN_FILE);
    let token = match Login::read(&file) {
        Ok(Login { token, .. }) if tokens::authenticate(pool, &token).await?.is_some() => token,
        _ => {
            accounts::create(pool, ACCOUNT).await?;
            let account = accounts::find(pool, ACCOUNT).await?.context("the account is gone")?;
            let db = &mut *pool.acquire().await?;
            let token = tokens::NewToken {
                id: &TokenId::random(),
                scope: &Scope::of(&account.id),
                name: "berm dev",
                operator: true,
                maker: None,
                lifetime_seconds: None,
            };
            tokens::create(db, token).await?
        }
    };
    let login = Login { url: url(address), token };
    files::write_private(&file, &(serde_json::to_string_pretty(&login)? + "\n"))?;
    Ok(login)
}

pub fn announce(
    Login { url, token }: &Login,
    data_dir: &Path,
    DriverChoice { name, why, .. }: &DriverChoice,
) -> Result<()> {
    let quoted = |path: &Path| {
        anyhow::Ok(shlex::try_quote(&std::path::absolute(path)?.to_string_lossy())?.into_owned())
    };
    let program = std::env::current_exe()?;
    let mut setup = Vec::new();
    let berm_on_path = programs::locate("berm").and_then(|found| found.canonicalize().ok());
    if berm_on_path.as_ref() != Some(&program) {
        setup.push(format!("PATH={}:\"$PATH\"", quoted(program.parent().unwrap_or(&program))?));
    }
    if data_dir != default_data_dir() {
        setup.push(format!("BERM_DATA_DIR={}", quoted(data_dir)?));
    }
    let setup = if setup.is_empty() { String::new() } else { format!("  export {}\n", setup.join(" ")) };
    let e2b_exports = e2b::exports(&url.parse()?, token)?.join("\n  ");
    Ok(write!(
        stdout(),
        "
berm is ready at {url}
The driver is {name}: {why}.
This link signs in to the console: {url}/console#token={token}

Try this in another shell:

{setup}  berm env create hello
  berm run hello uname -a

To run a program that was written for E2B's SDKs, set these first:

  {e2b_exports}

Ctrl-C saves all work and stops.

"
    )?)
}
