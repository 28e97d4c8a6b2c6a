//! Workers and their leases.

use std::time::Duration;

use anyhow::{Result, ensure};
use berm_types::failure::Failure;
use berm_types::id::WorkerId;
use berm_types::sandboxes::Isolation;
use berm_types::workers::{Capacity, Used, Worker, WorkerStatus};
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

use super::placement;
use super::sandboxes::Sandbox;
use crate::db::page::{Page, Window};

pub struct Registration {
    /// Identifies where the worker runs: its host, the host's boot and its folder.
    pub home: String,
    pub id: WorkerId,
    pub hostname: String,
    pub address: String,
    pub driver: &'static str,
    pub isolation: Isolation,
    /// Which stored memory the worker can load.
    pub platform: Option<String>,
    pub cpus: i32,
    pub memory_mib: i32,
    pub spare_disk_mib: i64,
    pub lease: Duration,
}

/// Returns false while a process with a different `home` holds the lease for this worker id.
pub async fn register(pool: &PgPool, worker: &Registration) -> Result<bool> {
    let unsaved = sqlx::query_scalar!(
        r#"SELECT count(*) AS "count!" FROM sandboxes WHERE worker_id = $1 AND isolation <> $2 AND unsaved"#,
        worker.id.as_str(),
        worker.isolation.as_str()
    )
    .fetch_one(pool)
    .await?;
    ensure!(
        unsaved == 0,
        "{unsaved} sandboxes in this worker's folder have unsaved work, and the {} driver cannot run them; \
         start it once with the driver that it had",
        worker.driver
    );
    let registered = sqlx::query!(
        "INSERT INTO workers (id, hostname, pid, driver, isolation, status, cpus, memory_mib, lease, address, spare_disk_mib, home,
            platform)
        VALUES ($1, $2, $3, $4, $5, 'ready', $6, $7, interval '1 s' * $8, $9, $10, $11, $12)
        ON CONFLICT (id) DO UPDATE SET hostname = $2, pid = $3, driver = $4, isolation = $5, cpus = $6, memory_mib = $7,
            lease = excluded.lease, address = $9, spare_disk_mib = $10, home = $11, heartbeat_at = now(), leaving = false,
            platform = $12, status = CASE WHEN workers.drain THEN 'draining' ELSE 'ready' END
        WHERE workers.home = $11 OR workers.heartbeat_at + workers.lease < now()",
        worker.id.as_str(), worker.hostname, std::process::id().cast_signed(), worker.driver, worker.isolation.as_str(), worker.cpus,
        worker.memory_mib, worker.lease.as_secs_f64(), worker.address, worker.spare_disk_mib, worker.home, worker.platform
    ).execute(pool).await?;
    Ok(registered.rows_affected() == 1)
}

/// Renews the lease, and returns false if the worker was deleted or replaced. A worker that was declared lost
/// may come back, because the sandboxes that were taken from it have new epochs.
pub async fn heartbeat(
    db: &mut PgConnection,
    id: &WorkerId,
    home: &str,
    status: WorkerStatus,
    spare_disk_mib: i64,
) -> Result<bool> {
    let updated = sqlx::query!(
        "UPDATE workers SET heartbeat_at = now(), spare_disk_mib = $3, leaving = $2 <> 'ready',
            reported_used_mib = (SELECT used_mib FROM worker_loads WHERE id = $1),
            status = CASE
                WHEN $2 <> 'ready' OR NOT drain THEN $2
                WHEN EXISTS (SELECT FROM sandboxes WHERE worker_id = $1) THEN 'draining'
                ELSE 'drained'
            END
        WHERE id = $1 AND home = $4",
        id.as_str(),
        status.as_str(),
        spare_disk_mib,
        home
    )
    .execute(db)
    .await?;
    Ok(updated.rows_affected() == 1)
}

/// Marks the workers whose lease had expired by `now` as lost, and returns them. Only a lease shorter than
/// `observed_for` counts, because a worker cannot renew its lease while Postgres is unreachable. A worker
/// that exited cleanly is skipped, as long as it holds no sandbox.
pub async fn declare_lost(
    pool: &PgPool,
    now: DateTime<Utc>,
    observed_for: Duration,
) -> Result<Vec<WorkerId>> {
    let query = sqlx::query_scalar!(
        "UPDATE workers w SET status = 'lost'
        WHERE status <> 'lost' AND heartbeat_at + lease < $1 AND lease < interval '1 s' * $2
            AND (status <> 'drained' OR EXISTS (SELECT FROM sandboxes WHERE worker_id = w.id))
        RETURNING id",
        now,
        observed_for.as_secs_f64()
    );
    Ok(query.fetch_all(pool).await?)
}

/// The process ids of the workers that have started and hold their lease.
pub async fn registered_pids(pool: &PgPool) -> Result<Vec<i32>> {
    let query = sqlx::query_scalar!(
        "SELECT pid FROM workers WHERE (status = 'ready' OR drain) AND heartbeat_at + lease > now()"
    );
    Ok(query.fetch_all(pool).await?)
}

pub async fn is_lost(db: &mut PgConnection, id: &WorkerId) -> Result<bool> {
    let status = sqlx::query_scalar!("SELECT status FROM workers WHERE id = $1", id.as_str())
        .fetch_optional(db)
        .await?;
    Ok(status == Some(WorkerStatus::Lost))
}

/// Stops placing sandboxes on the worker. The scheduler then moves its sandboxes away.
pub async fn drain(db: &mut PgConnection, id: &WorkerId, deadline_seconds: Option<i64>) -> Result<()> {
    placement::lock(db).await?;
    sqlx::query!(
        "UPDATE workers SET drain = true, drain_deadline = coalesce(now() + interval '1 s' * $2::bigint, drain_deadline),
            status = CASE status WHEN 'ready' THEN 'draining' ELSE status END
        WHERE id = $1",
        id.as_str(), deadline_seconds
    ).execute(&mut *db).await?;
    // Fails if there is no such worker.
    get(db, id).await?;
    Ok(())
}

/// A worker that has exited stays `drained` until it is started again.
pub async fn undrain(db: &mut PgConnection, id: &WorkerId) -> Result<()> {
    sqlx::query!(
        "UPDATE workers SET drain = false, drain_deadline = NULL,
            status = CASE WHEN status <> 'lost' AND NOT leaving AND heartbeat_at + lease > now() THEN 'ready' ELSE status END
        WHERE id = $1 AND drain",
        id.as_str()
    ).execute(&mut *db).await?;
    // Fails if there is no such worker.
    get(db, id).await?;
    Ok(())
}

/// Deletes the worker if it is drained or lost, and returns whether it did. The worker must hold no sandbox.
pub(crate) async fn delete_if_out_of_service(db: &mut PgConnection, id: &WorkerId) -> Result<bool> {
    let deleted =
        sqlx::query!("DELETE FROM workers WHERE id = $1 AND status IN ('drained', 'lost')", id.as_str())
            .execute(db)
            .await?;
    Ok(deleted.rows_affected() == 1)
}

/// Whether some live worker could take the sandbox, now or once memory frees. The sandbox's own worker counts
/// until it is declared lost, because every lease looks expired just after an outage of Postgres.
pub async fn any_live(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let query = sqlx::query_scalar!(
        r#"SELECT EXISTS (
            SELECT FROM workers WHERE status = 'ready' AND isolation = $1 AND memory_mib >= $2
                AND (heartbeat_at + lease > now() AND spare_disk_mib > 0 OR id = $3)
        ) AS "exists!""#,
        sandbox.spec.isolation.as_str(),
        sandbox.spec.resources.memory_mib,
        sandbox.worker_id as _
    );
    Ok(query.fetch_one(db).await?)
}

/// The memory of the largest worker with this isolation, live or not.
pub async fn largest_mib(db: &mut PgConnection, isolation: Isolation) -> Result<Option<i32>> {
    Ok(sqlx::query_scalar!("SELECT max(memory_mib) FROM workers WHERE isolation = $1", isolation.as_str())
        .fetch_one(db)
        .await?)
}

/// `container` only if every registered worker has the container driver.
pub async fn default_isolation(db: &mut PgConnection) -> Result<Isolation> {
    let only_containers =
        sqlx::query_scalar!("SELECT bool_and(isolation = 'container') FROM workers").fetch_one(db).await?;
    Ok(if only_containers == Some(true) { Isolation::Container } else { Isolation::Microvm })
}

/// A query for workers `w`, each with what its sandboxes use.
macro_rules! select_workers {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query!(
            r#"SELECT w.id, w.seq, w.hostname, w.pid, w.driver, w.isolation, w.status, w.cpus, w.memory_mib,
                w.spare_disk_mib, w.drain_deadline, w.heartbeat_at,
                l.sandboxes AS "sandboxes!", l.used_cpus AS "used_cpus!", l.used_mib AS "used_mib!"
            FROM workers w JOIN worker_loads l USING (id) WHERE "# + $condition,
            $($argument),+
        )
        .map(|row| Worker {
            id: row.id,
            seq: row.seq,
            hostname: row.hostname,
            pid: row.pid,
            driver: row.driver,
            isolation: row.isolation,
            status: row.status,
            capacity: Capacity { cpus: row.cpus, memory_mib: row.memory_mib, spare_disk_mib: row.spare_disk_mib },
            used: Used { sandboxes: row.sandboxes, used_cpus: row.used_cpus, used_mib: row.used_mib },
            drain_deadline: row.drain_deadline,
            heartbeat_at: row.heartbeat_at,
        })
    };
}

pub async fn get(db: &mut PgConnection, id: &WorkerId) -> Result<Worker> {
    Ok(select_workers!("w.id = $1", id.as_str())
        .fetch_optional(db)
        .await?
        .ok_or(Failure::not_found("worker"))?)
}

pub async fn list(pool: &PgPool, window: Window) -> Result<Page<Worker>> {
    let query =
        select_workers!("w.seq < $1 ORDER BY w.seq DESC LIMIT $2", window.before, window.rows_to_fetch());
    Ok(window.page(query.fetch_all(pool).await?, |worker| worker.seq))
}
