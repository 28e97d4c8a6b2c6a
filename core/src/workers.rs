//! Workers and their leases.

use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::id::WorkerId;
use crate::page::{Page, Window};
use crate::sandboxes::{Isolation, Sandbox};

names! {
    WorkerStatus { Ready, Draining, Drained, Lost }
}

pub struct Registration {
    pub id: WorkerId,
    pub hostname: String,
    pub address: String,
    pub driver: &'static str,
    pub isolation: Isolation,
    pub cpus: i32,
    pub memory_mib: i32,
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
    pub heartbeat_at: DateTime<Utc>,
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Capacity {
    pub cpus: i32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: i32,
}

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Used {
    pub sandboxes: i64,
    #[serde(rename = "memoryMiB")]
    pub used_mib: i64,
}

pub async fn register(pool: &PgPool, worker: &Registration) -> Result<()> {
    let select = "SELECT count(*) FROM sandboxes WHERE worker_id = $1 AND isolation <> $2 AND unsaved";
    let unsaved: i64 =
        sqlx::query_scalar(select).bind(&worker.id).bind(worker.isolation).fetch_one(pool).await?;
    ensure!(
        unsaved == 0,
        "{unsaved} sandboxes in this worker's folder have unsaved work, and the {} driver cannot run them; \
         start it once with the driver that it had",
        worker.driver
    );
    sqlx::query(
        "INSERT INTO workers (id, hostname, pid, driver, isolation, status, cpus, memory_mib, lease, address)
         VALUES ($1, $2, $3, $4, $5, 'ready', $6, $7, $8, $9)
         ON CONFLICT (id) DO UPDATE SET hostname = $2, pid = $3, driver = $4, isolation = $5, status = 'ready',
             cpus = $6, memory_mib = $7, lease = $8, address = $9, heartbeat_at = now()",
    )
    .bind(&worker.id)
    .bind(&worker.hostname)
    .bind(std::process::id().cast_signed())
    .bind(worker.driver)
    .bind(worker.isolation)
    .bind(worker.cpus)
    .bind(worker.memory_mib)
    .bind(worker.lease)
    .bind(&worker.address)
    .execute(pool)
    .await?;
    Ok(())
}

/// Renews the lease. A worker that was declared lost may come back: the sandboxes that were
/// taken from it have new epochs.
pub async fn heartbeat(pool: &PgPool, id: &WorkerId, status: WorkerStatus) -> Result<()> {
    let update = "UPDATE workers SET heartbeat_at = now(), status = $2 WHERE id = $1";
    sqlx::query(update).bind(id).bind(status).execute(pool).await?;
    Ok(())
}

/// Whether some live worker could take the sandbox, now or once it has room. The one that holds it
/// counts until it is declared lost, because every lease looks lapsed just after an outage.
pub async fn any_live(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let select =
        "SELECT EXISTS (SELECT FROM workers WHERE status = 'ready' AND isolation = $1 AND memory_mib >= $2
                                     AND (heartbeat_at + lease > now() OR id = $3))";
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

pub async fn list(pool: &PgPool, window: Window) -> Result<Page<Worker>> {
    let select = "SELECT w.*, used.* FROM workers w,
                      LATERAL (SELECT count(*) AS sandboxes, coalesce(sum(memory_mib), 0) AS used_mib
                               FROM sandboxes WHERE worker_id = w.id AND state <> 'hibernated') used
                  WHERE seq < $1 ORDER BY seq DESC LIMIT $2";
    let rows = window.query(select).fetch_all(pool).await?;
    Ok(window.page(rows, |worker: &Worker| worker.seq))
}
