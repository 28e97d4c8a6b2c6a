//! Workers and their leases.

use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use super::events::Reason;
use super::placement;
use super::sandboxes::{self, Isolation, Sandbox};
use crate::db::page::{Page, Window};
use crate::failure::{Code, Failure};
use crate::id::{SandboxId, WorkerId};
use crate::workflows::recovery::{self, Remains};

names! {
    WorkerStatus { Ready, Draining, Drained, Lost }
}

pub struct Registration {
    /// The host, its boot and the folder.
    pub home: String,
    pub id: WorkerId,
    pub hostname: String,
    pub address: String,
    pub driver: &'static str,
    pub isolation: Isolation,
    pub cpus: i32,
    pub memory_mib: i32,
    pub spare_disk_mib: i64,
    pub lease: Duration,
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Worker {
    pub id: WorkerId,
    #[serde(skip)]
    pub seq: i64,
    pub hostname: String,
    pub pid: i32,
    pub driver: String,
    pub isolation: Isolation,
    pub status: WorkerStatus,
    #[sqlx(flatten)]
    pub capacity: Capacity,
    #[sqlx(flatten)]
    pub used: Used,
    pub drain_deadline: Option<DateTime<Utc>>,
    pub heartbeat_at: DateTime<Utc>,
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Capacity {
    pub cpus: i32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: i32,
    /// What is free beyond its reserve. At 0 it takes no sandbox.
    #[serde(rename = "spareDiskMiB")]
    pub spare_disk_mib: i64,
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Used {
    pub sandboxes: i64,
    /// Of the guests that are not paused.
    #[serde(rename = "cpus")]
    pub used_cpus: i64,
    #[serde(rename = "memoryMiB")]
    pub used_mib: i64,
}

/// The columns of a [`Worker`].
macro_rules! columns {
    () => {
        "id, seq, hostname, pid, driver, isolation, status, cpus, memory_mib, spare_disk_mib,
         sandboxes, used_cpus, used_mib, drain_deadline, heartbeat_at"
    };
}

/// Returns false while a worker in another home has the lease for this id.
pub async fn register(pool: &PgPool, worker: &Registration) -> Result<bool> {
    let select = "SELECT count(*) FROM sandboxes WHERE worker_id = $1 AND isolation <> $2 AND unsaved";
    let unsaved: i64 =
        sqlx::query_scalar(select).bind(&worker.id).bind(worker.isolation).fetch_one(pool).await?;
    ensure!(
        unsaved == 0,
        "{unsaved} sandboxes in this worker's folder have unsaved work, and the {} driver cannot run them; \
         start it once with the driver that it had",
        worker.driver
    );
    let registered = sqlx::query("INSERT INTO workers (id, hostname, pid, driver, isolation, status, cpus, memory_mib, lease, address, spare_disk_mib, home)
         VALUES ($1, $2, $3, $4, $5, 'ready', $6, $7, $8, $9, $10, $11)
         ON CONFLICT (id) DO UPDATE SET hostname = $2, pid = $3, driver = $4, isolation = $5, cpus = $6, memory_mib = $7,
             lease = $8, address = $9, spare_disk_mib = $10, home = $11, heartbeat_at = now(), leaving = false,
             status = CASE WHEN workers.drain THEN 'draining' ELSE 'ready' END
         WHERE workers.home = $11 OR workers.heartbeat_at + workers.lease < now()",
    )
    .bind(&worker.id)
    .bind(&worker.hostname)
    .bind(std::process::id().cast_signed())
    .bind(worker.driver)
    .bind(worker.isolation)
    .bind(worker.cpus)
    .bind(worker.memory_mib)
    .bind(worker.lease)
    .bind(&worker.address).bind(worker.spare_disk_mib)
    .bind(&worker.home)
    .execute(pool)
    .await?;
    Ok(registered.rows_affected() == 1)
}

/// Renews the lease, and returns false if the worker was deleted or replaced. One that was declared lost
/// may come back: the sandboxes that were taken from it have new epochs.
pub async fn heartbeat(
    db: &mut PgConnection,
    id: &WorkerId,
    home: &str,
    status: WorkerStatus,
    spare_disk_mib: i64,
) -> Result<bool> {
    let update = "UPDATE workers SET heartbeat_at = now(), spare_disk_mib = $3, leaving = $2 <> 'ready', status = CASE
                      WHEN $2 <> 'ready' OR NOT drain THEN $2
                      WHEN EXISTS (SELECT FROM sandboxes WHERE worker_id = $1) THEN 'draining' ELSE 'drained' END
                  WHERE id = $1 AND home = $4";
    Ok(sqlx::query(update)
        .bind(id)
        .bind(status)
        .bind(spare_disk_mib)
        .bind(home)
        .execute(db)
        .await?
        .rows_affected()
        == 1)
}

/// The worker gets no more sandboxes, and the scheduler takes away those that it has.
pub async fn drain(db: &mut PgConnection, id: &WorkerId, deadline_seconds: Option<i64>) -> Result<()> {
    placement::lock(db).await?;
    let update = "UPDATE workers SET drain = true, drain_deadline = coalesce(now() + interval '1 s' * $2, drain_deadline),
                      status = CASE status WHEN 'ready' THEN 'draining' ELSE status END
                  WHERE id = $1";
    sqlx::query(update).bind(id).bind(deadline_seconds).execute(&mut *db).await?;
    get(db, id).await.map(drop)
}

/// One that has exited stays `drained` until it is started again.
pub async fn undrain(db: &mut PgConnection, id: &WorkerId) -> Result<()> {
    let update = "UPDATE workers SET drain = false, drain_deadline = NULL,
                      status = CASE WHEN status <> 'lost' AND NOT leaving AND heartbeat_at + lease > now() THEN 'ready' ELSE status END
                  WHERE id = $1 AND drain";
    sqlx::query(update).bind(id).execute(&mut *db).await?;
    get(db, id).await.map(drop)
}

/// Sandboxes that have waited for its return restart from their checkpoints.
pub async fn delete(db: &mut PgConnection, id: &WorkerId) -> Result<()> {
    let in_use = Failure::new(
        Code::InUse,
        "Only a worker that is `drained` or `lost` can be deleted. Drain it first.",
    );
    ensure!(matches!(get(db, id).await?.status, WorkerStatus::Drained | WorkerStatus::Lost), in_use);
    let select = "SELECT id FROM sandboxes WHERE worker_id = $1 ORDER BY id FOR NO KEY UPDATE";
    for held in sqlx::query_scalar::<_, SandboxId>(select).bind(id).fetch_all(&mut *db).await? {
        if let Some(sandbox) = sandboxes::read(db, &held).await? {
            recovery::recover(db, &sandbox, Reason::WorkerLost, Remains::Checkpoint).await?;
        }
    }
    let delete = sqlx::query("DELETE FROM workers WHERE id = $1 AND status IN ('drained', 'lost')");
    ensure!(delete.bind(id).execute(db).await?.rows_affected() == 1, in_use);
    Ok(())
}

/// Whether some live worker could take the sandbox, now or once it has room. The one that holds it
/// counts until it is declared lost, because every lease looks lapsed just after an outage.
pub async fn any_live(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let select =
        "SELECT EXISTS (SELECT FROM workers WHERE status = 'ready' AND isolation = $1 AND memory_mib >= $2
                                     AND (heartbeat_at + lease > now() AND spare_disk_mib > 0 OR id = $3))";
    let (isolation, mib) = (sandbox.spec.isolation, sandbox.spec.resources.memory_mib);
    Ok(sqlx::query_scalar(select).bind(isolation).bind(mib).bind(&sandbox.worker_id).fetch_one(db).await?)
}

/// The memory of the largest worker with this isolation, live or not.
pub async fn largest_mib(db: &mut PgConnection, isolation: Isolation) -> Result<Option<i32>> {
    let select = "SELECT max(memory_mib) FROM workers WHERE isolation = $1";
    Ok(sqlx::query_scalar(select).bind(isolation).fetch_one(db).await?)
}

/// `container` only if every worker ever registered was started with the container driver.
pub async fn default_isolation(db: &mut PgConnection) -> Result<Isolation> {
    let select = "SELECT bool_and(isolation = 'container') FROM workers";
    let only_containers: Option<bool> = sqlx::query_scalar(select).fetch_one(db).await?;
    Ok(if only_containers == Some(true) { Isolation::Container } else { Isolation::Microvm })
}

pub async fn get(db: &mut PgConnection, id: &WorkerId) -> Result<Worker> {
    let select = sqlx::query_as(concat!("SELECT ", columns!(), " FROM worker_loads WHERE id = $1")).bind(id);
    Ok(select.fetch_optional(db).await?.ok_or(Failure::not_found("worker"))?)
}

pub async fn list(pool: &PgPool, window: Window) -> Result<Page<Worker>> {
    let select =
        concat!("SELECT ", columns!(), " FROM worker_loads WHERE seq < $1 ORDER BY seq DESC LIMIT $2");
    let rows = window.query(select).fetch_all(pool).await?;
    Ok(window.page(rows, |worker: &Worker| worker.seq))
}
