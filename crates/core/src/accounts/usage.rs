//! The usage ledger, and the credit that it is charged to.
//!
//! A sandbox's row counts the time that it runs and the bytes that its checkpoints have added to
//! the store. The scheduler moves those counts into the ledger, a row for each hour.

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::db::page::{Page, Window};
use crate::failure::{Code, Failure};
use crate::id::{AccountId, SandboxId};

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    #[serde(skip)]
    pub seq: i64,
    /// The start of the hour in which it was entered.
    pub hour: DateTime<Utc>,
    /// Time with a guest that was not paused.
    pub running_seconds: f64,
    /// At the last entry of the hour.
    pub stored_bytes: i64,
    pub stored_byte_hours: f64,
    pub cost: f64,
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    /// Whether the operator has set prices. If not, nothing is charged or refused.
    pub metered: bool,
    /// The credit granted, less all costs.
    pub balance: f64,
    pub price_per_running_hour: Option<f64>,
    #[serde(rename = "pricePerGiBMonth")]
    pub price_per_gib_month: Option<f64>,
}

pub async fn balance(db: &mut PgConnection, account: &AccountId) -> Result<Balance> {
    let select = "SELECT price_per_running_hour IS NOT NULL AS metered, balance::float8,
                      price_per_running_hour::float8, price_per_gib_month::float8 FROM accounts WHERE id = $1";
    Ok(sqlx::query_as(select).bind(account).fetch_one(db).await?)
}

pub async fn require_credit(db: &mut PgConnection, account: &AccountId) -> Result<()> {
    let Balance { metered, balance, .. } = balance(db, account).await?;
    let message = "The account has no credit left. The operator grants more with `berm account credit`.";
    ensure!(!metered || balance > 0.0, Failure::new(Code::PlatformBalanceInsufficient, message));
    Ok(())
}

/// Per running hour and per GiB stored for 730 hours. `None` ends the metering.
pub async fn set_prices(pool: &PgPool, account: &AccountId, prices: Option<(f64, f64)>) -> Result<()> {
    let update = "UPDATE accounts SET price_per_running_hour = $2, price_per_gib_month = $3 WHERE id = $1";
    sqlx::query(update)
        .bind(account)
        .bind(prices.map(|it| it.0))
        .bind(prices.map(|it| it.1))
        .execute(pool)
        .await?;
    Ok(())
}

pub async fn grant(pool: &PgPool, account: &AccountId, amount: f64) -> Result<()> {
    let update = "UPDATE accounts SET balance = balance + $2::numeric WHERE id = $1";
    sqlx::query(update).bind(account).bind(amount).execute(pool).await?;
    Ok(())
}

/// Enters and charges the use of the sandboxes that are due. One that only stores is due hourly.
pub async fn enter(pool: &PgPool, most: i64) -> Result<()> {
    sqlx::query(
        "WITH due AS (
             SELECT s.id, account_id, stored_bytes, seconds, byte_hours,
                 coalesce(seconds / 3600 * price_per_running_hour + byte_hours / 2 ^ 30 / 730 * price_per_gib_month, 0)::numeric AS cost
             FROM sandboxes s JOIN accounts a ON a.id = account_id, LATERAL (
                 SELECT extract(epoch FROM ran + greatest(now() - running_since, '0')) AS seconds,
                     stored_bytes * extract(epoch FROM greatest(now() - metered_at, '0')) / 3600 AS byte_hours
             ) used
             WHERE profile = 'environment' AND meter_at <= now()
             ORDER BY meter_at LIMIT $1 FOR NO KEY UPDATE OF s SKIP LOCKED
         ), reset AS (
             UPDATE sandboxes s SET ran = '0', metered_at = now(),
                 running_since = CASE WHEN running_since IS NOT NULL THEN greatest(running_since, now()) END,
                 meter_at = CASE WHEN running_since IS NOT NULL THEN now() + '5 s' WHEN deleted_at IS NULL THEN now() + '1 h' END
             FROM due WHERE s.id = due.id
         ), entered AS (
             INSERT INTO usage AS old (sandbox_id, hour, running_seconds, stored_bytes, stored_byte_hours, cost)
             SELECT id, date_trunc('hour', now(), 'UTC'), seconds, stored_bytes, byte_hours, cost FROM due
             ON CONFLICT (sandbox_id, hour) DO UPDATE SET running_seconds = old.running_seconds + excluded.running_seconds,
                 stored_bytes = excluded.stored_bytes, stored_byte_hours = old.stored_byte_hours + excluded.stored_byte_hours,
                 cost = old.cost + excluded.cost
         )
         UPDATE accounts SET balance = balance - charged.cost
         FROM (SELECT account_id, sum(cost) AS cost FROM due GROUP BY account_id) charged
         WHERE id = charged.account_id AND charged.cost > 0",
    )
    .bind(most)
    .execute(pool)
    .await?;
    Ok(())
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Usage>> {
    let select = "SELECT seq, hour, running_seconds, stored_bytes, stored_byte_hours, cost::float8
                  FROM usage WHERE seq < $1 AND sandbox_id = $3 ORDER BY seq DESC LIMIT $2";
    Ok(window.page(window.query(select).bind(sandbox).fetch_all(pool).await?, |usage: &Usage| usage.seq))
}
