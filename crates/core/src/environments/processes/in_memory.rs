//! The records of the processes in a checkpoint's memory. They come back with that memory.

use anyhow::Result;
use berm_types::id::ProcessId;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::PgConnection;
use sqlx::types::Json;

use super::Spec;
use crate::engine::sandboxes::Sandbox;

/// This is stored as JSON, under the same rules as [`Spec`].
#[derive(Serialize, Deserialize)]
struct SavedProcess {
    id: ProcessId,
    name: Option<String>,
    spec: Json<Spec>,
    /// Sealed, and set only for a service.
    secret_env: Option<Vec<u8>>,
    keep_awake: bool,
    restart: bool,
    pid: Option<i32>,
    started_at: Option<DateTime<Utc>>,
}

/// The records of the sandbox's running processes.
pub(crate) async fn save(db: &mut PgConnection, sandbox: &Sandbox) -> Result<Value> {
    let query = sqlx::query_as!(
        SavedProcess,
        "SELECT id, name, spec, secret_env, keep_awake, restart, pid, started_at FROM processes
        WHERE environment_id = $1 AND status = 'running' ORDER BY seq",
        sandbox.owner_id
    );
    Ok(serde_json::to_value(query.fetch_all(db).await?)?)
}

/// Marks the processes as running again, in the sandbox that they were saved in.
pub(crate) async fn restore(db: &mut PgConnection, sandbox: &Sandbox, saved: &Value) -> Result<()> {
    for process in Vec::<SavedProcess>::deserialize(saved)? {
        record_running(db, sandbox, &process).await?;
    }
    Ok(())
}

/// Gives another sandbox the processes, under new ids.
pub(crate) async fn copy(db: &mut PgConnection, sandbox: &Sandbox, saved: &Value) -> Result<()> {
    for process in Vec::<SavedProcess>::deserialize(saved)? {
        record_running(db, sandbox, &SavedProcess { id: ProcessId::random(), secret_env: None, ..process })
            .await?;
    }
    Ok(())
}

async fn record_running(db: &mut PgConnection, sandbox: &Sandbox, process: &SavedProcess) -> Result<()> {
    sqlx::query!(
        "INSERT INTO processes (id, environment_id, name, spec, secret_env, keep_awake, restart, pid, started_at, status)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, 'running')
        ON CONFLICT (id) DO UPDATE SET secret_env = $5, restart = $7, pid = $8, started_at = $9, status = 'running',
            exit_code = NULL, error = NULL, finished_at = NULL",
        process.id.as_str(),
        sandbox.owner_id,
        process.name,
        process.spec as _,
        process.secret_env,
        process.keep_awake,
        process.restart,
        process.pid,
        process.started_at
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The id of each running process, with its pid.
pub async fn ids_by_pid(db: &mut PgConnection, sandbox: &Sandbox) -> Result<Vec<(u32, String)>> {
    let query = sqlx::query!(
        r#"SELECT pid AS "pid!", id FROM processes WHERE environment_id = $1 AND status = 'running' AND pid IS NOT NULL"#,
        sandbox.owner_id
    );
    Ok(query.fetch_all(db).await?.into_iter().map(|row| (row.pid.unsigned_abs(), row.id.into())).collect())
}
