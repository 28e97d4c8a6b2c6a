//! Runs as the results of a batch's tasks. Such a Run outlives its Environment until it is released. Its records
//! stay in the store under its deleted sandbox, whose row goes on counting them.

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{JobId, RunId};
use berm_types::runs::ExecStatus;
use chrono::{DateTime, Utc};
use sqlx::PgConnection;

use crate::engine::sandboxes::Sandbox;

#[derive(Debug)]
pub(crate) struct Summary {
    pub status: ExecStatus,
    pub exit_code: Option<i32>,
    pub changed_files: Option<i32>,
    pub collected_files: Option<i32>,
    pub error: Option<Failure>,
    /// Why the patch, the output or the collected files could not be stored.
    pub loss: Option<String>,
    pub started_at: Option<DateTime<Utc>>,
}

/// What a worker records beside the end of a task's Run.
#[derive(Default)]
pub struct TaskResults {
    pub collected_files: Option<i32>,
    pub collected_bytes: i64,
    pub loss: Option<String>,
    pub skips_checkpoint: bool,
}

/// Call before the Run is ended, and after its output is saved.
pub async fn save(db: &mut PgConnection, id: &RunId, results: &TaskResults) -> Result<()> {
    sqlx::query!(
        "UPDATE runs SET collected_files = $2, stored_bytes = stored_bytes + $3, loss = $4, skipped_checkpoint = $5
        WHERE id = $1 AND finished_at IS NULL",
        id.as_str(),
        results.collected_files,
        results.collected_bytes,
        results.loss,
        results.skips_checkpoint
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Returns `None` if the Run has expired.
pub(crate) async fn summary(db: &mut PgConnection, id: &RunId) -> Result<Option<Summary>> {
    let query = sqlx::query_as!(
        Summary,
        "SELECT status, exit_code, jsonb_array_length(diff -> 'files') AS changed_files, collected_files, error, loss,
            started_at
        FROM runs WHERE id = $1",
        id.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

pub(crate) async fn unfinished_job(db: &mut PgConnection, id: &RunId) -> Result<Option<JobId>> {
    let query =
        sqlx::query_scalar!("SELECT job_id FROM runs WHERE id = $1 AND finished_at IS NULL", id.as_str());
    Ok(query.fetch_optional(db).await?)
}

/// Call once an Environment's sandbox is marked as deleted. Deletes its other Runs, and keeps the store from being
/// purged of any that outlive it.
pub(crate) async fn keep_only_results(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "WITH deleted AS (DELETE FROM runs WHERE environment_id = $1 AND NOT outlives_environment)
        UPDATE sandboxes SET purging = false, run_bytes = kept.bytes
        FROM (
            SELECT sum(stored_bytes) AS bytes FROM runs WHERE environment_id = $1 AND outlives_environment
            HAVING count(*) > 0
        ) kept
        WHERE owner_id = $1",
        sandbox.owner_id
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Deletes the results in those of the Environments that are deleted. In the others, they become ordinary Runs.
pub(crate) async fn release(db: &mut PgConnection, environments: &[String]) -> Result<()> {
    // The locks keep an Environment from being deleted while the next statement runs.
    sqlx::query!(
        "SELECT FROM sandboxes WHERE owner_id = ANY ($1) ORDER BY id FOR NO KEY UPDATE",
        environments
    )
    .execute(&mut *db)
    .await?;
    sqlx::query!(
        "WITH purged AS (
            UPDATE sandboxes SET purging = true, run_bytes = 0 WHERE owner_id = ANY ($1) AND deleted_at IS NOT NULL
            RETURNING owner_id
        ), deleted AS (
            DELETE FROM runs WHERE environment_id IN (SELECT owner_id FROM purged)
        )
        UPDATE runs SET outlives_environment = false
        WHERE environment_id IN (SELECT id FROM environments WHERE id = ANY ($1))",
        environments
    )
    .execute(db)
    .await?;
    Ok(())
}
