//! The lifecycle history of a sandbox.

use anyhow::Result;
use berm_types::events::{EventKind, Reason};
use berm_types::id::{EventId, SandboxId};
use chrono::{DateTime, Utc};
use serde_json::json;
use sqlx::{PgConnection, PgPool};

use super::account_events::{self, Subject};
use crate::db::page::{Page, Window};

#[derive(Debug)]
pub struct Event {
    pub id: EventId,
    pub seq: i64,
    pub kind: EventKind,
    pub reason: Reason,
    pub message: Option<String>,
    pub created_at: DateTime<Utc>,
}

/// Also publishes the event to the sandbox's account.
pub async fn record(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    kind: EventKind,
    reason: Reason,
    message: Option<&str>,
) -> Result<()> {
    let id = EventId::random();
    insert(db, &id, sandbox, kind, reason, message).await?;
    let data = json!({ "reason": reason, "message": message });
    account_events::publish(db, &id, Subject::Sandbox(sandbox), kind.as_str(), data).await
}

async fn insert(
    db: &mut PgConnection,
    id: &EventId,
    sandbox: &SandboxId,
    kind: EventKind,
    reason: Reason,
    message: Option<&str>,
) -> Result<()> {
    sqlx::query!(
        "INSERT INTO events (id, sandbox_id, kind, reason, message) VALUES ($1, $2, $3, $4, $5)",
        id.as_str(),
        sandbox.as_str(),
        kind.as_str(),
        reason.as_str(),
        message
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Records a refused outbound connection. A guest can cause any number of these events, so only the newest
/// 200 are kept, and none is published.
pub async fn record_refusal(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    reason: Reason,
    target: &str,
) -> Result<()> {
    insert(db, &EventId::random(), sandbox, EventKind::EgressRefused, reason, Some(target)).await?;
    sqlx::query!(
        "DELETE FROM events WHERE id IN (
            SELECT id FROM events WHERE sandbox_id = $1 AND kind = 'egress_refused' ORDER BY seq DESC OFFSET 200
        )",
        sandbox.as_str()
    ).execute(db).await?;
    Ok(())
}

/// How often the guest has crashed in the last ten minutes.
pub(crate) async fn count_crashes(db: &mut PgConnection, sandbox: &SandboxId) -> Result<i64> {
    let query = sqlx::query_scalar!(
        r#"SELECT count(*) AS "count!"
        FROM (SELECT kind, reason, created_at FROM events WHERE sandbox_id = $1 ORDER BY seq DESC LIMIT 100) newest
        WHERE kind IN ('cold_restart', 'state_lost') AND reason IN ('guest_lost', 'volume_damaged', 'worker_disk_full')
            AND created_at > now() - interval '10 min'"#,
        sandbox.as_str()
    );
    Ok(query.fetch_one(db).await?)
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Event>> {
    let query = sqlx::query_as!(
        Event,
        "SELECT id, seq, kind, reason, message, created_at FROM events
        WHERE sandbox_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3",
        sandbox.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |event| event.seq))
}
