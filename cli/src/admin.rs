//! `berm account` and `berm token`. They use the database directly, not the API, and print a line for each row.

use std::io::{Write, stdout};

use anyhow::{Context, Result, ensure};
use berm_core::accounts::audit::Action;
use berm_core::accounts::credit::{self, Prices};
use berm_core::accounts::{self, limits, tokens};
use berm_core::db::page::Window;
use berm_core::engine::scope::Scope;
use berm_types::accounts::{Limits, LimitsReport, TOKEN_LIFETIME_LIMIT_SECONDS};
use berm_types::id::{AccountId, TokenId};
use chrono::{DateTime, Utc};
use clap::{Args, Subcommand, value_parser};
use sqlx::PgPool;

use crate::client::note;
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

/// The value of a limit's flag. `None` removes the limit.
#[derive(Clone, Copy)]
pub struct Limit(Option<i32>);

fn parse_limit(text: &str) -> Result<Limit, &'static str> {
    match (text.trim(), text.trim().parse::<i32>()) {
        (word, _) if word.eq_ignore_ascii_case("none") => Ok(Limit(None)),
        (_, Ok(number @ 0..=1_000_000_000)) => Ok(Limit(Some(number))),
        _ => Err("expected a whole number of at most 10^9, or `none`"),
    }
}

#[derive(Args)]
pub struct LimitFlags {
    /// How many Environments, Apps, deployments and running builds the account may have
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    sandboxes: Option<Limit>,
    /// The memory of the sandboxes that may run or be paused in memory at once
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    memory_mib: Option<Limit>,
    /// The CPUs of those sandboxes
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    cpus: Option<Limit>,
    /// What the account may have in the store before new work is refused
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    stored_gib: Option<Limit>,
    /// Across all API processes
    #[arg(long, value_name = "N", value_parser = parse_limit)]
    requests_per_second: Option<Limit>,
}

impl LimitFlags {
    /// Returns `None` if no flag was given.
    fn applied_to(&self, present: Limits) -> Option<Limits> {
        let flags = [self.sandboxes, self.memory_mib, self.cpus, self.stored_gib, self.requests_per_second];
        flags.iter().any(Option::is_some).then(|| Limits {
            sandboxes: self.sandboxes.map_or(present.sandboxes, |limit| limit.0),
            memory_mib: self.memory_mib.map_or(present.memory_mib, |limit| limit.0.map(i64::from)),
            cpus: self.cpus.map_or(present.cpus, |limit| limit.0),
            stored_bytes: self
                .stored_gib
                .map_or(present.stored_bytes, |limit| limit.0.map(|gib| i64::from(gib) << 30)),
            requests_per_second: self
                .requests_per_second
                .map_or(present.requests_per_second, |limit| limit.0),
        })
    }
}

fn print_limits(LimitsReport { limits, used }: LimitsReport) -> Result<()> {
    let rows = [
        ("sandboxes", limits.sandboxes.map(i64::from), used.sandboxes.to_string()),
        ("memory-mib", limits.memory_mib, used.memory_mib.to_string()),
        ("cpus", limits.cpus.map(i64::from), used.cpus.to_string()),
        (
            "stored-gib",
            limits.stored_bytes.map(|bytes| bytes >> 30),
            format!("{:.3}", used.stored_bytes as f64 / f64::from(1 << 30)),
        ),
        ("requests-per-second", limits.requests_per_second.map(i64::from), "-".into()),
    ];
    for (name, limit, used) in rows {
        writeln!(stdout(), "{name}\t{}\t{used}", limit.map_or("none".into(), |limit| limit.to_string()))?;
    }
    Ok(())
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
    /// Change the limits that you name, and print each limit with what is in use. `none` removes a limit
    Limits {
        /// The account's name or id
        account: String,
        #[command(flatten)]
        flags: LimitFlags,
    },
    /// Set all the prices of an account's Environments and builds, in any currency. Give no price to stop metering
    Prices {
        /// The account's name or id
        account: String,
        /// The price of each hour that a sandbox runs
        #[arg(long, default_value_t = 0.0, value_parser = parse_price)]
        running_hour: f64,
        /// The price of each of its CPUs for that hour
        #[arg(long, default_value_t = 0.0, value_parser = parse_price)]
        cpu_hour: f64,
        /// The price of each GiB of its memory for that hour
        #[arg(long, default_value_t = 0.0, value_parser = parse_price)]
        memory_gib_hour: f64,
        /// Also charge for Apps and their deployments
        #[arg(long)]
        apps: bool,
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
                    let credit = credit::balance(&mut *pool.acquire().await?, &account.id).await?;
                    let balance =
                        if credit.metered { credit.balance.to_string() } else { "unmetered".into() };
                    writeln!(stdout(), "{}\t{}\t{balance}", account.id, account.name)?;
                }
            }
            Self::Limits { account, flags } => {
                let account = find_account_id(&pool, &account).await?;
                let mut db = pool.begin().await?;
                if let Some(changed) = flags.applied_to(limits::read(&mut db, &account).await?) {
                    limits::set(&mut db, &account, &changed).await?;
                    let command = format!("berm account limits {}", serde_json::to_string(&changed)?);
                    Action::of_command(&account, command).record(&mut db, None, None).await?;
                }
                db.commit().await?;
                print_limits(limits::report(&mut *pool.acquire().await?, &account).await?)?;
            }
            Self::Prices { account, running_hour, cpu_hour, memory_gib_hour, gib_month, apps } => {
                let account = find_account_id(&pool, &account).await?;
                let is_metered = running_hour + cpu_hour + memory_gib_hour + gib_month > 0.0;
                ensure!(is_metered || !apps, "this command sets all prices anew, so name them beside --apps");
                let prices = Prices {
                    per_running_hour: running_hour,
                    per_cpu_hour: cpu_hour,
                    per_memory_gib_hour: memory_gib_hour,
                    per_gib_month: gib_month,
                    applies_to_apps: apps,
                };
                let mut db = pool.begin().await?;
                credit::set_prices(&mut db, &account, prices).await?;
                let apps_flag = if apps { " --apps" } else { "" };
                let flags = format!(
                    "--running-hour {running_hour} --cpu-hour {cpu_hour} --memory-gib-hour {memory_gib_hour} \
                     --gib-month {gib_month}{apps_flag}"
                );
                Action::of_command(&account, format!("berm account prices {flags}"))
                    .record(&mut db, None, None)
                    .await?;
                db.commit().await?;
                if is_metered {
                    note(&format!("The prices are now {flags}"));
                } else {
                    note("The account is no longer metered.");
                }
            }
            Self::Credit { account, amount } => {
                let account = find_account_id(&pool, &account).await?;
                let mut db = pool.begin().await?;
                credit::grant(&mut db, &account, amount).await?;
                Action::of_command(&account, format!("berm account credit {amount}"))
                    .record(&mut db, None, None)
                    .await?;
                let credit = credit::balance(&mut db, &account).await?;
                db.commit().await?;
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
        /// Let the token also manage workers and shared images, and see every account's usage
        #[arg(long)]
        operator: bool,
        /// Let the token expire after this long [default: never]
        #[arg(long, value_name = "SECONDS", value_parser = value_parser!(i64).range(1..=TOKEN_LIFETIME_LIMIT_SECONDS))]
        expires_in_seconds: Option<i64>,
    },
    /// Print each token's id, account, role, name, expiry, last use and maker
    List,
    /// Revoke a token, with immediate effect
    Revoke { id: TokenId },
}

fn time_or_never(time: Option<DateTime<Utc>>) -> String {
    time.map_or("never".into(), |time| time.format("%FT%TZ").to_string())
}

impl Token {
    pub async fn run(self, installation: &Installation) -> Result<()> {
        let pool = installation.database().await?;
        match self {
            Self::Create { account, name, operator, expires_in_seconds } => {
                let account = find_account_id(&pool, &account).await?;
                let id = TokenId::random();
                let token = tokens::NewToken {
                    id: &id,
                    scope: &Scope::of(&account),
                    name: &name,
                    operator,
                    maker: None,
                    lifetime_seconds: expires_in_seconds,
                };
                let mut db = pool.begin().await?;
                let secret = tokens::create(&mut db, token).await?;
                Action::of_command(&account, "berm token create".into())
                    .record(&mut db, Some(id.as_str()), None)
                    .await?;
                db.commit().await?;
                writeln!(stdout(), "{secret}")?;
            }
            Self::List => {
                for token in tokens::list(&pool, None, Window::ALL).await?.items {
                    let role = match token.scope.within.as_deref() {
                        Some(project_or_app) => project_or_app,
                        None if token.operator => "operator",
                        None => "account",
                    };
                    let [expiry, last_use] = [token.expires_at, token.last_used_at].map(time_or_never);
                    let maker = token.created_by.as_ref().map_or("operator", TokenId::as_str);
                    let fields = [
                        token.id.as_str(),
                        &token.account_name,
                        role,
                        &token.name,
                        &expiry,
                        &last_use,
                        maker,
                    ];
                    writeln!(stdout(), "{}", fields.join("\t"))?;
                }
            }
            Self::Revoke { id } => {
                let mut db = pool.begin().await?;
                let token = tokens::get(&mut db, None, &id).await?;
                tokens::revoke(&mut db, &token).await?;
                let action = Action::of_command(&token.scope.account_id, "berm token revoke".into());
                action.record(&mut db, Some(id.as_str()), None).await?;
                db.commit().await?;
            }
        }
        Ok(())
    }
}
