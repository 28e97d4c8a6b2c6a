//! Reading jobs for clients, whether or not they belong to a sandbox.

use std::collections::HashMap;

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{JobId, RunId, WorkerId};
use berm_types::jobs::{JobKind, JobStatus, WaitingFor};
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

use super::outcome::Outcome;
use crate::db::page::{Page, RowSize, Window};
use crate::engine::scope::Scope;

pub struct JobReport {
    pub id: JobId,
    /// The id of the App or Environment, or the name of the image.
    pub owner_id: String,
    pub run_id: Option<RunId>,
    pub kind: JobKind,
    pub status: JobStatus,
    pub worker_id: Option<WorkerId>,
    pub attempts: i32,
    pub outcome: Option<Outcome>,
    pub error: Option<Failure>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
}

/// A query for the jobs `j` that meet a condition.
macro_rules! select_reports {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query!(
            r#"SELECT id, owner_id, kind, status, worker_id, attempts, outcome, error, created_at, started_at, finished_at,
                CASE kind WHEN 'run' THEN work ->> 'id' END AS "run_id: RunId"
            FROM jobs j WHERE "# + $condition,
            $($argument),+
        )
        .try_map(|row| {
            let outcome = row.outcome.as_deref().map(serde_json::from_str).transpose();
            Ok(JobReport {
                id: row.id,
                owner_id: row.owner_id,
                run_id: row.run_id,
                kind: row.kind,
                status: row.status,
                worker_id: row.worker_id,
                attempts: row.attempts,
                outcome: outcome.map_err(sqlx::Error::decode)?,
                error: row.error,
                created_at: row.created_at,
                started_at: row.started_at,
                finished_at: row.finished_at,
            })
        })
    };
}

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &JobId) -> Result<JobReport> {
    let account = scope.account_id.as_str();
    // Postgres would plan one statement for both cases anew at every call.
    let report = match &scope.within {
        None => {
            // With `=`, a database that has no statistics yet would scan the account's jobs for the id.
            let query =
                select_reports!("id = $1 AND account_id IS NOT DISTINCT FROM $2", id.as_str(), account);
            query.fetch_optional(db).await?
        }
        Some(within) => {
            let query = select_reports!(
                "id = $1 AND EXISTS (SELECT FROM sandboxes s WHERE s.id = j.sandbox_id AND in_scope(s, $2, $3))",
                id.as_str(),
                account,
                within
            );
            query.fetch_optional(db).await?
        }
    };
    Ok(report.ok_or(Failure::not_found("job"))?)
}

/// Why each of these queued jobs has not started. A job that is about to start is left out. The caller must have
/// checked the token's scope.
pub async fn reasons_for_waiting(
    pool: &PgPool,
    ids: &[String],
    builds_at_once: u32,
) -> Result<HashMap<JobId, WaitingFor>> {
    let query = sqlx::query!(
        r#"SELECT j.id AS "id!", CASE
            WHEN s.id IS NULL THEN (
                SELECT 'account_builds' FROM jobs
                WHERE account_id = j.account_id AND sandbox_id IS NULL AND finished_at IS NULL AND seq < j.seq
                HAVING count(*) >= $2
            )
            WHEN s.worker_id IS NOT NULL THEN (
                SELECT 'earlier_job' FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL AND seq < j.seq LIMIT 1
            )
            WHEN held_back_by IS NOT NULL THEN held_back_by
            ELSE (
                SELECT CASE WHEN count(*) = 0 THEN 'worker' WHEN max(free_mib) < s.memory_mib THEN 'worker_memory' END
                FROM live_workers w WHERE w.isolation = s.isolation AND w.memory_mib >= s.memory_mib
                    AND spare_disk_mib > 0
            )
        END AS "reason: WaitingFor"
        FROM jobs j LEFT JOIN sandboxes s ON s.id = j.sandbox_id WHERE j.id = ANY ($1) AND status = 'queued'"#,
        ids,
        i64::from(builds_at_once)
    );
    Ok(query.fetch_all(pool).await?.into_iter().filter_map(|row| Some((row.id, row.reason?))).collect())
}

#[derive(Default)]
pub struct Filter<'a> {
    pub status: Option<JobStatus>,
    pub kind: Option<JobKind>,
    pub owner_id: Option<&'a str>,
}

pub async fn list(
    pool: &PgPool,
    scope: &Scope,
    filter: Filter<'_>,
    window: Window,
) -> Result<Page<JobReport>> {
    // There is one statement with an owner and one without, so that each is planned for its own index.
    macro_rules! select_sizes {
        ($owner_condition:literal) => {
            sqlx::query_as!(
                RowSize,
                r#"SELECT id, seq, coalesce(
                    (
                        SELECT diff_bytes + octet_length(output) + coalesce(octet_length(command), octet_length(prompt), 0)
                        FROM runs WHERE j.kind = 'run' AND id = j.work ->> 'id'
                    ),
                    octet_length(outcome), octet_length(error::text), 0
                ) AS "bytes!"
                FROM jobs j
                WHERE account_id = $1
                    AND ($2::text IS NULL OR EXISTS (SELECT FROM sandboxes s WHERE s.id = j.sandbox_id AND in_scope(s, $1, $2)))
                    AND ($3::text IS NULL OR status = $3) AND ($4::text IS NULL OR kind = $4)
                    AND "# + $owner_condition + " AND seq < $6 ORDER BY seq DESC LIMIT $7",
                scope.account_id.as_str(),
                scope.within,
                filter.status.map(JobStatus::as_str),
                filter.kind.map(JobKind::as_str),
                filter.owner_id,
                window.before,
                window.rows_to_fetch()
            )
        };
    }
    let sizes = match filter.owner_id {
        Some(_) => select_sizes!("owner_id = $5").fetch_all(pool).await?,
        None => select_sizes!("$5::text IS NULL").fetch_all(pool).await?,
    };
    let Page { items: ids, next } = window.page_of_ids(sizes);
    let items = select_reports!("id = ANY ($1) ORDER BY seq DESC", &ids).fetch_all(pool).await?;
    Ok(Page { items, next })
}
