//! The lifecycle history of a sandbox.

use anyhow::Result;
use chrono::{DateTime, Utc};
use sqlx::{FromRow, PgConnection, PgPool};

use crate::db::page::{Page, Window};
use crate::id::{EventId, SandboxId};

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
        /// The message is the id of the commit or checkpoint.
        Restored,
        RolledBack,
        /// The message is the name or address, with any port.
        EgressRefused,
    }
}

names! {
    Reason {
        Request,
        Fork,
        Rollback,
        Idle,
        RunEnded,
        /// Another sandbox needed the memory.
        Capacity,
        /// Another account had waited too long for a worker.
        Turn,
        Drain,
        Shutdown,
        Recovery,
        StartFailed,
        CheckpointFailed,
        WorkerLost,
        WorkerRestarted,
        GuestLost,
        VolumeDamaged,
        WorkerDiskFull,
        DatabaseRestored,
        HibernationFailed,
        MemoryImageUnusable,
        Policy,
        PrivateAddress,
        /// TLS or HTTP named another host than the one that was connected to.
        NameMismatch,
        ConnectionLimit,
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

/// A guest can cause any number, so only the newest 200 are kept.
pub async fn record_refusal(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    reason: Reason,
    target: &str,
) -> Result<()> {
    record(db, sandbox, EventKind::EgressRefused, reason, Some(target)).await?;
    let trim = "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE sandbox_id = $1 AND kind = 'egress_refused' ORDER BY seq DESC OFFSET 200)";
    sqlx::query(trim).bind(sandbox).execute(db).await?;
    Ok(())
}

/// How often the guest has crashed in the last ten minutes.
pub(crate) async fn count_crashes(db: &mut PgConnection, sandbox: &SandboxId) -> Result<i64> {
    let select = "SELECT count(*) FROM (SELECT kind, reason, created_at FROM events WHERE sandbox_id = $1 ORDER BY seq DESC LIMIT 100) newest
                  WHERE kind IN ('cold_restart', 'state_lost') AND reason IN ('guest_lost', 'volume_damaged', 'worker_disk_full')
                    AND created_at > now() - interval '10 min'";
    Ok(sqlx::query_scalar(select).bind(sandbox).fetch_one(db).await?)
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Event>> {
    let select = "SELECT id, seq, kind, reason, message, created_at FROM events WHERE seq < $1 AND sandbox_id = $3 ORDER BY seq DESC LIMIT $2";
    let rows = window.query(select).bind(sandbox).fetch_all(pool).await?;
    Ok(window.page(rows, |event: &Event| event.seq))
}
