//! The lifecycle history of a sandbox.

use anyhow::Result;
use chrono::{DateTime, Utc};
use sqlx::{FromRow, PgConnection, PgPool};

use crate::id::{EventId, SandboxId};
use crate::page::{Page, Window};

names! {
    EventKind {
        Created,
        Starting,
        Running,
        Paused,
        /// The paused guest's memory went to disk.
        Hibernated,
        Stopping,
        Stopped,
        Failed,
        /// The guest ended without a stop, and with it its processes. No file was lost.
        ColdRestart,
        /// The guest ended without a stop, and writes since the last checkpoint may be gone.
        StateLost,
        CommitFailed,
    }
}

names! {
    Reason {
        Request,
        Fork,
        Idle,
        RunEnded,
        /// Another sandbox needed the memory.
        Capacity,
        Shutdown,
        Recovery,
        StartFailed,
        CheckpointFailed,
        WorkerLost,
        WorkerRestarted,
        GuestLost,
        VolumeDamaged,
        HibernationFailed,
        MemoryImageUnusable,
    }
}

#[derive(Debug, FromRow)]
pub struct Event {
    pub id: EventId,
    pub seq: i64,
    pub kind: EventKind,
    pub reason: Reason,
    pub message: Option<String>,
    pub created_at: DateTime<Utc>,
}

pub async fn record(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    kind: EventKind,
    reason: Reason,
    message: Option<&str>,
) -> Result<()> {
    sqlx::query("INSERT INTO events (id, sandbox_id, kind, reason, message) VALUES ($1, $2, $3, $4, $5)")
        .bind(EventId::random())
        .bind(sandbox)
        .bind(kind)
        .bind(reason)
        .bind(message)
        .execute(db)
        .await?;
    Ok(())
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Event>> {
    let select = "SELECT * FROM events WHERE sandbox_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3";
    let rows =
        sqlx::query_as(select).bind(sandbox).bind(window.before).bind(window.rows()).fetch_all(pool).await?;
    Ok(window.page(rows, |event: &Event| event.seq))
}
