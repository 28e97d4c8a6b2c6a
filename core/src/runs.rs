//! Runs: an Environment's commands, each followed by a diff and a checkpoint.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::accounts::Scope;
use crate::checkpoints::{Checkpoint, CheckpointStatus};
use crate::commands::{ExecStatus, Execution, Output};
use crate::failure::Failure;
use crate::id::{CheckpointId, EnvironmentId, JobId, RunId, SessionId};
use crate::jobs::{self, Job};
use crate::master_key::MasterKey;
use crate::page::{Page, Window};
use crate::secrets::Values;

/// How much of a Run's output is kept, and the longest patch.
pub const RECORD_LIMIT: usize = 64 << 20;

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub id: RunId,
    pub job_id: JobId,
    pub environment_id: EnvironmentId,
    pub session_id: Option<SessionId>,
    pub command: Option<String>,
    pub prompt: Option<String>,
    pub status: ExecStatus,
    /// Null unless `completed`. 128 + N after signal N.
    pub exit_code: Option<i32>,
    /// The first 64 KiB of standard output and error, once the Run has ended.
    pub output: String,
    pub truncated: bool,
    /// Null until the Run has ended, and if there is none to be had.
    pub diff: Option<Diff>,
    pub checkpoint: RunCheckpoint,
    /// The workspace revision that the Run led to.
    pub revision: Option<i64>,
    pub error: Option<Failure>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunCheckpoint {
    pub status: CheckpointStatus,
    pub snapshot_id: Option<CheckpointId>,
}

/// What a Run changed in `/workspace`, less ignored files.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    pub files: Vec<ChangedFile>,
    /// Whether more files changed than are listed, or the patch was too long to keep.
    pub truncated: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ChangedFile {
    pub path: String,
    pub change: Change,
}

names! {
    Change { Added, Modified, Deleted }
}

#[derive(FromRow)]
struct Row {
    id: RunId,
    seq: i64,
    job_id: JobId,
    environment_id: EnvironmentId,
    session_id: Option<SessionId>,
    command: Option<String>,
    prompt: Option<String>,
    status: ExecStatus,
    exit_code: Option<i32>,
    #[sqlx(flatten)]
    output: Output,
    #[sqlx(json(nullable))]
    diff: Option<Diff>,
    checkpoint_id: Option<CheckpointId>,
    revision: Option<i64>,
    #[sqlx(json(nullable))]
    error: Option<Failure>,
    created_at: DateTime<Utc>,
    started_at: Option<DateTime<Utc>>,
    finished_at: Option<DateTime<Utc>>,
}

impl From<Row> for Run {
    fn from(row: Row) -> Self {
        let status = CheckpointStatus::of(&row.checkpoint_id, row.finished_at.is_some());
        Self {
            id: row.id,
            job_id: row.job_id,
            environment_id: row.environment_id,
            session_id: row.session_id,
            command: row.command,
            prompt: row.prompt,
            status: row.status,
            exit_code: row.exit_code,
            output: row.output.text(),
            truncated: row.output.truncated,
            diff: row.diff,
            checkpoint: RunCheckpoint { status, snapshot_id: row.checkpoint_id },
            revision: row.revision,
            error: row.error,
            created_at: row.created_at,
            started_at: row.started_at,
            finished_at: row.finished_at,
        }
    }
}

pub struct NewRun<'a> {
    pub id: &'a RunId,
    pub environment: &'a EnvironmentId,
    pub job: &'a JobId,
    pub session: Option<&'a SessionId>,
    pub command: Option<&'a str>,
    pub prompt: Option<&'a str>,
    pub secret_env: Option<&'a Values>,
}

pub async fn create(db: &mut PgConnection, key: &MasterKey, run: NewRun<'_>) -> Result<()> {
    sqlx::query("INSERT INTO runs (id, environment_id, job_id, session_id, command, prompt, secret_env) VALUES ($1, $2, $3, $4, $5, $6, $7)")
        .bind(run.id)
        .bind(run.environment)
        .bind(run.job)
        .bind(run.session)
        .bind(run.command)
        .bind(run.prompt)
        .bind(run.secret_env.map(|values| key.seal(run.id.as_str(), values)).transpose()?)
        .execute(db)
        .await?;
    Ok(())
}

/// What a Run takes beside its job's script.
pub struct Inputs {
    pub session: Option<SessionId>,
    pub prompt: Option<String>,
    pub secret_env: Values,
}

pub async fn inputs(db: &mut PgConnection, key: &MasterKey, id: &RunId) -> Result<Inputs> {
    let select = "SELECT session_id, prompt, secret_env FROM runs WHERE id = $1";
    let (session, prompt, sealed): (_, _, Option<Vec<u8>>) =
        sqlx::query_as(select).bind(id).fetch_one(db).await?;
    let secret_env = sealed.map_or(Ok(Values::new()), |sealed| key.unseal(id.as_str(), &sealed))?;
    Ok(Inputs { session, prompt, secret_env })
}

/// A Run's whole output or patch. If `bytes` is more than `head` has, it is in the store.
#[derive(Debug, Default, FromRow)]
pub struct Record {
    pub head: Vec<u8>,
    pub bytes: i64,
}

names! {
    RecordKind { Output, Patch }
}

/// What a Run has left beside its [`Execution`].
#[derive(Default)]
pub struct Traces {
    pub output_bytes: i64,
    pub diff: Option<Diff>,
    pub patch: Record,
}

pub async fn record(db: &mut PgConnection, id: &RunId, kind: RecordKind) -> Result<Record> {
    let select = match kind {
        RecordKind::Output => "SELECT output AS head, output_bytes AS bytes FROM runs WHERE id = $1",
        RecordKind::Patch => "SELECT patch AS head, patch_bytes AS bytes FROM runs WHERE id = $1",
    };
    Ok(sqlx::query_as(select).bind(id).fetch_optional(db).await?.ok_or(Failure::not_found("Run"))?)
}

pub(crate) async fn begin(db: &mut PgConnection, id: &RunId) -> Result<()> {
    sqlx::query("UPDATE runs SET status = 'running', started_at = now() WHERE id = $1")
        .bind(id)
        .execute(db)
        .await?;
    Ok(())
}

/// Ends a Run and its job. Does nothing to one that has ended already.
pub async fn settle(
    db: &mut PgConnection,
    job: &Job,
    id: &RunId,
    execution: &Execution,
    traces: &Traces,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    let row: Option<Row> = sqlx::query_as(
        "UPDATE runs SET status = $2, exit_code = $3, output = $4, truncated = $5, error = $6, diff = $7,
             checkpoint_id = $8, revision = $9, output_bytes = $10, patch = $11, patch_bytes = $12,
             secret_env = NULL, finished_at = now()
         WHERE id = $1 AND finished_at IS NULL RETURNING *",
    )
    .bind(id)
    .bind(execution.status)
    .bind(execution.exit_code)
    .bind(&execution.output.bytes)
    .bind(execution.output.truncated)
    .bind(execution.error.as_ref().map(Json))
    .bind(traces.diff.as_ref().map(Json))
    .bind(checkpoint.map(|checkpoint| &checkpoint.id))
    .bind(checkpoint.map(|checkpoint| checkpoint.revision))
    .bind(traces.output_bytes)
    .bind(&traces.patch.head)
    .bind(traces.patch.bytes)
    .fetch_optional(&mut *db)
    .await?;
    match row {
        Some(row) => jobs::end(db, job, execution.ending(202, &Run::from(row))?).await,
        None => Ok(()),
    }
}

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &RunId) -> Result<Run> {
    let select = concat!(
        "SELECT r.* FROM runs r JOIN sandboxes s ON s.owner_id = r.environment_id WHERE r.id = $1 AND",
        in_scope!(2, 3)
    );
    let row: Option<Row> = sqlx::query_as(select)
        .bind(id)
        .bind(&scope.account_id)
        .bind(&scope.within)
        .fetch_optional(db)
        .await?;
    Ok(row.ok_or(Failure::not_found("Run"))?.into())
}

pub async fn list(pool: &PgPool, environment: &EnvironmentId, window: Window) -> Result<Page<Run>> {
    let select = "SELECT * FROM runs WHERE seq < $1 AND environment_id = $3 ORDER BY seq DESC LIMIT $2";
    let rows = window.query(select).bind(environment).fetch_all(pool).await?;
    Ok(window.page(rows, |row: &Row| row.seq).map(Run::from))
}
