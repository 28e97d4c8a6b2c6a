//! `berm account` and `berm token`. They use the database directly, not the API, and print a line for each row.

use std::io::{Write, stdout};

use anyhow::{Context, Result};
use berm_core::accounts::usage::{self, Prices};
use berm_core::accounts::{self, tokens};
use berm_core::db::page::Window;
use berm_core::engine::scope::Scope;
use berm_types::id::{AccountId, TokenId};
use clap::{Args, Subcommand};
use sqlx::PgPool;

use crate::installation::Installation;

#[derive(Args)]
pub struct WithInstallation<C: Subcommand> {
    #[command(subcommand)]
    pub command: C,
    #[command(flatten)]
    pub installation: Installation,
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let is_valid = (1..=100).contains(&name.chars().count()) && !name.contains(char::is_control);
    if is_valid { Ok(name.into()) } else { Err("a name is one line of 1 to 100 characters") }
}

fn parse_amount(text: &str) -> Result<f64, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(amount) if amount.abs() <= 1e12 => Ok(amount),
        _ => Err("expected a number such as 12.50, of at most 10^12"),
    }
}

fn parse_price(text: &str) -> Result<f64, &'static str> {
    let price = parse_amount(text)?;
    if price >= 0.0 { Ok(price) } else { Err("a price is not negative") }
}

async fn find_account_id(pool: &PgPool, account: &str) -> Result<AccountId> {
    let found = accounts::find(pool, account.trim()).await?;
    Ok(found.with_context(|| format!("there is no account {account}; see `berm account list`"))?.id)
}

#[derive(Subcommand)]
pub enum Account {
    /// Create an account, and print its id
    Create {
        #[arg(value_parser = parse_name)]
        name: String,
    },
    /// Print each account's id and name, and the balance of each metered account
    List,
    /// Set the prices of an account's Environments, in any currency. Give no price to stop metering
    Prices {
        /// The account's name or id
        account: String,
        /// The price of each hour that an Environment runs
        #[arg(long, default_value_t = 0.0, value_parser = parse_price)]
        running_hour: f64,
        /// The price of storing 1 GiB for a month (730 hours)
        #[arg(long, default_value_t = 0.0, value_parser = parse_price)]
        gib_month: f64,
    },
    /// Add credit to an account, and print the new balance
    Credit {
        /// The account's name or id
        account: String,
        #[arg(allow_negative_numbers = true, value_parser = parse_amount)]
        amount: f64,
    },
}

impl Account {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        match self {
            Self::Create { name } => {
                let account = accounts::create(&pool, &name).await?;
                let account = account.with_context(|| format!("an account named {name} exists"))?;
                writeln!(stdout(), "{}", account.id)?;
            }
            Self::List => {
                for account in accounts::list(&pool).await? {
                    let credit = usage::balance(&mut *pool.acquire().await?, &account.id).await?;
                    let balance =
                        if credit.metered { credit.balance.to_string() } else { "unmetered".into() };
                    writeln!(stdout(), "{}\t{}\t{balance}", account.id, account.name)?;
                }
            }
            Self::Prices { account, running_hour, gib_month } => {
                let is_metered = running_hour + gib_month > 0.0;
                let prices =
                    is_metered.then_some(Prices { per_running_hour: running_hour, per_gib_month: gib_month });
                usage::set_prices(&pool, &find_account_id(&pool, &account).await?, prices).await?;
            }
            Self::Credit { account, amount } => {
                let account = find_account_id(&pool, &account).await?;
                usage::grant(&pool, &account, amount).await?;
                let credit = usage::balance(&mut *pool.acquire().await?, &account).await?;
                writeln!(stdout(), "{}", credit.balance)?;
            }
        }
        Ok(())
    }
}

#[derive(Subcommand)]
pub enum Token {
    /// Create a token and print its value. The value cannot be shown again
    Create {
        /// The account's name or id
        #[arg(long, value_parser = parse_name)]
        account: String,
        #[arg(long, default_value = "token", value_parser = parse_name)]
        name: String,
        /// Let the token also see workers and change images
        #[arg(long)]
        operator: bool,
    },
    /// Print each token's id, account, role and name
    List,
    /// Revoke a token, with immediate effect
    Revoke { id: TokenId },
}

impl Token {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        match self {
            Self::Create { account, name, operator } => {
                let scope = Scope::of(&find_account_id(&pool, &account).await?);
                let db = &mut *pool.acquire().await?;
                let secret = tokens::create(db, &TokenId::random(), &scope, &name, operator).await?;
                writeln!(stdout(), "{secret}")?;
            }
            Self::List => {
                for token in tokens::list(&pool, None, Window::ALL).await?.items {
                    let role = match token.scope.within.as_deref() {
                        Some(project_or_app) => project_or_app,
                        None if token.operator => "operator",
                        None => "account",
                    };
                    writeln!(stdout(), "{}\t{}\t{role}\t{}", token.id, token.account_name, token.name)?;
                }
            }
            Self::Revoke { id } => {
                let db = &mut *pool.acquire().await?;
                let token = tokens::get(db, None, &id).await?;
                tokens::revoke(db, &token).await?;
            }
        }
        Ok(())
    }
}
