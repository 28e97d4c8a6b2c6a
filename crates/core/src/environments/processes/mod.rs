//! The records of an Environment's processes. Their input and output are only in the guest.
//!
//! ```text
//! starting ──> running ──> exited
//!                │  ^
//!                v  │ a service, when its sandbox next starts
//!                lost
//! ```
//!
//! A rollback with memory also makes the processes in that memory `running` again.

pub mod in_memory;
mod reading;
pub mod services;

use std::time::Duration;

use anyhow::{Result, ensure};
use berm_protocol::agent::TerminalSize;
use berm_protocol::agent::processes::{PROCESS_LIMIT, Program};
use berm_types::environments::Variables;
use berm_types::failure::{Code, Failure};
use berm_types::id::ProcessId;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use sqlx::types::Json;

pub use self::reading::{get, list, with_ids};
use crate::db::root_key::{RootKey, SecretValues};
use crate::engine::jobs::FINISHED_CHANNEL;
use crate::engine::sandboxes::{Profile, Sandbox};

/// How many of an Environment's processes stay listed after they have ended.
const HISTORY_LIMIT: i64 = 1000;

/// How to start a process. This is stored as JSON, so a new field needs a default. Any other change needs a
/// migration, and raises `processes.format`, which is 1.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    pub command: String,
    pub env: Variables,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub stdin: bool,
    pub pty: bool,
    pub timeout_seconds: Option<u32>,
    /// Set for the service that an E2B sandbox has from its image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_command: Option<StartCommand>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StartCommand {
    /// A Bash script that succeeds once the service is ready. A start of the service waits for that.
    pub ready_command: Option<String>,
}

impl StartCommand {
    pub const READY_LIMIT: Duration = Duration::from_secs(300);
}

/// What E2B's SDKs run in place of [`Spec::command`], which then only describes the process. This is stored
/// under the same rules as [`Spec`], but sealed, because its variables often hold keys.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub program: Program,
    pub terminal: Option<TerminalSize>,
    pub timeout: Option<Duration>,
}

pub struct NewProcess<'a> {
    pub id: &'a ProcessId,
    pub name: Option<&'a str>,
    pub spec: Spec,
    pub program: Option<&'a Launch>,
    pub secret_env: Option<&'a SecretValues>,
    pub keep_awake: bool,
    pub restart: bool,
}

/// Records a process that a job is about to start. The sandbox must be locked.
pub async fn create(
    db: &mut PgConnection,
    key: &RootKey,
    sandbox: &Sandbox,
    process: NewProcess<'_>,
) -> Result<()> {
    let active = sqlx::query!(
        r#"SELECT count(*) AS "count!", coalesce(bool_or(name = $2), false) AS "has_name!"
        FROM active_processes WHERE environment_id = $1"#,
        sandbox.owner_id,
        process.name
    )
    .fetch_one(&mut *db)
    .await?;
    let at_limit = format!("The Environment already has {PROCESS_LIMIT} running processes and services.");
    ensure!(active.count < PROCESS_LIMIT as i64, Failure::new(Code::LimitReached, at_limit));
    let name_taken = "A running process or a service of the Environment already has this name.";
    ensure!(!active.has_name, Failure::new(Code::NameTaken, name_taken));

    let secret_env = process.secret_env.filter(|values| !values.is_empty());
    let sealed_env = secret_env.map(|values| key.seal(process.id.as_str(), values)).transpose()?;
    let sealed_program = process.program.map(|program| key.seal(process.id.as_str(), program)).transpose()?;
    sqlx::query!(
        "INSERT INTO processes (id, environment_id, name, spec, secret_env, keep_awake, restart, program, status)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 'starting')",
        process.id.as_str(),
        sandbox.owner_id,
        process.name,
        Json(process.spec) as _,
        sealed_env,
        process.keep_awake,
        process.restart,
        sealed_program
    )
    .execute(db)
    .await?;
    Ok(())
}

/// What a worker needs to start a process.
pub struct Inputs {
    pub spec: Spec,
    pub program: Option<Launch>,
    pub secret_env: SecretValues,
    pub keep_awake: bool,
    pub restart: bool,
}

pub async fn inputs(db: &mut PgConnection, key: &RootKey, id: &ProcessId) -> Result<Inputs> {
    let query = sqlx::query!(
        "SELECT spec, program, secret_env, keep_awake, restart FROM processes WHERE id = $1",
        id.as_str()
    );
    let row = query.fetch_one(db).await?;
    let secret_env = row.secret_env.map(|sealed| key.unseal(id.as_str(), &sealed)).transpose()?;
    Ok(Inputs {
        spec: row.spec.0,
        program: row.program.map(|sealed| key.unseal(id.as_str(), &sealed)).transpose()?,
        secret_env: secret_env.unwrap_or_default(),
        keep_awake: row.keep_awake,
        restart: row.restart,
    })
}

/// If the process's exit was recorded first, its status stays `exited`.
pub async fn record_start(db: &mut PgConnection, id: &ProcessId, pid: i32) -> Result<()> {
    sqlx::query!(
        "UPDATE processes SET pid = $2, started_at = now(), secret_env = CASE WHEN restart THEN secret_env END,
            program = NULL, status = CASE status WHEN 'starting' THEN 'running' ELSE status END
        WHERE id = $1",
        id.as_str(),
        pid
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Forgets a process whose job did not succeed.
pub(crate) async fn discard(db: &mut PgConnection, id: &ProcessId) -> Result<()> {
    sqlx::query!("DELETE FROM processes WHERE id = $1 AND status = 'starting'", id.as_str())
        .execute(db)
        .await?;
    Ok(())
}

/// Also wakes the requests that wait for the process, and deletes the oldest records beyond the limit.
pub async fn record_exit(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    id: &ProcessId,
    exit_code: Option<i32>,
    error: Option<&Failure>,
) -> Result<()> {
    sqlx::query!(
        "WITH exited AS (
            UPDATE processes SET status = 'exited', exit_code = $3, error = $4, secret_env = NULL, finished_at = now()
            WHERE id = $2 AND status IN ('starting', 'running') RETURNING id
        ), forgotten AS (
            DELETE FROM processes WHERE id IN (
                SELECT id FROM processes
                WHERE environment_id = $1 AND (status = 'exited' OR (status = 'lost' AND NOT restart))
                ORDER BY finished_at DESC OFFSET $5
            )
        )
        SELECT pg_notify($6, id) FROM exited",
        sandbox.owner_id,
        id.as_str(),
        exit_code,
        error as _,
        HISTORY_LIMIT - 1,
        FINISHED_CHANNEL
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Call when the sandbox's guest ends, or is about to have its processes killed. Returns whether a service
/// among them was keeping the sandbox awake.
pub async fn mark_all_lost(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    if sandbox.spec.profile != Profile::Environment {
        return Ok(false);
    }
    let query = sqlx::query!(
        r#"WITH lost AS (
            UPDATE processes SET status = 'lost', finished_at = now(), secret_env = CASE WHEN restart THEN secret_env END
            WHERE environment_id = $1 AND status = 'running' RETURNING id, restart, keep_awake
        )
        SELECT restart AND keep_awake AS "is_awake_service!", pg_notify($2, id)::text FROM lost"#,
        sandbox.owner_id,
        FINISHED_CHANNEL
    );
    Ok(query.fetch_all(db).await?.iter().any(|process| process.is_awake_service))
}

/// A process that should be in the guest.
pub struct ActiveProcess {
    pub id: ProcessId,
    pub keep_awake: bool,
    pub is_service: bool,
    /// Whether the process is a service that has to be started again.
    pub is_lost: bool,
}

/// The running processes and the services, oldest first.
pub async fn active(db: &mut PgConnection, sandbox: &Sandbox) -> Result<Vec<ActiveProcess>> {
    let query = sqlx::query_as!(
        ActiveProcess,
        r#"SELECT id AS "id!: ProcessId", keep_awake AS "keep_awake!", restart AS "is_service!",
            status = 'lost' AS "is_lost!"
        FROM active_processes WHERE environment_id = $1 AND status <> 'starting' ORDER BY seq"#,
        sandbox.owner_id
    );
    Ok(query.fetch_all(db).await?)
}
