//! Assigns sandboxes to workers, and notifies a worker of new jobs.

use anyhow::Result;
use berm_types::id::{JobId, SandboxId, WorkerId};
use sqlx::{PgConnection, PgPool};

use super::allowance::{self, Allowance, Footprint};
use super::jobs;
use super::sandboxes::{Sandbox, Spec};

/// An advisory lock that serializes placements, so that two cannot take the same free memory.
const PLACEMENT_LOCK: i64 = 0x6265_726d_0001;
/// A placement first compares only this many workers, so that its cost does not grow with the fleet.
const SAMPLED_WORKERS: i64 = 8;

/// Notifies the sandbox's worker. A sandbox without a worker is placed now, unless no worker has capacity, its
/// account has none, or other sandboxes are waiting for the same room. In those cases the scheduler places it
/// later.
pub async fn dispatch(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    if let Some(worker) = &sandbox.worker_id {
        return notify(db, worker, &sandbox.id).await;
    }
    let others_wait = sqlx::query_scalar!(
        r#"SELECT EXISTS (
            SELECT FROM jobs j JOIN sandboxes s ON s.id = j.sandbox_id
            WHERE j.finished_at IS NULL AND s.worker_id IS NULL AND s.id <> $1 AND s.isolation = $2
                AND (held_back_by IS NULL OR s.account_id = $3)
        ) AS "exists!""#,
        sandbox.id.as_str(),
        sandbox.spec.isolation.as_str(),
        sandbox.account_id.as_str()
    )
    .fetch_one(&mut *db)
    .await?;
    if others_wait {
        check_allowance(db, sandbox).await?;
    } else {
        place(db, sandbox, &[]).await?;
    }
    Ok(())
}

/// Returns whether the account may start the sandbox. If not, notes the reason on the sandbox.
async fn check_allowance(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let Spec { isolation, resources, .. } = sandbox.spec;
    let allowance = Allowance::read(db, &sandbox.account_id, isolation).await?;
    let obstacle = allowance.obstacle(Footprint::new(resources.memory_mib, resources.cpus));
    if obstacle.is_some() {
        allowance::set_held_back(db, &sandbox.id, obstacle).await?;
    }
    Ok(obstacle.is_none())
}

pub async fn dispatch_if_waiting(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    if jobs::queue(db, &sandbox.id).await?.is_empty() { Ok(()) } else { dispatch(db, sandbox).await }
}

/// Gives the sandbox to a worker, and returns the worker. The `reserved` workers are left out.
pub async fn place(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    reserved: &[WorkerId],
) -> Result<Option<WorkerId>> {
    lock(db).await?;
    if !check_allowance(db, sandbox).await? {
        return Ok(None);
    }
    for sample_size in [Some(SAMPLED_WORKERS), None] {
        if let Some(worker) = assign_best_worker(db, sandbox, reserved, sample_size).await? {
            sqlx::query!("UPDATE accounts SET served_at = now() WHERE id = $1", sandbox.account_id.as_str())
                .execute(&mut *db)
                .await?;
            notify(db, &worker, &sandbox.id).await?;
            return Ok(Some(worker));
        }
    }
    Ok(None)
}

/// Picks the worker that has the lowest score among those with capacity. The score is the worker's load, plus
/// the share of its spare disk that the sandbox could fill, minus a half if the worker is likely to have the
/// checkpoint cached. A sample has that worker, and others at random. For a hibernated sandbox, the workers that
/// can load its memory come before all others.
async fn assign_best_worker(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    reserved: &[WorkerId],
    sample_size: Option<i64>,
) -> Result<Option<WorkerId>> {
    let Spec { isolation, resources, .. } = sandbox.spec;
    let reserved: Vec<String> = reserved.iter().map(WorkerId::to_string).collect();
    let chosen = sqlx::query_scalar!(
        r#"UPDATE sandboxes SET worker_id = chosen.id, last_worker_id = chosen.id, epoch = epoch + 1, moved_at = now(),
            held_back_by = NULL
        FROM (
            SELECT id FROM live_workers
            WHERE free_mib >= $3 AND id = ANY (ARRAY(
                SELECT id FROM workers WHERE status = 'ready' AND isolation = $2 AND spare_disk_mib > 0 AND id <> ALL ($6)
                ORDER BY (platform = $8) IS TRUE DESC, id IS NOT DISTINCT FROM $4 DESC, random() LIMIT $7
            ))
            ORDER BY (platform = $8) IS TRUE DESC,
                load + least($5::float8 / spare_disk_mib, 1) - 0.5 * (id IS NOT DISTINCT FROM $4)::int, seq
            LIMIT 1
        ) chosen
        WHERE sandboxes.id = $1 RETURNING sandboxes.worker_id AS "worker_id!: WorkerId""#,
        sandbox.id.as_str(),
        isolation.as_str(),
        i64::from(resources.memory_mib),
        sandbox.last_worker_id as _,
        f64::from(resources.disk_mib),
        &reserved,
        sample_size,
        sandbox.hibernated_memory().map(|memory| &memory.platform)
    );
    Ok(chosen.fetch_optional(db).await?)
}

pub(crate) async fn lock(db: &mut PgConnection) -> Result<()> {
    sqlx::query!("SELECT pg_advisory_xact_lock($1)", PLACEMENT_LOCK).execute(db).await?;
    Ok(())
}

/// Sends "look at this sandbox" to a worker, on the channel named by the worker's id. The message says
/// nothing else, so a duplicate does no harm. The worker's poll makes up for a message that is lost.
pub async fn notify(db: &mut PgConnection, worker: &WorkerId, sandbox: &SandboxId) -> Result<()> {
    sqlx::query!("SELECT pg_notify($1, $2)", worker.as_str(), sandbox.as_str()).execute(db).await?;
    Ok(())
}

/// Takes the sandbox from its worker, and raises the epoch so that the worker's later writes are refused.
/// Only the last checkpoint remains, and the memory of a hibernated sandbox.
pub async fn release(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "UPDATE sandboxes SET worker_id = NULL, epoch = epoch + 1, moved_at = now(), unsaved = false WHERE id = $1",
        sandbox.id.as_str()
    ).execute(db).await?;
    Ok(())
}

/// After a restore from a backup, any later epoch may already have been given out. This moves every epoch
/// up to the clock in milliseconds, which is far ahead of any count. Returns all sandboxes.
pub(crate) async fn skip_used_epochs(pool: &PgPool) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        "UPDATE sandboxes SET epoch = greatest(epoch, extract(epoch FROM now()) * 1000) WHERE deleted_at IS NULL RETURNING id"
    );
    Ok(query.fetch_all(pool).await?)
}

/// A sandbox that a worker holds.
pub struct HeldSandbox {
    pub id: SandboxId,
    pub epoch: i64,
    /// Whether the sandbox has an unfinished job or new network rules.
    pub needs_attention: bool,
}

pub async fn held_by(pool: &PgPool, worker: &WorkerId) -> Result<Vec<HeldSandbox>> {
    let query = sqlx::query_as!(
        HeldSandbox,
        r#"SELECT id, epoch,
            rules_changed OR EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL) AS "needs_attention!"
        FROM sandboxes s WHERE worker_id = $1"#,
        worker.as_str()
    );
    Ok(query.fetch_all(pool).await?)
}

/// What a sandbox's worker must act on without waiting for the running job.
pub struct UrgentRequests {
    pub job_to_kill: Option<JobId>,
    /// Whether the kill comes from a drain's deadline instead of a client.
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
    let query = sqlx::query_as!(
        UrgentRequests,
        r#"SELECT job_to_kill AS "job_to_kill: JobId", is_drain_deadline AS "is_drain_deadline!",
            has_immediate_job AS "has_immediate_job!", rules_changed
        FROM sandboxes, LATERAL (
            SELECT min(id) FILTER (WHERE cancel_requested OR overdue) AS job_to_kill,
                coalesce(bool_or(overdue AND NOT cancel_requested), false) AS is_drain_deadline,
                coalesce(bool_or(immediate), false) AS has_immediate_job
            FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL
        ) unfinished
        WHERE id = $1 AND epoch = $2"#,
        sandbox.as_str(),
        epoch
    );
    Ok(query.fetch_optional(pool).await?)
}
