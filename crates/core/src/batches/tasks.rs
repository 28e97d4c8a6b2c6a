//! A batch's tasks, from `queued` to their end. A task's row describes its latest attempt.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use berm_types::batches::{MAX_TASKS, NewTask, TaskStatus};
use berm_types::failure::{Code, Failure};
use berm_types::id::{BatchId, EnvironmentId, RunId};
use chrono::{DateTime, Utc};
use sqlx::PgConnection;
use sqlx::types::Json;

use super::LockedBatch;

/// Queues the tasks. The `base` of each must be a checked id, if it is set.
pub(crate) async fn add(db: &mut PgConnection, batch: &LockedBatch, tasks: &[NewTask]) -> Result<()> {
    let existing = sqlx::query!(
        r#"SELECT count(*) AS "count!", coalesce(max(number), 0) AS "highest!" FROM batch_tasks WHERE batch_id = $1"#,
        batch.id.as_str()
    );
    let existing = existing.fetch_one(&mut *db).await?;
    let too_many = Failure::new(Code::LimitReached, format!("A batch has at most {MAX_TASKS} tasks."));
    ensure!(usize::try_from(existing.count)? + tasks.len() <= MAX_TASKS, too_many);

    let mut highest = existing.highest;
    let mut numbers = Vec::new();
    for task in tasks {
        let number = task.number.unwrap_or(highest + 1);
        highest = highest.max(number);
        numbers.push(number);
    }
    let added = sqlx::query_scalar!(
        "INSERT INTO batch_tasks (batch_id, number, id, base_id, title, spec)
        SELECT $1, number, spec ->> 'id', coalesce(spec ->> 'base', $2),
            left(coalesce(spec ->> 'command', spec ->> 'prompt', spec #>> '{env,TASK}', ''), 200), spec
        FROM unnest($3::int[], $4::jsonb[]) AS new (number, spec)
        ON CONFLICT DO NOTHING RETURNING number",
        batch.id.as_str(),
        batch.base_id.as_str(),
        &numbers,
        &tasks.iter().map(serde_json::to_value).collect::<Result<Vec<_>, _>>()?
    );
    let mut added: HashSet<i32> = added.fetch_all(db).await?.into_iter().collect();
    if let Some(index) = numbers.iter().position(|number| !added.remove(number)) {
        bail!(Failure::new(
            Code::NameTaken,
            format!("`tasks[{index}]` has the id or the number of another task.")
        ));
    }
    Ok(())
}

pub(crate) struct QueuedTask {
    pub number: i32,
    pub base_id: EnvironmentId,
    pub spec: Json<NewTask>,
}

pub(crate) async fn first_queued(db: &mut PgConnection, batch: &BatchId) -> Result<Option<QueuedTask>> {
    let query = sqlx::query_as!(
        QueuedTask,
        "SELECT number, base_id, spec FROM batch_tasks WHERE batch_id = $1 AND status = 'queued' ORDER BY number LIMIT 1",
        batch.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

pub(crate) async fn any_exist(db: &mut PgConnection, batch: &BatchId) -> Result<bool> {
    let query = sqlx::query!("SELECT FROM batch_tasks WHERE batch_id = $1 LIMIT 1", batch.as_str());
    Ok(query.fetch_optional(db).await?.is_some())
}

/// The fork and the Runs of one attempt at a task.
pub(crate) struct Attempt {
    pub number: i32,
    pub environment_id: EnvironmentId,
    pub run_id: RunId,
    pub check_run_id: Option<RunId>,
}

pub(crate) struct RunningTask {
    pub attempt: Attempt,
    pub automatic_retries: i32,
    pub have_runs_ended: bool,
}

pub(crate) async fn running(db: &mut PgConnection, batch: &BatchId) -> Result<Vec<RunningTask>> {
    let query = sqlx::query!(
        r#"SELECT number, environment_id AS "environment_id!", run_id AS "run_id!", check_run_id, automatic_retries,
            (SELECT count(*) FROM runs WHERE id IN (t.run_id, t.check_run_id) AND finished_at IS NULL) = 0
                AS "have_runs_ended!"
        FROM batch_tasks t WHERE batch_id = $1 AND status = 'running'"#,
        batch.as_str()
    )
    .map(|row| RunningTask {
        attempt: Attempt {
            number: row.number,
            environment_id: row.environment_id,
            run_id: row.run_id,
            check_run_id: row.check_run_id,
        },
        automatic_retries: row.automatic_retries,
        have_runs_ended: row.have_runs_ended,
    });
    Ok(query.fetch_all(db).await?)
}

pub(crate) async fn mark_running(db: &mut PgConnection, batch: &BatchId, attempt: &Attempt) -> Result<()> {
    sqlx::query!(
        "UPDATE batch_tasks SET status = 'running', environment_id = $3, run_id = $4, check_run_id = $5, started_at = now()
        WHERE batch_id = $1 AND number = $2",
        batch.as_str(),
        attempt.number,
        attempt.environment_id.as_str(),
        attempt.run_id.as_str(),
        attempt.check_run_id as _
    )
    .execute(db)
    .await?;
    Ok(())
}

/// How an attempt at a task has ended.
#[derive(Debug)]
pub(crate) struct Ending {
    pub status: TaskStatus,
    pub exit_code: Option<i32>,
    pub check_exit_code: Option<i32>,
    pub changed_files: Option<i32>,
    pub collected_files: Option<i32>,
    pub kept: bool,
    pub error: Option<Failure>,
    pub started_at: Option<DateTime<Utc>>,
}

impl Ending {
    pub fn without_run(status: TaskStatus, error: Option<Failure>) -> Self {
        Self {
            status,
            error,
            exit_code: None,
            check_exit_code: None,
            changed_files: None,
            collected_files: None,
            kept: false,
            started_at: None,
        }
    }
}

/// Ends all of these tasks alike.
pub(crate) async fn end(
    db: &mut PgConnection,
    batch: &BatchId,
    numbers: &[i32],
    ending: &Ending,
) -> Result<()> {
    sqlx::query!(
        "WITH batch AS (
            UPDATE batches SET last_finish_seq = last_finish_seq + cardinality($2::int[]) WHERE id = $1
            RETURNING last_finish_seq - cardinality($2::int[]) AS previous_seq
        )
        UPDATE batch_tasks t SET status = $3, exit_code = $4, check_exit_code = $5, changed_files = $6,
            collected_files = $7, kept = $8, error = $9, started_at = $10, finished_at = now(),
            finish_seq = previous_seq + position
        FROM batch, unnest($2::int[]) WITH ORDINALITY AS ended (number, position) WHERE batch_id = $1 AND t.number = ended.number",
        batch.as_str(),
        numbers,
        ending.status.as_str(),
        ending.exit_code,
        ending.check_exit_code,
        ending.changed_files,
        ending.collected_files,
        ending.kept,
        ending.error as _,
        ending.started_at
    )
    .execute(&mut *db)
    .await?;
    super::notify(db, batch).await
}

/// A task as a request to cancel, retry or delete it needs it.
pub(crate) struct SelectedTask {
    pub number: i32,
    pub status: TaskStatus,
    pub base_id: EnvironmentId,
    pub environment_id: Option<EnvironmentId>,
}

/// With `None`, selects all tasks. Fails if a number is unknown.
pub(crate) async fn select(
    db: &mut PgConnection,
    batch: &BatchId,
    numbers: Option<&[i32]>,
) -> Result<Vec<SelectedTask>> {
    let query = sqlx::query_as!(
        SelectedTask,
        "SELECT number, status, base_id, environment_id FROM batch_tasks
        WHERE batch_id = $1 AND ($2::int[] IS NULL OR number = ANY ($2)) ORDER BY number",
        batch.as_str(),
        numbers
    );
    let selected = query.fetch_all(db).await?;
    for number in numbers.unwrap_or_default() {
        let is_known = selected.binary_search_by_key(number, |task| task.number).is_ok();
        ensure!(is_known, Failure::not_found(&format!("task as {number} in this batch")));
    }
    Ok(selected)
}

/// Queues the next attempt of each task, and forgets the last.
pub(crate) async fn requeue(
    db: &mut PgConnection,
    batch: &BatchId,
    numbers: &[i32],
    automatic_retries: i32,
) -> Result<()> {
    sqlx::query!(
        "UPDATE batch_tasks SET status = 'queued', attempt = attempt + 1, automatic_retries = $3, environment_id = NULL,
            run_id = NULL, check_run_id = NULL, exit_code = NULL, check_exit_code = NULL, changed_files = NULL,
            collected_files = NULL, kept = false, error = NULL, finish_seq = NULL, started_at = NULL, finished_at = NULL
        WHERE batch_id = $1 AND number = ANY ($2)",
        batch.as_str(),
        numbers,
        automatic_retries
    )
    .execute(db)
    .await?;
    Ok(())
}

pub(crate) async fn forbid_automatic_retries(
    db: &mut PgConnection,
    batch: &BatchId,
    number: i32,
) -> Result<()> {
    sqlx::query!(
        "UPDATE batch_tasks SET automatic_retries = $3 WHERE batch_id = $1 AND number = $2",
        batch.as_str(),
        number,
        i32::MAX
    )
    .execute(db)
    .await?;
    Ok(())
}
