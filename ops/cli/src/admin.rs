//! `berm account` and `berm token`. They go straight to the database, and print a line for each row.

use std::io::{Write, stdout};

use anyhow::{Context, Result, ensure};
use berm_core::accounts;
use berm_core::id::TokenId;
use clap::{Args, Subcommand};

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
