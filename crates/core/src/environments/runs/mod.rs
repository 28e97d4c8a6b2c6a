//! Runs: an Environment's commands, each followed by a diff and a checkpoint.

mod records;

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

pub use self::records::{RECORD_LIMIT, Record, RecordKind, record, save_output};
use crate::accounts::Scope;
use crate::apps::commands::{ExecStatus, Execution, Output};
use crate::apps::secrets::Values;
use crate::db::master_key::MasterKey;
use crate::db::page::{Page, Window};
use crate::engine::checkpoints::{Checkpoint, CheckpointStatus};
use crate::engine::jobs::{self, Job};
use crate::failure::Failure;
use crate::id::{CheckpointId, EnvironmentId, JobId, RunId, SessionId};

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
    /// Whether the Run printed more than `output` has, or may have.
    pub truncated: bool,
    /// Whether `/output` lacks the end too: it was over 64 MiB, could not be stored, or the worker died.
    pub output_incomplete: bool,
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
    output_incomplete: bool,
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
        let has_ended = row.finished_at.is_some();
        let status = CheckpointStatus::of(&row.checkpoint_id, has_ended);
        let output = if has_ended { row.output } else { Output::default() };
        let output_incomplete = has_ended && row.output_incomplete;
        Self {
            id: row.id,
            job_id: row.job_id,
            environment_id: row.environment_id,
            session_id: row.session_id,
            command: row.command,
            prompt: row.prompt,
            status: row.status,
            exit_code: row.exit_code,
            output: output.text(),
            truncated: output.truncated || output_incomplete,
            output_incomplete,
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

/// The columns of the [`Row`] `r`.
macro_rules! columns {
    () => {
        "r.id, r.seq, r.job_id, r.environment_id, r.session_id, r.command, r.prompt, r.status, r.exit_code, r.output,
         r.truncated, r.output_incomplete, r.diff, r.checkpoint_id, r.revision, r.error, r.created_at, r.started_at, r.finished_at"
    };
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

/// What a Run has changed.
#[derive(Default)]
pub struct Changes {
    pub diff: Option<Diff>,
    pub patch: Record,
    /// Why there is no patch, though the changes are listed.
    pub patch_error: Option<String>,
}

/// The output counts as incomplete until the worker has saved its end.
pub(crate) async fn begin(db: &mut PgConnection, id: &RunId) -> Result<()> {
    sqlx::query(
        "UPDATE runs SET status = 'running', started_at = now(), output_incomplete = true WHERE id = $1",
    )
    .bind(id)
    .execute(db)
    .await?;
    Ok(())
}

/// Ends a Run and its job, with the output that was last saved. Does nothing to one that has ended already.
pub async fn settle(
    db: &mut PgConnection,
    job: &Job,
    id: &RunId,
    execution: &Execution,
    changes: &Changes,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    let row: Option<Row> = sqlx::query_as(concat!(
        "UPDATE runs r SET status = $2, exit_code = $3, error = $4, diff = $5,
             diff_bytes = coalesce(octet_length($5::text), 0), checkpoint_id = $6, revision = $7,
             patch = $8, patch_bytes = $9, patch_error = $10, secret_env = NULL, finished_at = now()
         WHERE id = $1 AND finished_at IS NULL RETURNING ",
        columns!()
    ))
    .bind(id)
    .bind(execution.status)
    .bind(execution.exit_code)
    .bind(execution.error.as_ref().map(Json))
    .bind(changes.diff.as_ref().map(Json))
    .bind(checkpoint.map(|checkpoint| &checkpoint.id))
    .bind(checkpoint.map(|checkpoint| checkpoint.revision))
    .bind(&changes.patch.head)
    .bind(changes.patch.bytes)
    .bind(&changes.patch_error)
    .fetch_optional(&mut *db)
    .await?;
    match row {
        Some(row) => jobs::end(db, job, execution.ending(202, &Run::from(row))?).await,
        None => Ok(()),
    }
}

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &RunId) -> Result<Run> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM runs r JOIN sandboxes s ON s.owner_id = r.environment_id WHERE r.id = $1 AND",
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
    macro_rules! select {
        ($columns:expr) => {
            concat!(
                "SELECT ",
                $columns,
                " FROM runs r WHERE seq < $1 AND environment_id = $3 ORDER BY seq DESC LIMIT $2"
            )
        };
    }
    let sizes = select!(
        "diff_bytes + octet_length(output) + coalesce(octet_length(command), octet_length(prompt), 0)"
    );
    let window = window.fit(&window.query(sizes).bind(environment).fetch_all(pool).await?);
    let rows = window.query(select!(columns!())).bind(environment).fetch_all(pool).await?;
    Ok(window.page(rows, |row: &Row| row.seq).map(Run::from))
}
