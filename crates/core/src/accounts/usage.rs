//! The usage ledger, and the credit that it is charged to.
//!
//! A sandbox's row counts the time that it runs and the bytes that its checkpoints have added to
//! the store. The scheduler moves those counts into the ledger, a row for each hour.

use anyhow::{Result, ensure};
use berm_types::accounts::{Balance, Usage};
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, SandboxId};
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};

#[derive(Clone, Copy)]
pub struct Prices {
    pub per_running_hour: f64,
    /// For one GiB that is stored for 730 hours.
    pub per_gib_month: f64,
}

pub async fn balance(db: &mut PgConnection, account: &AccountId) -> Result<Balance> {
    let query = sqlx::query_as!(
        Balance,
        r#"SELECT price_per_running_hour IS NOT NULL AS "metered!", balance::float8 AS "balance!",
            price_per_running_hour::float8, price_per_gib_month::float8
        FROM accounts WHERE id = $1"#,
        account.as_str()
    );
    Ok(query.fetch_one(db).await?)
}

pub async fn require_credit(db: &mut PgConnection, account: &AccountId) -> Result<()> {
    let Balance { metered, balance, .. } = balance(db, account).await?;
    let message = "The account has no credit left. The operator grants more with `berm account credit`.";
    ensure!(!metered || balance > 0.0, Failure::new(Code::PlatformBalanceInsufficient, message));
    Ok(())
}

/// `None` ends the metering.
pub async fn set_prices(pool: &PgPool, account: &AccountId, prices: Option<Prices>) -> Result<()> {
    sqlx::query!(
        "UPDATE accounts SET price_per_running_hour = $2::float8, price_per_gib_month = $3::float8 WHERE id = $1",
        account.as_str(), prices.map(|prices| prices.per_running_hour), prices.map(|prices| prices.per_gib_month)
    ).execute(pool).await?;
    Ok(())
}

pub async fn grant(pool: &PgPool, account: &AccountId, amount: f64) -> Result<()> {
    sqlx::query!(
        "UPDATE accounts SET balance = balance + $2::float8::numeric WHERE id = $1",
        account.as_str(),
        amount
    )
    .execute(pool)
    .await?;
    Ok(())
}

/// Moves the usage of due sandboxes into the ledger, and charges for it. A running sandbox is due every 5 s,
/// and any other sandbox every hour.
pub async fn charge_due_sandboxes(pool: &PgPool, limit: i64) -> Result<()> {
    sqlx::query!(
        "WITH due AS (
             SELECT s.id, account_id, stored_bytes, seconds, byte_hours,
                 coalesce(seconds / 3600 * price_per_running_hour + byte_hours / 2 ^ 30 / 730 * price_per_gib_month, 0)::numeric AS cost
             FROM sandboxes s JOIN accounts a ON a.id = account_id, LATERAL (
                 SELECT extract(epoch FROM ran + greatest(now() - running_since, '0')) AS seconds,
                     stored_bytes * extract(epoch FROM greatest(now() - metered_at, '0')) / 3600 AS byte_hours
             ) used
             WHERE profile IN ('environment', 'build') AND meter_at <= now()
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
        limit
    ).execute(pool).await?;
    Ok(())
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Usage>> {
    let query = sqlx::query_as!(
        Usage,
        r#"SELECT seq, hour, running_seconds, stored_bytes, stored_byte_hours, cost::float8 AS "cost!" FROM usage
        WHERE sandbox_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3"#,
        sandbox.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |usage| usage.seq))
}
