//! Processes as clients see them. The caller must have checked that its token may see the Environment.

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{EnvironmentId, ProcessId};
use berm_types::processes::{Process, ProcessStatus};
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, RowSize, Window};

/// A query for the processes that meet a condition and have started.
macro_rules! select_processes {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            Process,
            r#"SELECT id, environment_id, name, spec ->> 'command' AS "command!", pid, status AS "status: ProcessStatus",
                exit_code, error, spec ->> 'user' AS user, (spec -> 'pty')::boolean AS "pty!", keep_awake, restart,
                created_at, started_at, finished_at
            FROM processes WHERE status <> 'starting' AND "# + $condition,
            $($argument),+
        )
    };
}

pub async fn get(db: &mut PgConnection, environment: &EnvironmentId, id: &str) -> Result<Process> {
    let query = select_processes!("environment_id = $1 AND id = $2", environment.as_str(), id);
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("process"))?)
}

/// The processes with these ids that still exist, newest first.
pub async fn with_ids(pool: &PgPool, ids: &[String]) -> Result<Vec<Process>> {
    Ok(select_processes!("id = ANY ($1) ORDER BY seq DESC", ids).fetch_all(pool).await?)
}

pub async fn list(
    pool: &PgPool,
    environment: &EnvironmentId,
    name: Option<&str>,
    status: Option<ProcessStatus>,
    window: Window,
) -> Result<Page<Process>> {
    let sizes = sqlx::query_as!(
        RowSize,
        r#"SELECT id AS "id: ProcessId", seq, octet_length(spec ->> 'command')::bigint AS "bytes!" FROM processes
        WHERE environment_id = $1 AND status <> 'starting' AND seq < $2
            AND ($3::text IS NULL OR name = $3) AND ($4::text IS NULL OR status = $4)
        ORDER BY seq DESC LIMIT $5"#,
        environment.as_str(),
        window.before,
        name,
        status.map(ProcessStatus::as_str),
        window.rows_to_fetch()
    );
    let Page { items: ids, next } = window.page_of_ids(sizes.fetch_all(pool).await?);
    Ok(Page { items: with_ids(pool, &ids).await?, next })
}
