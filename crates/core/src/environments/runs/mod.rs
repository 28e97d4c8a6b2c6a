//! Runs: an Environment's commands, each followed by a diff and a checkpoint.

pub mod expiry;
mod handover;
mod records;
pub mod results;
pub mod streams;

use anyhow::Result;
use berm_types::checkpoints::{Checkpoint, CheckpointStatus};
use berm_types::failure::Failure;
use berm_types::id::{CheckpointId, EnvironmentId, JobId, RunId, SessionId};
use berm_types::runs::{Diff, ExecStatus, Run, RunCheckpoint};
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

pub use self::handover::{Handover, RecorderState};
pub use self::records::{RECORD_LIMIT, Record, RecordAddress, RecordKind, output, patch, save_output};
use crate::db::page::{Page, RowSize, Window};
use crate::db::root_key::{RootKey, SecretValues};
use crate::engine::executions::{Execution, Output};
use crate::engine::scope::Scope;

struct Row {
    id: RunId,
    job_id: JobId,
    environment_id: EnvironmentId,
    session_id: Option<SessionId>,
    command: Option<String>,
    prompt: Option<String>,
    status: ExecStatus,
    exit_code: Option<i32>,
    output: Vec<u8>,
    truncated: bool,
    output_incomplete: bool,
    separate_streams: bool,
    diff: Option<Diff>,
    checkpoint_id: Option<CheckpointId>,
    skipped_checkpoint: bool,
    revision: Option<i64>,
    error: Option<Failure>,
    created_at: DateTime<Utc>,
    started_at: Option<DateTime<Utc>>,
    finished_at: Option<DateTime<Utc>>,
}

impl From<Row> for Run {
    fn from(row: Row) -> Self {
        let has_ended = row.finished_at.is_some();
        // While the Run goes on, its row has only the output that was saved so far.
        let output = if has_ended {
            Output { bytes: row.output, truncated: row.truncated }
        } else {
            Output::default()
        };
        let output_incomplete = has_ended && row.output_incomplete;
        let checkpoint = RunCheckpoint {
            status: match row.skipped_checkpoint {
                true => CheckpointStatus::Skipped,
                false => CheckpointStatus::of(row.checkpoint_id.as_ref(), has_ended),
            },
            snapshot_id: row.checkpoint_id,
        };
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
            separate_streams: row.separate_streams,
            diff: row.diff,
            checkpoint,
            revision: row.revision,
            error: row.error,
            created_at: row.created_at,
            started_at: row.started_at,
            finished_at: row.finished_at,
        }
    }
}

/// A query for the Runs `r` that meet a condition.
macro_rules! select_runs {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            Row,
            "SELECT id, job_id, environment_id, session_id, command, prompt, status, exit_code, output, truncated,
                output_incomplete, separate_streams, diff, checkpoint_id, revision, error, created_at, started_at,
                finished_at, skipped_checkpoint
            FROM runs r WHERE " + $condition,
            $($argument),+
        )
        .map(Run::from)
    };
}

pub struct NewRun<'a> {
    pub id: &'a RunId,
    pub environment: &'a EnvironmentId,
    pub job: &'a JobId,
    pub session: Option<&'a SessionId>,
    pub command: Option<&'a str>,
    pub prompt: Option<&'a str>,
    pub stdin: Option<&'a str>,
    pub secret_env: Option<&'a SecretValues>,
    pub separate_streams: bool,
    /// See [`results`].
    pub outlives_environment: bool,
}

pub(crate) async fn create(db: &mut PgConnection, key: &RootKey, run: NewRun<'_>) -> Result<()> {
    let sealed_env = run.secret_env.map(|values| key.seal(run.id.as_str(), values)).transpose()?;
    sqlx::query!(
        "INSERT INTO runs (id, environment_id, job_id, session_id, command, prompt, stdin, secret_env, separate_streams,
            outlives_environment)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        run.id.as_str(),
        run.environment.as_str(),
        run.job.as_str(),
        run.session as _,
        run.command,
        run.prompt,
        run.stdin,
        sealed_env,
        run.separate_streams,
        run.outlives_environment
    )
    .execute(db)
    .await?;
    Ok(())
}

/// A Run's inputs, apart from the script in its job.
pub struct Inputs {
    pub session: Option<SessionId>,
    /// The prompt, or the text for a command.
    pub stdin: Option<String>,
    pub secret_env: SecretValues,
    pub separate_streams: bool,
    /// Set if the Run has begun already, and was parked to be moved.
    pub handover: Option<Handover>,
}

pub async fn inputs(db: &mut PgConnection, key: &RootKey, id: &RunId) -> Result<Inputs> {
    let row = sqlx::query!(
        "SELECT session_id, coalesce(prompt, stdin) AS stdin, secret_env, separate_streams, handover FROM runs WHERE id = $1",
        id.as_str()
    )
    .fetch_one(db)
    .await?;
    let secret_env = match row.secret_env {
        Some(sealed) => key.unseal(id.as_str(), &sealed)?,
        None => SecretValues::new(),
    };
    Ok(Inputs {
        session: row.session_id,
        stdin: row.stdin,
        secret_env,
        separate_streams: row.separate_streams,
        handover: row.handover.map(|sealed| key.unseal(id.as_str(), &sealed)).transpose()?,
    })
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
pub(crate) async fn mark_running(db: &mut PgConnection, id: &RunId) -> Result<()> {
    sqlx::query!(
        "UPDATE runs SET status = 'running', started_at = coalesce(started_at, now()), output_incomplete = true WHERE id = $1",
        id.as_str()
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Ends a Run, with the output that was last saved. Returns false if the Run had ended already.
pub(crate) async fn finish(
    db: &mut PgConnection,
    id: &RunId,
    execution: &Execution,
    changes: &Changes,
    checkpoint: Option<&Checkpoint>,
) -> Result<bool> {
    let finished = sqlx::query!(
        "WITH finished AS (
            UPDATE runs SET status = $2, exit_code = $3, error = $4, diff = $5::jsonb,
                diff_bytes = coalesce(octet_length($5::jsonb::text), 0), checkpoint_id = $6, revision = $7,
                patch = $8, patch_bytes = $9, patch_error = $10, stored_bytes = stored_bytes + $11,
                secret_env = NULL, stdin = NULL, handover = NULL, finished_at = now()
            WHERE id = $1 AND finished_at IS NULL RETURNING environment_id, stored_bytes
        ), counted AS (
            UPDATE sandboxes SET run_bytes = run_bytes + f.stored_bytes, meter_at = now() FROM finished f
            WHERE owner_id = f.environment_id AND f.stored_bytes > 0
        )
        SELECT FROM finished",
        id.as_str(),
        execution.status.as_str(),
        execution.exit_code,
        execution.error as _,
        changes.diff as _,
        checkpoint.map(|checkpoint| checkpoint.id.as_str()),
        checkpoint.map(|checkpoint| checkpoint.revision),
        changes.patch.head,
        changes.patch.bytes,
        changes.patch_error,
        changes.patch.stored_bytes
    );
    Ok(finished.fetch_optional(db).await?.is_some())
}

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &RunId) -> Result<Run> {
    let query = select_runs!(
        "id = $1 AND EXISTS (SELECT FROM sandboxes s WHERE s.owner_id = r.environment_id AND in_scope(s, $2, $3))",
        id.as_str(),
        scope.account_id.as_str(),
        scope.within
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("Run"))?)
}

/// The Runs with these ids that still exist, newest first. The caller must have checked the token's scope.
pub async fn with_ids(pool: &PgPool, ids: &[String]) -> Result<Vec<Run>> {
    Ok(select_runs!("id = ANY ($1) ORDER BY seq DESC", ids).fetch_all(pool).await?)
}

pub async fn list(pool: &PgPool, environment: &EnvironmentId, window: Window) -> Result<Page<Run>> {
    let sizes = sqlx::query_as!(
        RowSize,
        r#"SELECT id, seq,
            diff_bytes + octet_length(output) + coalesce(octet_length(command), octet_length(prompt), 0) AS "bytes!"
        FROM runs WHERE environment_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3"#,
        environment.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    let Page { items: ids, next } = window.page_of_ids(sizes.fetch_all(pool).await?);
    Ok(Page { items: with_ids(pool, &ids).await?, next })
}
