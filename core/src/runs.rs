//! Runs: an Environment's commands, each followed by a diff and a checkpoint.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::checkpoints::{Checkpoint, CheckpointStatus};
use crate::commands::{ExecStatus, Execution, Output};
use crate::failure::Failure;
use crate::id::{AccountId, CheckpointId, EnvironmentId, JobId, RunId};
use crate::jobs::{self, Job};
use crate::page::{Page, Window};

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub id: RunId,
    pub job_id: JobId,
    pub environment_id: EnvironmentId,
    pub session_id: Option<String>,
    pub command: String,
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
    /// Whether more files changed than are listed.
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
    command: String,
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
            session_id: None,
            command: row.command,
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

pub async fn create(
    db: &mut PgConnection,
    id: &RunId,
    environment: &EnvironmentId,
    job: &JobId,
    command: &str,
) -> Result<()> {
    let insert = "INSERT INTO runs (id, environment_id, job_id, command) VALUES ($1, $2, $3, $4)";
    sqlx::query(insert).bind(id).bind(environment).bind(job).bind(command).execute(db).await?;
    Ok(())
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
    diff: Option<&Diff>,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    let row: Option<Row> = sqlx::query_as(
        "UPDATE runs SET status = $2, exit_code = $3, output = $4, truncated = $5, error = $6, diff = $7,
             checkpoint_id = $8, revision = $9, finished_at = now()
         WHERE id = $1 AND finished_at IS NULL RETURNING *",
    )
    .bind(id)
    .bind(execution.status)
    .bind(execution.exit_code)
    .bind(&execution.output.bytes)
    .bind(execution.output.truncated)
    .bind(execution.error.as_ref().map(Json))
    .bind(diff.map(Json))
    .bind(checkpoint.map(|checkpoint| &checkpoint.id))
    .bind(checkpoint.map(|checkpoint| checkpoint.revision))
    .fetch_optional(&mut *db)
    .await?;
    match row {
        Some(row) => jobs::end(db, job, execution.ending(202, &Run::from(row))?).await,
        None => Ok(()),
    }
}

pub async fn get(db: &mut PgConnection, account: &AccountId, id: &RunId) -> Result<Run> {
    let select = "SELECT r.* FROM runs r JOIN environments e ON e.id = r.environment_id
                  WHERE r.id = $1 AND e.account_id = $2";
    let row: Option<Row> = sqlx::query_as(select).bind(id).bind(account).fetch_optional(db).await?;
    Ok(row.ok_or(Failure::not_found("Run"))?.into())
}

pub async fn list(pool: &PgPool, environment: &EnvironmentId, window: Window) -> Result<Page<Run>> {
    let select = "SELECT * FROM runs WHERE environment_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3";
    let rows = sqlx::query_as(select)
        .bind(environment)
        .bind(window.before)
        .bind(window.rows())
        .fetch_all(pool)
        .await?;
    Ok(window.page(rows, |row: &Row| row.seq).map(Run::from))
}
