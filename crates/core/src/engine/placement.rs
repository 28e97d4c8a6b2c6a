//! Which worker holds a sandbox, and how it hears of work.

use anyhow::Result;
use apalis::prelude::TaskBuilder;
use sqlx::{FromRow, PgConnection, PgPool};

use super::sandboxes::{Isolation, Sandbox};
use crate::id::{AccountId, SandboxId, WorkerId};

/// Serializes placements, so that two cannot take the same free memory.
const PLACEMENT_LOCK: i64 = 0x6265_726d_0001;

/// Tells the sandbox's worker to look at it, after choosing one if need be. If none has room, or
/// other sandboxes wait for one, that is left to the scheduler.
pub async fn dispatch(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    if let Some(worker) = &sandbox.worker_id {
        return deliver(db, worker, &sandbox.id).await;
    }
    let select = "SELECT EXISTS (SELECT FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id
                                 WHERE j.finished_at IS NULL AND s.worker_id IS NULL AND s.id <> $1 AND s.isolation = $2)";
    let others_wait: bool =
        sqlx::query_scalar(select).bind(&sandbox.id).bind(sandbox.spec.isolation).fetch_one(&mut *db).await?;
    if others_wait { Ok(()) } else { place(db, sandbox, &[]).await }
}

pub async fn dispatch_if_waiting(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    if crate::engine::jobs::queue(db, &sandbox.id).await?.is_empty() {
        Ok(())
    } else {
        dispatch(db, sandbox).await
    }
}

/// Takes the worker that has room and the least load, counting the share of its spare disk that the
/// sandbox may fill. Having the checkpoint cached outweighs a load of a half.
pub async fn place(db: &mut PgConnection, sandbox: &Sandbox, reserved: &[WorkerId]) -> Result<()> {
    lock(db).await?;
    let worker: Option<WorkerId> = sqlx::query_scalar(
        "UPDATE sandboxes SET worker_id = chosen.id, last_worker_id = chosen.id, epoch = epoch + 1, moved_at = now()
         FROM (
             SELECT id FROM live_workers WHERE isolation = $2 AND free_mib >= $3 AND spare_disk_mib > 0 AND id <> ALL ($6)
             ORDER BY load + least($5::float8 / spare_disk_mib, 1) - 0.5 * (id IS NOT DISTINCT FROM $4)::int, seq
             LIMIT 1
         ) chosen
         WHERE sandboxes.id = $1
         RETURNING chosen.id",
    )
    .bind(&sandbox.id)
    .bind(sandbox.spec.isolation)
    .bind(sandbox.spec.resources.memory_mib)
    .bind(&sandbox.last_worker_id)
    .bind(sandbox.spec.resources.disk_mib)
    .bind(reserved.iter().map(WorkerId::as_str).collect::<Vec<_>>())
    .fetch_optional(&mut *db)
    .await?;
    let Some(worker) = worker else { return Ok(()) };
    sqlx::query("UPDATE accounts SET served_at = now() WHERE id = $1")
        .bind(&sandbox.account_id)
        .execute(&mut *db)
        .await?;
    deliver(db, &worker, &sandbox.id).await
}

/// A sandbox whose jobs wait for a worker's memory.
#[derive(Debug, Clone, FromRow)]
pub struct Waiting {
    pub id: SandboxId,
    pub account_id: AccountId,
    pub isolation: Isolation,
    pub memory_mib: i32,
    /// Set if its memory image is there.
    pub worker_id: Option<WorkerId>,
    /// What its account holds, and is to get before it.
    pub share_mib: i64,
    /// Whether it has waited for a whole turn.
    pub is_overdue: bool,
}

/// The smallest share first, then the account that was served longest ago, so that accounts alternate.
pub async fn waiting(pool: &PgPool, turn_seconds: u32, most: i64) -> Result<Vec<Waiting>> {
    let select = "SELECT id, account_id, isolation, memory_mib, worker_id, since + interval '1 s' * $1 < now() AS is_overdue,
                      coalesce(held_mib, 0) + sum(memory_mib) OVER (PARTITION BY account_id ORDER BY since, id) - memory_mib AS share_mib
                  FROM (
                      SELECT s.id, s.account_id, isolation, memory_mib, s.worker_id, greatest(min(created_at), moved_at) AS since
                      FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id
                      WHERE finished_at IS NULL AND (s.worker_id IS NULL
                          OR state = 'hibernated' AND kind NOT IN ('stop', 'pause', 'fork', 'checkpoint', 'rollback'))
                      GROUP BY s.id
                  ) waiting LEFT JOIN account_shares USING (account_id)
                  ORDER BY share_mib, (SELECT served_at FROM accounts WHERE id = account_id), since LIMIT $2";
    Ok(sqlx::query_as(select).bind(i64::from(turn_seconds)).bind(most).fetch_all(pool).await?)
}

/// Counts a hibernating sandbox against its worker's memory again, if there is room.
pub async fn readmit(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    lock(db).await?;
    let update = "UPDATE sandboxes s SET state = 'paused' WHERE id = $1
                      AND (state = 'paused' OR memory_mib <= (SELECT free_mib FROM live_workers WHERE id = s.worker_id))";
    Ok(sqlx::query(update).bind(&sandbox.id).execute(db).await?.rows_affected() == 1)
}

pub(crate) async fn lock(db: &mut PgConnection) -> Result<()> {
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(PLACEMENT_LOCK).execute(db).await?;
    Ok(())
}

/// Queues "look at this sandbox" for a worker. The message says nothing else, so duplicates and
/// reordering are harmless. The worker's id names both its queue and its notification channel.
pub async fn deliver(db: &mut PgConnection, worker: &WorkerId, sandbox: &SandboxId) -> Result<()> {
    // Left unset, apalis takes the time from this host's clock, which may be ahead of Postgres.
    let task = TaskBuilder::new(serde_json::to_vec(sandbox)?).run_at_timestamp(0).build();
    match apalis_postgres::queries::push_tasks(&mut *db, worker.as_str(), vec![task]).await {
        Err(apalis_postgres::Error::Database(error)) => return Err(error.into()),
        other => other?,
    }
    sqlx::query("SELECT pg_notify($1, $2)").bind(worker).bind(sandbox).execute(db).await?;
    Ok(())
}

/// Takes the sandbox from its worker, whose writes are refused from here on. All that is left of
/// it is its last checkpoint.
pub async fn release(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let update = "UPDATE sandboxes SET worker_id = NULL, epoch = epoch + 1, moved_at = now(), unsaved = false, memory_image = NULL WHERE id = $1";
    sqlx::query(update).bind(&sandbox.id).execute(db).await?;
    Ok(())
}

/// The sandboxes that a worker holds, each with its epoch and whether there is anything to do.
pub async fn held_by(db: &mut PgConnection, worker: &WorkerId) -> Result<Vec<(SandboxId, i64, bool)>> {
    let select = "SELECT id, epoch, rules_changed OR EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
                  FROM sandboxes s WHERE worker_id = $1";
    Ok(sqlx::query_as(select).bind(worker).fetch_all(db).await?)
}

/// What a sandbox's worker must act on without waiting for the running job.
#[derive(FromRow)]
pub struct UrgentRequests {
    pub job_to_kill: Option<crate::id::JobId>,
    /// Whether it is the deadline of a drain that kills the job, and not a client.
    pub is_drain_deadline: bool,
    pub has_immediate_job: bool,
    pub rules_changed: bool,
}

/// Returns `None` if the sandbox no longer has this epoch.
pub async fn urgent_requests(
    pool: &PgPool,
    sandbox: &SandboxId,
    epoch: i64,
) -> Result<Option<UrgentRequests>> {
    let select = "SELECT job_to_kill, is_drain_deadline, has_immediate_job, rules_changed FROM sandboxes, LATERAL (
            SELECT min(id) FILTER (WHERE cancel_requested), coalesce(bool_or(overdue), false), coalesce(bool_or(immediate), false)
            FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL
        ) open (job_to_kill, is_drain_deadline, has_immediate_job) WHERE id = $1 AND epoch = $2";
    Ok(sqlx::query_as(select).bind(sandbox).bind(epoch).fetch_optional(pool).await?)
}
