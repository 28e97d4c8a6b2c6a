//! The limits that an operator sets for an account, and the checks that refuse a request past them. Work that is
//! past the running memory or CPUs is accepted, and [waits](crate::engine::allowance).

use std::time::Duration;

use anyhow::{Result, ensure};
use berm_types::accounts::{Holdings, Limits, LimitsReport};
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use berm_types::sandboxes::Resources;
use sqlx::{PgConnection, PgPool};

/// The first key of the advisory lock under which an account's sandboxes are counted.
const COUNTING_LOCK: i32 = 0x6265_726d;

/// What the operator has set for an account.
pub struct Terms {
    pub limits: Limits,
    /// Whether the account has prices, and so may run out of credit.
    pub is_metered: bool,
}

pub async fn terms(db: &mut PgConnection, account: &AccountId) -> Result<Terms> {
    let query = sqlx::query!(
        r#"SELECT limit_sandboxes, limit_memory_mib, limit_cpus, limit_stored_bytes, limit_requests_per_second,
            price_per_running_hour IS NOT NULL AS "is_metered!"
        FROM accounts WHERE id = $1"#,
        account.as_str()
    );
    let row = query.fetch_one(db).await?;
    let limits = Limits {
        sandboxes: row.limit_sandboxes,
        memory_mib: row.limit_memory_mib,
        cpus: row.limit_cpus,
        stored_bytes: row.limit_stored_bytes,
        requests_per_second: row.limit_requests_per_second,
    };
    Ok(Terms { limits, is_metered: row.is_metered })
}

pub async fn read(db: &mut PgConnection, account: &AccountId) -> Result<Limits> {
    Ok(terms(db, account).await?.limits)
}

pub async fn set(db: &mut PgConnection, account: &AccountId, limits: &Limits) -> Result<()> {
    sqlx::query!(
        "UPDATE accounts SET limit_sandboxes = $2, limit_memory_mib = $3, limit_cpus = $4, limit_stored_bytes = $5,
            limit_requests_per_second = $6
        WHERE id = $1",
        account.as_str(),
        limits.sandboxes,
        limits.memory_mib,
        limits.cpus,
        limits.stored_bytes,
        limits.requests_per_second
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn report(db: &mut PgConnection, account: &AccountId) -> Result<LimitsReport> {
    let used = sqlx::query_as!(
        Holdings,
        r#"SELECT count_sandboxes($1) AS "sandboxes!", count_stored_bytes($1) AS "stored_bytes!",
            coalesce(sum(memory_mib), 0) AS "memory_mib!", coalesce(sum(cpus), 0) AS "cpus!"
        FROM sandboxes WHERE account_id = $1 AND worker_id IS NOT NULL"#,
        account.as_str()
    );
    Ok(LimitsReport { used: used.fetch_one(&mut *db).await?, limits: read(db, account).await? })
}

fn limit_reached(what: String) -> Failure {
    Failure::new(Code::LimitReached, format!("{what} The operator sets limits with `berm account limits`."))
}

/// Refuses a sandbox that is too large ever to run within the limits.
pub fn require_fit(limits: &Limits, resources: Resources) -> Result<(), Failure> {
    let Resources { memory_mib, cpus, .. } = resources;
    if let Some(limit) = limits.memory_mib.filter(|limit| *limit < memory_mib.into()) {
        return Err(limit_reached(format!(
            "The sandbox has {memory_mib} MiB of memory, and the account may run {limit} MiB."
        )));
    }
    if let Some(limit) = limits.cpus.filter(|limit| *limit < cpus) {
        return Err(limit_reached(format!("The sandbox has {cpus} CPUs, and the account may run {limit}.")));
    }
    Ok(())
}

/// Refuses to go on unless there is room for `more` sandboxes, beside those that this transaction has made. Other
/// transactions that make sandboxes for the account then wait for this one. Call this before placing a sandbox.
pub async fn require_room_for_sandboxes(
    db: &mut PgConnection,
    account: &AccountId,
    limits: &Limits,
    more: i64,
) -> Result<()> {
    let Some(limit) = limits.sandboxes else { return Ok(()) };
    sqlx::query!("SELECT pg_advisory_xact_lock($1, hashtext($2))", COUNTING_LOCK, account.as_str())
        .execute(&mut *db)
        .await?;
    let count = sqlx::query_scalar!(r#"SELECT count_sandboxes($1) AS "count!""#, account.as_str())
        .fetch_one(db)
        .await?;
    let message =
        format!("The account may have {limit} sandboxes, and this would make {}. Delete some.", count + more);
    ensure!(count + more <= limit.into(), limit_reached(message));
    Ok(())
}

/// Refuses new work once the account has stored as much as it may. A checkpoint is never refused, so work that
/// was accepted can take the account past its limit.
pub async fn require_free_storage(db: &mut PgConnection, account: &AccountId) -> Result<()> {
    let exceeded = sqlx::query!(
        r#"SELECT limit_stored_bytes AS "limit!", count_stored_bytes(id) AS "stored!" FROM accounts
        WHERE id = $1 AND CASE WHEN limit_stored_bytes IS NOT NULL THEN count_stored_bytes(id) >= limit_stored_bytes END"#,
        account.as_str()
    );
    let Some(row) = exceeded.fetch_optional(db).await? else { return Ok(()) };
    let message = format!(
        "The account has stored {} MiB, and may store {} MiB. Delete sandboxes, checkpoints or images, and try again in a minute.",
        row.stored >> 20,
        row.limit >> 20
    );
    Err(limit_reached(message).into())
}

/// Picks the accounts that are at their limit on stored bytes, each at most once in `period`. What they delete
/// counts as freed only after a collection, so they should not wait for the regular one.
pub async fn claim_full_accounts(pool: &PgPool, period: Duration) -> Result<Vec<AccountId>> {
    let query = sqlx::query_scalar!(
        r#"WITH checked AS (
            UPDATE accounts SET storage_checked_at = now() WHERE id IN (
                SELECT id FROM accounts
                WHERE limit_stored_bytes IS NOT NULL AND storage_checked_at < now() - interval '1 s' * $1
                FOR NO KEY UPDATE SKIP LOCKED
            )
            RETURNING id, limit_stored_bytes
        )
        SELECT id AS "id!: AccountId" FROM checked WHERE count_stored_bytes(id) >= limit_stored_bytes"#,
        period.as_secs_f64()
    );
    Ok(query.fetch_all(pool).await?)
}

/// Requests that one API process may serve in the present second.
pub struct RequestGrant {
    pub requests: i32,
    /// The rest of that second.
    pub valid_for: Duration,
}

/// Takes a tenth of one second's requests for this process, or as many as are left. All processes share the
/// count, and none has to ask the database for each request.
pub async fn reserve_requests(pool: &PgPool, account: &AccountId, per_second: i32) -> Result<RequestGrant> {
    let batch = (per_second / 10).max(1);
    let row = sqlx::query!(
        r#"INSERT INTO request_counts AS old (account_id, second, reserved) VALUES ($1, date_trunc('second', now()), $2)
        ON CONFLICT (account_id) DO UPDATE SET second = greatest(old.second, excluded.second),
            reserved = $2 + CASE WHEN old.second < excluded.second THEN 0 ELSE old.reserved END
        RETURNING reserved, 1 - extract(epoch FROM now() - date_trunc('second', now()))::float8 AS "seconds_left!""#,
        account.as_str(),
        batch
    )
    .fetch_one(pool)
    .await?;
    let left_before = per_second - (row.reserved - batch);
    Ok(RequestGrant {
        requests: left_before.clamp(0, batch),
        valid_for: Duration::try_from_secs_f64(row.seconds_left)?,
    })
}
