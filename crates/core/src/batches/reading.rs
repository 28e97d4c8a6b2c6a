//! Batches and their tasks as clients see them.

use anyhow::Result;
use berm_types::batches::{Batch, BatchOptions, BatchStatus, Task, TaskCounts, TaskStatus};
use berm_types::failure::Failure;
use berm_types::id::{BatchId, CheckpointId};
use sqlx::PgPool;
use sqlx::types::Json;

use crate::db::page::{Page, RowSize, Window};
use crate::engine::scope::Scope;

/// Whether the batch may still end a task without a client's help. Unlike [`get`], this counts no tasks.
pub async fn is_under_way(pool: &PgPool, scope: &Scope, id: &BatchId) -> Result<bool> {
    let query = sqlx::query_scalar!(
        r#"SELECT finished_at IS NULL
            AND (NOT paused OR EXISTS (SELECT FROM batch_tasks WHERE batch_id = $1 AND status = 'running')) AS "is_under_way!"
        FROM batches WHERE id = $1 AND account_id = $2 AND ($3::text IS NULL OR project_id = $3)"#,
        id.as_str(),
        scope.account_id.as_str(),
        scope.within
    );
    Ok(query.fetch_optional(pool).await?.ok_or(Failure::not_found("batch"))?)
}

pub async fn get(pool: &PgPool, scope: &Scope, id: &BatchId) -> Result<Batch> {
    Ok(with_ids(pool, scope, &[id.to_string()]).await?.pop().ok_or(Failure::not_found("batch"))?)
}

/// `search` finds text in a name or an id.
pub async fn list(pool: &PgPool, scope: &Scope, search: Option<&str>, window: Window) -> Result<Page<Batch>> {
    let sizes = sqlx::query_as!(
        RowSize,
        r#"SELECT id, seq, octet_length(recipe::text)::bigint AS "bytes!" FROM batches
        WHERE account_id = $1 AND ($2::text IS NULL OR project_id = $2)
            AND ($5::text IS NULL OR strpos(lower(concat_ws(' ', name, id)), lower($5)) > 0)
            AND seq < $3 ORDER BY seq DESC LIMIT $4"#,
        scope.account_id.as_str(),
        scope.within,
        window.before,
        window.rows_to_fetch(),
        search
    );
    let Page { items: ids, next } = window.page_of_ids(sizes.fetch_all(pool).await?);
    Ok(Page { items: with_ids(pool, scope, &ids).await?, next })
}

async fn with_ids(pool: &PgPool, scope: &Scope, ids: &[String]) -> Result<Vec<Batch>> {
    let query = sqlx::query!(
        r#"SELECT id, name, base_id, project_id, recipe, parallel, keep, timeout_seconds, lend_credentials,
            retry_interrupted, paused, error, created_at, finished_at,
            (SELECT checkpoint_id FROM batch_bases WHERE batch_id = b.id AND environment_id = base_id)
                AS "checkpoint_id: CheckpointId",
            (
                SELECT jsonb_object_agg(status, count)
                FROM (SELECT status, count(*) FROM batch_tasks WHERE batch_id = b.id GROUP BY status) counted
            ) AS "counts: Json<TaskCounts>"
        FROM batches b WHERE id = ANY ($1) AND account_id = $2 AND ($3::text IS NULL OR project_id = $3)
        ORDER BY seq DESC"#,
        ids,
        scope.account_id.as_str(),
        scope.within
    )
    .map(|row| Batch {
        id: row.id,
        name: row.name,
        status: match row.finished_at {
            Some(_) => BatchStatus::Finished,
            None if row.paused => BatchStatus::Paused,
            None => BatchStatus::Running,
        },
        base: row.base_id,
        snapshot_id: row.checkpoint_id,
        project_id: row.project_id,
        recipe: row.recipe.0,
        options: BatchOptions {
            parallel: Some(row.parallel),
            keep: Some(row.keep),
            timeout_seconds: Some(row.timeout_seconds),
            lend_credentials: Some(row.lend_credentials),
            retry_interrupted: Some(row.retry_interrupted),
            secret_env: None,
            paused: Some(row.paused),
        },
        tasks: row.counts.map(|counts| counts.0).unwrap_or_default(),
        error: row.error,
        created_at: row.created_at,
        finished_at: row.finished_at,
    });
    Ok(query.fetch_all(pool).await?)
}

/// A query for the tasks of the batch `$1` that meet a condition. The caller must have checked the token's scope.
macro_rules! select_tasks {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            Task,
            "SELECT number, id, title, base_id AS base, status, attempt, environment_id, kept, run_id, exit_code,
                check_run_id, check_exit_code, changed_files, collected_files, error, finish_seq, started_at, finished_at
            FROM batch_tasks WHERE batch_id = $1 AND " + $condition,
            $($argument),+
        )
    };
}

pub async fn task(pool: &PgPool, batch: &BatchId, number: i32) -> Result<Task> {
    let query = select_tasks!("number = $2", batch.as_str(), number);
    Ok(query.fetch_optional(pool).await?.ok_or(Failure::not_found("task in this batch"))?)
}

/// In the order of their numbers. The cursor is the negated number, so that it falls as in other lists.
pub async fn tasks(
    pool: &PgPool,
    batch: &BatchId,
    status: Option<TaskStatus>,
    search: Option<&str>,
    window: Window,
) -> Result<Page<Task>> {
    let query = select_tasks!(
        "($2::text IS NULL OR status = $2)
            AND ($5::text IS NULL OR strpos(lower(concat_ws(' ', id, title)), lower($5)) > 0)
            AND number > $3::bigint ORDER BY number LIMIT $4",
        batch.as_str(),
        status.map(TaskStatus::as_str),
        window.before.saturating_neg(),
        window.rows_to_fetch(),
        search
    );
    Ok(window.page(query.fetch_all(pool).await?, |task| -i64::from(task.number)))
}

/// The first tasks that have ended after the task whose `finish_seq` is `after`, in that order.
pub async fn tasks_finished_after(
    pool: &PgPool,
    batch: &BatchId,
    after: i64,
    limit: u32,
) -> Result<Vec<Task>> {
    let query = select_tasks!(
        "finish_seq > $2 ORDER BY finish_seq LIMIT $3",
        batch.as_str(),
        after,
        i64::from(limit)
    );
    Ok(query.fetch_all(pool).await?)
}
