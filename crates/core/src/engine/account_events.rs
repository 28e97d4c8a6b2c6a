//! The events of a whole account, for its stream and its webhooks.
//!
//! An event gets its `seq` when it is inserted, but transactions commit in any order. So a reader that resumes
//! from a `seq` must first wait for the transactions that may still commit a lower one. See [`read_after`].

use std::time::Duration;

use anyhow::Result;
use berm_types::events::AccountEvent;
use berm_types::id::{BatchId, BuildId, EventId, SandboxId};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::{PgConnection, PgPool};

use super::scope::Scope;
use crate::db::page::{Page, Window};
use crate::db::tasks;

pub const DELIVERY_QUEUE: &str = "webhooks";
const SETTLING_POLL: Duration = Duration::from_millis(20);

/// The payload of the apalis task that sends one event to one webhook.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeliveryTask {
    pub delivery: i64,
    pub round: i32,
}

/// What an event is about. This gives the first part of the event's type.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// The App, deployment or Environment. The sandbox of a build has no events.
    Sandbox(&'a SandboxId),
    RunIn(&'a SandboxId),
    DeploymentOf(&'a SandboxId),
    Build(&'a BuildId),
    Batch(&'a BatchId),
}

/// Records the event, and queues its deliveries. The transaction must have locked or written a row already, so
/// that it has its transaction id before the event has its `seq`.
pub async fn publish(
    db: &mut PgConnection,
    id: &EventId,
    subject: Subject<'_>,
    name: &str,
    data: Value,
) -> Result<()> {
    let (source, noun) = match subject {
        Subject::Sandbox(id) => (id.as_str(), None),
        Subject::RunIn(id) => (id.as_str(), Some("run")),
        Subject::DeploymentOf(id) => (id.as_str(), Some("deployment")),
        Subject::Build(id) => (id.as_str(), Some("build")),
        Subject::Batch(id) => (id.as_str(), Some("batch")),
    };
    let deliveries = sqlx::query_as!(
        DeliveryTask,
        "WITH source AS (
            SELECT account_id, coalesce(app_id, owner_id) AS resource_id, project_id,
                coalesce($3, replace(profile, 'production', 'deployment')) AS noun,
                CASE WHEN profile = 'production' THEN jsonb_build_object('deploymentId', owner_id) ELSE '{}' END AS ids
            FROM sandboxes WHERE id = $2 AND profile <> 'build'
            UNION ALL SELECT account_id, id, NULL, $3, '{}' FROM builds WHERE id = $2
            UNION ALL SELECT account_id, id, project_id, $3, '{}' FROM batches WHERE id = $2
        ), event AS (
            INSERT INTO account_events (id, account_id, type, resource_id, project_id, data)
            SELECT $1, account_id, noun || '.' || $4, resource_id, project_id, ids || $5 FROM source
            RETURNING id, account_id, type
        )
        INSERT INTO webhook_deliveries (webhook_id, event_id)
        SELECT w.id, event.id FROM event JOIN webhooks w USING (account_id)
        WHERE event_types = '{}' OR event_types && ARRAY[type, split_part(type, '.', 1) || '.*']
        RETURNING seq AS delivery, round",
        id.as_str(),
        source,
        noun,
        name,
        data
    );
    let deliveries = deliveries.fetch_all(&mut *db).await?;
    tasks::push(db, DELIVERY_QUEUE, &deliveries, None).await
}

/// A query for the events that the account `$1` has within the scope `$2`, and that meet a condition.
macro_rules! select_events {
    ($condition:literal, $scope:expr, $($argument:expr),+) => {
        sqlx::query_as!(
            AccountEvent,
            "SELECT id, seq, type AS event_type, resource_id, project_id, data, created_at FROM account_events
            WHERE account_id = $1 AND ($2::text IS NULL OR $2 IN (resource_id, project_id)) AND " + $condition,
            $scope.account_id.as_str(),
            $scope.within,
            $($argument),+
        )
    };
}

pub async fn get(pool: &PgPool, scope: &Scope, id: &str) -> Result<Option<AccountEvent>> {
    Ok(select_events!("id = $3", scope, id).fetch_optional(pool).await?)
}

pub async fn list(pool: &PgPool, scope: &Scope, window: Window) -> Result<Page<AccountEvent>> {
    let query =
        select_events!("seq < $3 ORDER BY seq DESC LIMIT $4", scope, window.before, window.rows_to_fetch());
    Ok(window.page(query.fetch_all(pool).await?, |event| event.seq))
}

/// Some events that follow one another, with no gap that a later commit could fill.
pub struct Stretch {
    /// Oldest first. Only those within the reader's scope.
    pub events: Vec<AccountEvent>,
    /// Where the next stretch begins.
    pub end: i64,
}

/// Reads on from the `seq` `after`, through at most `limit` events of the account.
pub async fn read_after(pool: &PgPool, scope: &Scope, after: i64, limit: i64) -> Result<Stretch> {
    let end = sqlx::query_scalar!(
        "SELECT max(seq) FROM (
            SELECT seq FROM account_events WHERE account_id = $1 AND seq > $2 ORDER BY seq LIMIT $3
        ) next",
        scope.account_id.as_str(),
        after,
        limit
    );
    let Some(end) = end.fetch_one(pool).await? else { return Ok(Stretch { events: Vec::new(), end: after }) };
    wait_for_earlier_transactions(pool).await?;
    let events =
        select_events!("seq > $3 AND seq <= $4 ORDER BY seq", scope, after, end).fetch_all(pool).await?;
    Ok(Stretch { events, end })
}

/// Returns once every transaction that has written anything so far has ended.
async fn wait_for_earlier_transactions(pool: &PgPool) -> Result<()> {
    let newest =
        sqlx::query_scalar!(r#"SELECT pg_current_xact_id()::text::bigint AS "id!""#).fetch_one(pool).await?;
    loop {
        let oldest_open =
            sqlx::query_scalar!(r#"SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint AS "id!""#);
        if oldest_open.fetch_one(pool).await? > newest {
            return Ok(());
        }
        tokio::time::sleep(SETTLING_POLL).await;
    }
}
