//! Queries for the sandboxes that wait for a worker's memory, and those that could release some. The
//! scheduler decides from these lists, and checks each decision again under the sandbox's lock.

use std::time::Duration;

use anyhow::Result;
use berm_types::id::{AccountId, SandboxId, WorkerId};
use berm_types::jobs::WaitingFor;
use berm_types::sandboxes::Isolation;
use sqlx::PgPool;

/// A sandbox whose jobs wait for a worker's memory.
#[derive(Debug, Clone)]
pub struct WaitingSandbox {
    pub id: SandboxId,
    pub account_id: AccountId,
    pub isolation: Isolation,
    pub memory_mib: i32,
    pub cpus: i32,
    /// What of its account's allowance the sandbox was last found to wait for.
    pub held_back_by: Option<WaitingFor>,
    /// The memory that its account holds, plus what the account's earlier waiting sandboxes will take.
    pub share_mib: i64,
    /// Whether the sandbox has waited for longer than one time slice.
    pub is_overdue: bool,
}

/// Ordered by smallest share, then by the account that was served longest ago, so that accounts alternate.
pub async fn waiting_sandboxes(
    pool: &PgPool,
    time_slice: Duration,
    limit: i64,
) -> Result<Vec<WaitingSandbox>> {
    let query = sqlx::query_as!(
        WaitingSandbox,
        r#"WITH waiting AS (
            SELECT s.id, s.account_id, isolation, memory_mib, cpus, held_back_by,
                greatest(min(created_at), moved_at) AS since
            FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id
            WHERE finished_at IS NULL AND s.worker_id IS NULL
            GROUP BY s.id
        ), shares AS MATERIALIZED (
            SELECT account_id, (SELECT held_mib FROM account_shares WHERE account_id = w.account_id)
            FROM waiting w GROUP BY account_id
        )
        SELECT cpus AS "cpus!", held_back_by AS "held_back_by?: WaitingFor",
            id AS "id!: SandboxId", account_id AS "account_id!: AccountId", isolation AS "isolation!: Isolation",
            memory_mib AS "memory_mib!",
            since + interval '1 s' * $1 < now() AS "is_overdue!",
            coalesce(held_mib, 0) + sum(memory_mib) OVER (PARTITION BY account_id ORDER BY since, id) - memory_mib
                AS "share_mib!"
        FROM waiting JOIN shares USING (account_id)
        ORDER BY "share_mib!", (SELECT served_at FROM accounts WHERE id = account_id), since LIMIT $2"#,
        time_slice.as_secs_f64(),
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

#[derive(Debug, Clone)]
pub struct WorkerMemory {
    pub id: WorkerId,
    pub isolation: Isolation,
    pub memory_mib: i32,
    pub free_mib: i64,
}

/// The live workers with spare disk. Each can take a sandbox that fits in its free memory.
pub async fn open_workers(pool: &PgPool) -> Result<Vec<WorkerMemory>> {
    let query = sqlx::query_as!(
        WorkerMemory,
        r#"SELECT id AS "id!", isolation AS "isolation!", memory_mib AS "memory_mib!", free_mib AS "free_mib!"
        FROM live_workers WHERE spare_disk_mib > 0"#
    );
    Ok(query.fetch_all(pool).await?)
}

/// Like [`open_workers`], but memory that pending stops and hibernations will release counts as free.
pub async fn workers_after_pending_stops(pool: &PgPool) -> Result<Vec<WorkerMemory>> {
    let query = sqlx::query_as!(
        WorkerMemory,
        r#"SELECT id AS "id!", isolation AS "isolation!", memory_mib AS "memory_mib!",
            free_mib + (
                SELECT coalesce(sum(memory_mib), 0) FROM sandboxes s
                WHERE worker_id = w.id AND (
                    SELECT bool_and(kind = 'stop' OR work @> '{"to_disk": true}') FROM jobs
                    WHERE sandbox_id = s.id AND finished_at IS NULL
                )
            ) AS "free_mib!"
        FROM live_workers w WHERE spare_disk_mib > 0"#
    );
    Ok(query.fetch_all(pool).await?)
}

#[derive(Debug, Clone)]
pub struct IdleSandbox {
    pub id: SandboxId,
    pub account_id: AccountId,
    pub worker_id: WorkerId,
    pub isolation: Isolation,
    pub memory_mib: i32,
    pub cpus: i32,
}

/// The sandboxes that hold memory and have no job: paused sandboxes first, and among those the ones that have
/// no processes to lose, then by longest idle. A running sandbox must have been idle for a second, so that it
/// survives the gap between two requests of a busy client.
pub async fn evictable_sandboxes(pool: &PgPool) -> Result<Vec<IdleSandbox>> {
    let query = sqlx::query_as!(
        IdleSandbox,
        r#"SELECT id, account_id, worker_id AS "worker_id!", isolation, memory_mib, cpus FROM sandboxes s
        WHERE worker_id IS NOT NULL
            AND (state = 'paused' OR state = 'running' AND active_at < now() - interval '1 s' AND NOT is_kept_awake(s))
            AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
        ORDER BY state = 'paused' DESC, state = 'paused' AND paused_with_processes, active_at"#
    );
    Ok(query.fetch_all(pool).await?)
}

/// The sandboxes that hold memory, and whose only jobs will release it.
pub async fn releasing_sandboxes(pool: &PgPool) -> Result<Vec<IdleSandbox>> {
    let query = sqlx::query_as!(
        IdleSandbox,
        r#"SELECT id, account_id, worker_id AS "worker_id!", isolation, memory_mib, cpus FROM sandboxes
        WHERE worker_id IS NOT NULL AND id IN (
            SELECT sandbox_id FROM jobs WHERE finished_at IS NULL
            GROUP BY sandbox_id HAVING bool_and(kind = 'stop' OR work @> '{"to_disk": true}')
        )"#
    );
    Ok(query.fetch_all(pool).await?)
}

/// Picks a sandbox of another account to give up its place on a full disk, if no worker for `waiting` has spare
/// disk. The victim is of the account that has the most on those disks, and is idle if possible. Returns `None`
/// if a sandbox was picked in the last 10 s, because a worker reports its free space only with its heartbeat.
pub async fn disk_victim(pool: &PgPool, waiting: &WaitingSandbox) -> Result<Option<SandboxId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT id AS "id!" FROM (
            SELECT s.id, account_id, state, profile, stored_bytes AS bytes,
                sum(stored_bytes) OVER (PARTITION BY account_id) AS account_bytes
            FROM sandboxes s JOIN workers w ON w.id = s.worker_id
            WHERE s.isolation = $2 AND w.memory_mib >= $3 AND status = 'ready' AND account_id <> $1
        ) candidates
        WHERE profile <> 'production'
            AND NOT EXISTS (SELECT FROM live_workers WHERE isolation = $2 AND memory_mib >= $3 AND spare_disk_mib > 0)
            AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = candidates.id AND finished_at IS NULL AND ahead)
            AND NOT EXISTS (
                SELECT FROM account_events
                WHERE created_at > now() - interval '10 s' AND data ->> 'reason' = 'turn'
            )
            AND NOT EXISTS (
                SELECT FROM jobs WHERE finished_at IS NULL AND work ->> 'reason' = 'turn' AND created_at > now() - interval '10 s'
            )
        ORDER BY account_bytes DESC, state = 'running', bytes DESC LIMIT 1"#,
        waiting.account_id.as_str(),
        waiting.isolation.as_str(),
        waiting.memory_mib
    );
    Ok(query.fetch_optional(pool).await?)
}

/// Picks a busy sandbox of another account to give its memory to `waiting`. The victim's account must not end
/// up with less memory than the waiting account, unless the waiting account holds none. Returns `None` while
/// an unfinished preemption is less than one time slice old.
pub async fn preemption_victim(
    pool: &PgPool,
    waiting: &WaitingSandbox,
    time_slice: Duration,
) -> Result<Option<SandboxId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT s.id AS "id!" FROM sandboxes s JOIN account_shares USING (account_id) JOIN live_workers w ON w.id = s.worker_id
        WHERE account_id <> $1 AND s.isolation = $2 AND w.memory_mib >= $3
            AND ($4::bigint = 0 OR held_mib - s.memory_mib >= $4 + $3)
            AND state = 'running' AND profile <> 'production' AND moved_at + interval '1 s' * $5 < now()
            AND coalesce(
                (SELECT NOT bool_or(ahead) FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL), is_kept_awake(s)
            )
            AND NOT EXISTS (
                SELECT FROM jobs
                WHERE finished_at IS NULL AND work ->> 'reason' = 'turn' AND created_at + interval '1 s' * $5 > now()
            )
        ORDER BY held_mib DESC, free_mib DESC, moved_at LIMIT 1"#,
        waiting.account_id.as_str(),
        waiting.isolation.as_str(),
        waiting.memory_mib,
        waiting.share_mib,
        time_slice.as_secs_f64()
    );
    Ok(query.fetch_optional(pool).await?)
}

/// The sandboxes with a preemption that is queued but has not begun.
pub async fn queued_preemptions(pool: &PgPool) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT sandbox_id AS "sandbox_id!" FROM jobs
        WHERE finished_at IS NULL AND status = 'queued' AND work ->> 'reason' = 'turn'"#
    );
    Ok(query.fetch_all(pool).await?)
}
