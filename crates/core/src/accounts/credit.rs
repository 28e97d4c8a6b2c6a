//! An account's prices and credit.

use anyhow::{Result, ensure};
use berm_types::accounts::Balance;
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, SandboxId};
use sqlx::{PgConnection, PgPool};

use crate::engine::sandboxes::{Profile, Sandbox};

#[derive(Debug, Clone, Copy)]
pub struct Prices {
    pub per_running_hour: f64,
    pub per_cpu_hour: f64,
    pub per_memory_gib_hour: f64,
    /// For one GiB that is stored for 730 hours.
    pub per_gib_month: f64,
    pub applies_to_apps: bool,
}

impl Prices {
    pub fn are_all_zero(&self) -> bool {
        self.per_running_hour + self.per_cpu_hour + self.per_memory_gib_hour + self.per_gib_month == 0.0
    }
}

pub async fn balance(db: &mut PgConnection, account: &AccountId) -> Result<Balance> {
    let query = sqlx::query_as!(
        Balance,
        r#"SELECT metered AS "metered!", round(balance, 9)::float8 AS "balance!", prices_apps AS apps_metered,
            price_per_running_hour::float8, price_per_gib_month::float8,
            CASE WHEN metered THEN price_per_cpu_hour::float8 END AS price_per_cpu_hour,
            CASE WHEN metered THEN price_per_memory_gib_hour::float8 END AS price_per_memory_gib_hour
        FROM accounts, LATERAL (SELECT price_per_running_hour IS NOT NULL AS metered) pricing WHERE id = $1"#,
        account.as_str()
    );
    Ok(query.fetch_one(db).await?)
}

/// Whether the account may start work in a sandbox with this profile. Live production always may.
pub async fn can_pay_for(db: &mut PgConnection, account: &AccountId, profile: Profile) -> Result<bool> {
    let Balance { metered, apps_metered, balance, .. } = balance(db, account).await?;
    let needs_credit = match profile {
        Profile::Environment | Profile::Build => metered,
        Profile::App => apps_metered,
        Profile::Production => false,
    };
    Ok(!needs_credit || balance > 0.0)
}

pub async fn require(db: &mut PgConnection, account: &AccountId, profile: Profile) -> Result<()> {
    let message = "The account has no credit left. The operator grants more with `berm account credit`.";
    ensure!(
        can_pay_for(db, account, profile).await?,
        Failure::new(Code::PlatformBalanceInsufficient, message)
    );
    Ok(())
}

/// Prices that are all zero end the metering.
pub async fn set_prices(db: &mut PgConnection, account: &AccountId, prices: Prices) -> Result<()> {
    let is_metered = !prices.are_all_zero();
    sqlx::query!(
        "UPDATE accounts SET price_per_running_hour = $2::float8, price_per_gib_month = $3::float8,
            price_per_cpu_hour = $4::float8, price_per_memory_gib_hour = $5::float8, prices_apps = $6
        WHERE id = $1",
        account.as_str(),
        is_metered.then_some(prices.per_running_hour),
        is_metered.then_some(prices.per_gib_month),
        prices.per_cpu_hour,
        prices.per_memory_gib_hour,
        is_metered && prices.applies_to_apps
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn grant(db: &mut PgConnection, account: &AccountId, amount: f64) -> Result<()> {
    sqlx::query!(
        "UPDATE accounts SET balance = balance + $2::float8::numeric WHERE id = $1",
        account.as_str(),
        amount
    )
    .execute(db)
    .await?;
    Ok(())
}

/// A read wakes a sandbox even without credit. While `woken_without_credit` is set, the sandbox's processes do not
/// keep it awake.
pub async fn set_woken_without_credit(db: &mut PgConnection, sandbox: &Sandbox, value: bool) -> Result<()> {
    sqlx::query!(
        "UPDATE sandboxes SET woken_without_credit = $2 WHERE id = $1 AND woken_without_credit <> $2",
        sandbox.id.as_str(),
        value
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The running sandboxes that were woken without credit, and have not been read for `idle_seconds`.
pub async fn idle_after_waking(pool: &PgPool, idle_seconds: u32, limit: i64) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        "SELECT id FROM sandboxes s
        WHERE woken_without_credit AND state = 'running' AND active_at < now() - interval '1 s' * $1::bigint
            AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
        LIMIT $2",
        i64::from(idle_seconds),
        limit
    );
    Ok(query.fetch_all(pool).await?)
}
