//! Queues apalis tasks in the transaction that causes them.

use anyhow::Result;
use apalis::prelude::TaskBuilder;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::PgConnection;

/// `not_before` must come from the database's clock. With `None`, the tasks are due at once.
pub async fn push(
    db: &mut PgConnection,
    queue: &str,
    payloads: &[impl Serialize],
    not_before: Option<DateTime<Utc>>,
) -> Result<()> {
    // Left unset, apalis takes the time from this host's clock, which may be ahead of Postgres.
    let run_at = not_before.map_or(0, |time| time.timestamp().unsigned_abs());
    let mut tasks = Vec::new();
    for payload in payloads {
        tasks.push(TaskBuilder::new(serde_json::to_vec(payload)?).run_at_timestamp(run_at).build());
    }
    if tasks.is_empty() {
        return Ok(());
    }
    match apalis_postgres::queries::push_tasks(db, queue, tasks).await {
        // Return the inner error, so that `is_transient` recognizes an outage of Postgres.
        Err(apalis_postgres::Error::Database(error)) => Err(error.into()),
        pushed => Ok(pushed?),
    }
}
