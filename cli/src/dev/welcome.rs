//! How a user reaches `berm dev`: `client.json`, a link to the console, and a first command to try.

use std::io::{Write, stdout};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use berm_core::accounts::{self, tokens};
use berm_core::engine::scope::Scope;
use berm_types::id::TokenId;
use berm_worker::drivers::Choice;
use berm_worker::sys::{files, programs};
use sqlx::PgPool;

use crate::client::connection::{self, Login};
use crate::installation::default_data_dir;

const ACCOUNT: &str = "dev";

fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

/// Keeps the token of the last start, unless it was revoked.
pub async fn publish(pool: &PgPool, data_dir: &Path, address: SocketAddr) -> Result<Login> {
    let file = data_dir.join(connection::FILE);
    let token = match Login::read(&file) {
        Ok(Login { token, .. }) if tokens::authenticate(pool, &token).await?.is_some() => token,
        _ => {
            accounts::create(pool, ACCOUNT).await?;
            let account = accounts::find(pool, ACCOUNT).await?.context("the account is gone")?;
            tokens::create(
                &mut *pool.acquire().await?,
                &TokenId::random(),
                &Scope::of(&account.id),
                "berm dev",
                true,
            )
            .await?
        }
    };
    let login = Login { url: url(address), token };
    files::write_private(&file, &(serde_json::to_string_pretty(&login)? + "\n"))?;
    Ok(login)
}

pub fn announce(
    Login { url, token }: &Login,
    data_dir: &Path,
    Choice { name, why, .. }: &Choice,
) -> Result<()> {
    let quoted = |path: &Path| {
        anyhow::Ok(shlex::try_quote(&std::path::absolute(path)?.to_string_lossy())?.into_owned())
    };
    let program = std::env::current_exe()?;
    let mut setup = Vec::new();
    if programs::locate("berm").and_then(|found| found.canonicalize().ok()).as_ref() != Some(&program) {
        setup.push(format!("PATH={}:\"$PATH\"", quoted(program.parent().unwrap_or(&program))?));
    }
    if data_dir != default_data_dir() {
        setup.push(format!("BERM_DATA_DIR={}", quoted(data_dir)?));
    }
    let setup = if setup.is_empty() { String::new() } else { format!("  export {}\n", setup.join(" ")) };
    Ok(write!(
        stdout(),
        "
berm is ready at {url}
The driver is {name}: {why}.
This link signs in to the console: {url}/console#token={token}

Try this in another shell:

{setup}  berm env create hello
  berm run hello uname -a

Ctrl-C saves all work and stops.

"
    )?)
}
