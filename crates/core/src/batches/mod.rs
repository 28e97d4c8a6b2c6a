//! The rows of batches. [`crate::workflows::batches`] turns their tasks into forks and Runs.
//!
//! Whatever changes a batch or its tasks locks the batch's row first, and any sandbox after that.

pub mod bases;
pub mod reading;
pub mod tasks;

use anyhow::{Result, ensure};
use berm_types::batches::{BatchOptions, Recipe};
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, BatchId, EnvironmentId, ProjectId};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use crate::db::root_key::{RootKey, SecretValues};
use crate::db::tasks as apalis;
use crate::engine::jobs::FINISHED_CHANNEL;
use crate::engine::sandboxes::Sandbox;
use crate::engine::scope::Scope;

pub const QUEUE: &str = "batches";
const MAX_ACTIVE_PER_ACCOUNT: i64 = 100;

/// The payload of the apalis task that advances a batch for a while.
#[derive(Debug, Serialize, Deserialize)]
pub struct Round {
    pub batch: BatchId,
    pub number: i32,
}

/// A batch whose row this transaction has locked.
pub struct LockedBatch {
    pub id: BatchId,
    pub account_id: AccountId,
    pub project_id: Option<ProjectId>,
    pub base_id: EnvironmentId,
    pub recipe: Json<Recipe>,
    pub parallel: i32,
    pub keep: bool,
    pub timeout_seconds: i32,
    pub lend_credentials: bool,
    pub retry_interrupted: bool,
    secret_names: Vec<String>,
    secret_env: Option<Vec<u8>>,
    pub paused: bool,
    pub round: i32,
    pub is_finished: bool,
}

impl LockedBatch {
    pub fn scope(&self) -> Scope {
        Scope::of(&self.account_id)
    }

    /// Fails if the batch had secret variables, and they were erased when it last finished.
    pub fn secret_env(&self, key: &RootKey) -> Result<Option<SecretValues>> {
        let message = "The batch's secret variables were erased when it finished. Give them again, with \
            `berm batch --secret-env` or as `secretEnv`.";
        ensure!(self.secret_env.is_some() || self.secret_names.is_empty(), Failure::invalid(message));
        self.secret_env.as_ref().map(|sealed| key.unseal(self.id.as_str(), sealed)).transpose()
    }
}

/// A query that locks the batch that meets a condition.
macro_rules! lock_batch {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            LockedBatch,
            r#"SELECT id, account_id, project_id, base_id, recipe, parallel, keep, timeout_seconds, lend_credentials,
                retry_interrupted, secret_names, secret_env, paused, round, finished_at IS NOT NULL AS "is_finished!"
            FROM batches WHERE "# + $condition + " FOR NO KEY UPDATE",
            $($argument),+
        )
    };
}

/// The batch belongs to the Project of its base.
pub async fn create(
    db: &mut PgConnection,
    id: &BatchId,
    name: Option<&str>,
    base: &Sandbox,
    recipe: &Recipe,
) -> Result<LockedBatch> {
    let active = sqlx::query_scalar!(
        r#"SELECT count(*) AS "count!" FROM batches WHERE account_id = $1 AND finished_at IS NULL AND NOT paused"#,
        base.account_id.as_str()
    );
    let message =
        format!("The account has {MAX_ACTIVE_PER_ACCOUNT} running batches. Wait for one, or cancel one.");
    ensure!(
        active.fetch_one(&mut *db).await? < MAX_ACTIVE_PER_ACCOUNT,
        Failure::new(Code::LimitReached, message)
    );
    sqlx::query!(
        "INSERT INTO batches (id, account_id, project_id, name, base_id, recipe) VALUES ($1, $2, $3, $4, $5, $6)",
        id.as_str(),
        base.account_id.as_str(),
        base.spec.project_id as _,
        name,
        base.owner_id,
        Json(recipe) as _
    )
    .execute(&mut *db)
    .await?;
    find_and_lock(db, &Scope::of(&base.account_id), id).await
}

pub async fn find_and_lock(db: &mut PgConnection, scope: &Scope, id: &BatchId) -> Result<LockedBatch> {
    let query = lock_batch!(
        "id = $1 AND account_id = $2 AND ($3::text IS NULL OR project_id = $3)",
        id.as_str(),
        scope.account_id.as_str(),
        scope.within
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("batch"))?)
}

/// Returns `None` if the batch is deleted, or a later round has begun.
pub async fn lock_for_round(db: &mut PgConnection, round: &Round) -> Result<Option<LockedBatch>> {
    Ok(lock_batch!("id = $1 AND round = $2", round.batch.as_str(), round.number).fetch_optional(db).await?)
}

/// Queues the task that advances the batch from now on. Any earlier task ends at its next step.
pub async fn begin_round(db: &mut PgConnection, batch: &LockedBatch) -> Result<()> {
    let round = Round { batch: batch.id.clone(), number: batch.round + 1 };
    sqlx::query!("UPDATE batches SET round = $2 WHERE id = $1", batch.id.as_str(), round.number)
        .execute(&mut *db)
        .await?;
    apalis::push(db, QUEUE, &[round], None).await
}

/// Wakes whatever waits for the batch in any API process, once the transaction commits.
pub async fn notify(db: &mut PgConnection, id: &BatchId) -> Result<()> {
    sqlx::query!("SELECT pg_notify($1, $2)", FINISHED_CHANNEL, id.as_str()).execute(db).await?;
    Ok(())
}

/// A finished batch takes only the names of secret variables.
pub async fn set_options(
    db: &mut PgConnection,
    key: &RootKey,
    batch: &LockedBatch,
    options: &BatchOptions,
) -> Result<()> {
    let secrets = options.secret_env.as_ref();
    let secret_names: Option<Vec<_>> = secrets.map(|values| values.keys().cloned().collect());
    let sealed = secrets.map(|values| key.seal(batch.id.as_str(), values)).transpose()?;
    sqlx::query!(
        "UPDATE batches SET parallel = coalesce($2, parallel), keep = coalesce($3, keep),
            timeout_seconds = coalesce($4, timeout_seconds), lend_credentials = coalesce($5, lend_credentials),
            retry_interrupted = coalesce($6, retry_interrupted), secret_names = coalesce($7, secret_names),
            secret_env = CASE WHEN finished_at IS NULL THEN coalesce($8, secret_env) END,
            paused = coalesce($9, paused), error = CASE WHEN $9 IS NULL THEN error END
        WHERE id = $1",
        batch.id.as_str(),
        options.parallel,
        options.keep,
        options.timeout_seconds,
        options.lend_credentials,
        options.retry_interrupted,
        secret_names.as_deref(),
        sealed,
        options.paused
    )
    .execute(db)
    .await?;
    Ok(())
}

pub(crate) async fn pause_with_error(
    db: &mut PgConnection,
    batch: &LockedBatch,
    error: &Failure,
) -> Result<()> {
    sqlx::query!("UPDATE batches SET paused = true, error = $2 WHERE id = $1", batch.id.as_str(), error as _)
        .execute(&mut *db)
        .await?;
    notify(db, &batch.id).await
}

/// For a database that was restored from a backup, in which a task may be queued that has run since.
pub(crate) async fn pause_all(pool: &PgPool, error: &Failure) -> Result<()> {
    sqlx::query!("UPDATE batches SET paused = true, error = $1 WHERE finished_at IS NULL", error as _)
        .execute(pool)
        .await?;
    Ok(())
}

pub(crate) async fn mark_finished(db: &mut PgConnection, batch: &LockedBatch) -> Result<()> {
    sqlx::query!(
        "UPDATE batches SET finished_at = now(), secret_env = NULL, error = NULL WHERE id = $1",
        batch.id.as_str()
    )
    .execute(&mut *db)
    .await?;
    notify(db, &batch.id).await
}

/// Call when a task has been queued.
pub(crate) async fn reopen(db: &mut PgConnection, batch: &LockedBatch) -> Result<()> {
    sqlx::query!("UPDATE batches SET finished_at = NULL WHERE id = $1", batch.id.as_str())
        .execute(db)
        .await?;
    Ok(())
}

pub(crate) async fn delete(db: &mut PgConnection, batch: &LockedBatch) -> Result<()> {
    sqlx::query!("DELETE FROM batches WHERE id = $1", batch.id.as_str()).execute(&mut *db).await?;
    notify(db, &batch.id).await
}
