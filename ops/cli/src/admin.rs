//! Operating commands. They go straight to the database, and print a line for each row.

use std::io::{Write, stdout};

use anyhow::{Context, Result, ensure};
use berm_core::id::TokenId;
use berm_core::store::Store;
use berm_core::{accounts, images};
use berm_worker::cache::Cache;
use clap::{Args, Subcommand};
use sqlx::PgPool;

use crate::installation::Installation;

#[derive(Args)]
pub struct Scoped<C: Subcommand> {
    #[command(subcommand)]
    pub command: C,
    #[command(flatten)]
    pub installation: Installation,
}

fn name(text: &str) -> Result<String, &'static str> {
    let fits = (1..=100).contains(&text.trim().chars().count()) && !text.trim().contains(char::is_control);
    fits.then(|| text.trim().into()).ok_or("a name is one line of 1 to 100 characters")
}

#[derive(Subcommand)]
pub enum Account {
    /// Create an account, and print its id
    Create {
        #[arg(value_parser = name)]
        name: String,
    },
    /// Print each account's id and name
    List,
}

impl Account {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        match self {
            Self::Create { name } => {
                let account = accounts::create(&pool, &name).await?;
                writeln!(
                    stdout(),
                    "{}",
                    account.with_context(|| format!("an account named {name} exists"))?.id
                )?;
            }
            Self::List => {
                for account in accounts::list(&pool).await? {
                    writeln!(stdout(), "{}\t{}", account.id, account.name)?;
                }
            }
        }
        Ok(())
    }
}

#[derive(Subcommand)]
pub enum Token {
    /// Create a token, and print it. It cannot be shown again
    Create {
        /// The account's name or id
        #[arg(long, value_parser = name)]
        account: String,
        #[arg(long, default_value = "token", value_parser = name)]
        name: String,
        /// Let the token also see workers
        #[arg(long)]
        operator: bool,
    },
    /// Print each token's id, account, role and name
    List,
    /// Make a token useless at once
    Revoke { id: TokenId },
}

impl Token {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        match self {
            Self::Create { account, name, operator } => {
                let found = accounts::find(&pool, &account).await?;
                let account = found
                    .with_context(|| format!("there is no account {account}; see `berm account list`"))?;
                writeln!(stdout(), "{}", accounts::create_token(&pool, &account.id, &name, operator).await?)?;
            }
            Self::List => {
                for token in accounts::list_tokens(&pool).await? {
                    let role = if token.operator { "operator" } else { "account" };
                    writeln!(stdout(), "{}\t{}\t{role}\t{}", token.id, token.account_name, token.name)?;
                }
            }
            Self::Revoke { id } => {
                ensure!(accounts::revoke_token(&pool, &id).await?, "there is no token {id}")
            }
        }
        Ok(())
    }
}

#[derive(Subcommand)]
pub enum Image {
    /// Build the default image from the distribution's packages, and use it for new sandboxes
    Build {
        /// Build it again, with today's packages, even if the cache has one
        #[arg(long)]
        fresh: bool,
        #[command(flatten)]
        cache: Cache,
    },
    /// Print each image's name, digest and size in bytes
    List,
}

impl Image {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        match self {
            Self::Build { fresh, cache } => {
                let digest = publish_default(&pool, &installation.store(&pool).await?, &cache, fresh).await?;
                writeln!(stdout(), "{digest}")?;
            }
            Self::List => {
                for (name, digest, bytes) in images::list(&pool).await? {
                    writeln!(stdout(), "{name}\t{digest}\t{bytes}")?;
                }
            }
        }
        Ok(())
    }
}

pub async fn publish_default(pool: &PgPool, store: &Store, cache: &Cache, fresh: bool) -> Result<String> {
    let (digest, file) = cache.default_image(fresh).await?;
    images::publish(pool, store, images::DEFAULT, &digest, &file).await?;
    Ok(digest)
}
