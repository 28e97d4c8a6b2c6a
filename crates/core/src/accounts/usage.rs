//! The usage ledger.
//!
//! A sandbox's row counts the time that it runs and the bytes that it has added to the store. The scheduler
//! moves those counts into two ledgers with a row for each hour: one for each Environment, and one of totals.

use anyhow::Result;
use berm_types::accounts::{Usage, UsageGrouping, UsageTotal};
use berm_types::id::{AccountId, SandboxId};
use chrono::{DateTime, Utc};
use sqlx::PgPool;

use crate::db::page::{Page, Window};

/// Moves the usage of at most `limit` due sandboxes into the ledgers, and charges for it. Returns how many that
/// was. A running sandbox is due every 5 s, and any other every hour. A deleted sandbox stays due for as long as
/// a fork, an image or a batch needs data that it has stored.
pub async fn charge_due_sandboxes(pool: &PgPool, limit: i64) -> Result<i64> {
    let query = sqlx::query_scalar!(
        r#"WITH due AS (
            SELECT s.id, account_id, project_id, kind, bytes, seconds, cpu_seconds, memory_gib_seconds, byte_hours,
                CASE WHEN price_per_running_hour IS NOT NULL AND (kind <> 'app' OR prices_apps) THEN
                    (seconds * price_per_running_hour + cpu_seconds * price_per_cpu_hour
                        + memory_gib_seconds * price_per_memory_gib_hour) / 3600
                    + byte_hours / 2 ^ 30 / 730 * price_per_gib_month
                ELSE 0 END::numeric AS cost
            FROM sandboxes s JOIN accounts a ON a.id = account_id, LATERAL (
                SELECT replace(profile, 'production', 'app') AS kind, stored_bytes + run_bytes AS bytes,
                    extract(epoch FROM ran + greatest(now() - running_since, '0')) AS seconds
            ) counted, LATERAL (
                SELECT seconds * cpus AS cpu_seconds, seconds * memory_mib / 1024 AS memory_gib_seconds,
                    bytes * extract(epoch FROM greatest(now() - metered_at, '0')) / 3600 AS byte_hours
            ) used
            WHERE meter_at <= now() ORDER BY meter_at LIMIT $1 FOR NO KEY UPDATE OF s SKIP LOCKED
        ), reset AS (
            UPDATE sandboxes s SET ran = '0', metered_at = now(),
                running_since = CASE WHEN running_since IS NOT NULL THEN greatest(running_since, now()) END,
                meter_at = CASE
                    WHEN running_since IS NOT NULL THEN now() + '5 s'
                    WHEN deleted_at IS NULL OR stored_bytes + run_bytes > 0 THEN now() + '1 h'
                END
            FROM due WHERE s.id = due.id
        ), entered AS (
            INSERT INTO usage AS old (sandbox_id, hour, running_seconds, stored_bytes, stored_byte_hours, cost)
            SELECT id, date_trunc('hour', now(), 'UTC'), seconds, bytes, byte_hours, cost FROM due WHERE kind = 'environment'
            ON CONFLICT (sandbox_id, hour) DO UPDATE SET running_seconds = old.running_seconds + excluded.running_seconds,
                stored_bytes = excluded.stored_bytes, stored_byte_hours = old.stored_byte_hours + excluded.stored_byte_hours,
                cost = old.cost + excluded.cost
        ), totalled AS (
            INSERT INTO usage_totals AS old (account_id, hour, project_id, kind, running_seconds, cpu_seconds,
                memory_gib_seconds, stored_byte_hours, cost)
            SELECT account_id, date_trunc('hour', now(), 'UTC'), coalesce(project_id, ''), kind, sum(seconds),
                sum(cpu_seconds), sum(memory_gib_seconds), sum(byte_hours), sum(cost)
            FROM due GROUP BY 1, 3, 4 ORDER BY 1, 3, 4
            ON CONFLICT (account_id, hour, project_id, kind) DO UPDATE SET
                running_seconds = old.running_seconds + excluded.running_seconds,
                cpu_seconds = old.cpu_seconds + excluded.cpu_seconds,
                memory_gib_seconds = old.memory_gib_seconds + excluded.memory_gib_seconds,
                stored_byte_hours = old.stored_byte_hours + excluded.stored_byte_hours,
                cost = old.cost + excluded.cost
        ), charged AS (
            UPDATE accounts SET balance = balance - costs.cost
            FROM (SELECT account_id, sum(cost) AS cost FROM due GROUP BY account_id) costs
            WHERE id = costs.account_id AND costs.cost > 0
        )
        SELECT count(*) AS "count!" FROM due"#,
        limit
    );
    Ok(query.fetch_one(pool).await?)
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

/// Which usage to add up.
pub struct Selection<'a> {
    /// `None` for all accounts.
    pub account: Option<&'a AccountId>,
    pub project: Option<&'a str>,
    /// An hour counts if it begins at or after `from`, and before `to`.
    pub from: Option<DateTime<Utc>>,
    pub to: Option<DateTime<Utc>>,
    pub grouping: UsageGrouping,
}

/// Ordered by the account's name, and then by group.
pub async fn totals(pool: &PgPool, selection: Selection<'_>, window: Window) -> Result<Page<UsageTotal>> {
    let query = sqlx::query_as!(
        UsageTotal,
        r#"WITH totals AS (
            SELECT account_id,
                CASE $5::text
                    WHEN 'project' THEN nullif(project_id, '')
                    WHEN 'kind' THEN kind
                    WHEN 'day' THEN to_char(hour AT TIME ZONE 'UTC', 'YYYY-MM-DD')
                END AS label,
                sum(running_seconds) AS running_seconds, sum(cpu_seconds) AS cpu_seconds,
                sum(memory_gib_seconds) AS memory_gib_seconds, sum(stored_byte_hours) AS stored_byte_hours, sum(cost) AS cost
            FROM usage_totals
            WHERE ($1::text IS NULL OR account_id = $1) AND ($2::text IS NULL OR project_id = $2)
                AND hour >= coalesce($3::timestamptz, '-infinity') AND hour < coalesce($4::timestamptz, 'infinity')
            GROUP BY 1, 2
        )
        SELECT seq AS "seq!", account_id AS "account_id!: AccountId", name AS "account_name!", label AS "group",
            running_seconds AS "running_seconds!", cpu_seconds AS "cpu_seconds!", memory_gib_seconds AS "memory_gib_seconds!",
            stored_byte_hours AS "stored_byte_hours!", cost::float8 AS "cost!"
        FROM (
            SELECT account_id, name, label, running_seconds, cpu_seconds, memory_gib_seconds, stored_byte_hours, cost,
                -row_number() OVER (ORDER BY name, label) AS seq
            FROM totals JOIN accounts ON id = account_id
        ) numbered
        WHERE seq < $6 ORDER BY seq DESC LIMIT $7"#,
        selection.account as _,
        selection.project,
        selection.from,
        selection.to,
        selection.grouping.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |total| total.seq))
}
