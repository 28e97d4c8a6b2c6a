//! Whether an E2B sandbox counts as running or as paused, and when that ends. Activity never moves a deadline.
//!
//! These functions change only the rows. [`crate::workflows::e2b`] adds the jobs.

use anyhow::Result;
use berm_types::id::SandboxId;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};

use super::OnTimeout;
use crate::engine::sandboxes::{self, RequestedState, Sandbox};

/// How long a sandbox that is about to start may run. Jobs store this struct as JSON.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Timeout {
    /// Counted from [`mark_started`].
    pub seconds: i32,
    /// How long the start may take. A sandbox whose start is never confirmed ends after both times together.
    pub start_seconds: i32,
}

impl Timeout {
    pub(super) fn seconds_with_start(self) -> f64 {
        f64::from(self.seconds) + f64::from(self.start_seconds)
    }
}

/// Lets the timeout begin, unless it has begun already.
pub async fn mark_started(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET is_starting = false, has_started = true, ends_at = now() + interval '1 s' * timeout_seconds
        WHERE environment_id = $1 AND is_starting AND paused_at IS NULL",
        sandbox.owner_id
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Whether a client has ever been given the sandbox.
pub async fn has_started(db: &mut PgConnection, sandbox: &Sandbox) -> Result<bool> {
    let query = sqlx::query_scalar!(
        "SELECT has_started FROM e2b_sandboxes WHERE environment_id = $1",
        sandbox.owner_id
    );
    Ok(query.fetch_optional(db).await?.unwrap_or(false))
}

/// Makes a running sandbox end `seconds` from now.
pub async fn set(db: &mut PgConnection, sandbox: &Sandbox, seconds: i32) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET is_starting = false, timeout_seconds = $2::int, ends_at = now() + interval '1 s' * $2::int
        WHERE environment_id = $1",
        sandbox.owner_id,
        seconds
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Like [`set`], but never brings the deadline forward.
pub(crate) async fn extend(db: &mut PgConnection, sandbox: &Sandbox, seconds: i32) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET timeout_seconds = greatest(timeout_seconds, $2::int),
            ends_at = greatest(ends_at, now() + interval '1 s' * $2::int)
        WHERE environment_id = $1",
        sandbox.owner_id,
        seconds
    )
    .execute(db)
    .await?;
    Ok(())
}

pub(crate) async fn mark_paused(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET paused_at = now(), ends_at = now() + interval '1 s' * retention_seconds
        WHERE environment_id = $1",
        sandbox.owner_id
    )
    .execute(&mut *db)
    .await?;
    sandboxes::set_requested_state(db, sandbox, RequestedState::Paused).await
}

/// Undoes [`mark_paused`] after the pause has failed. `ends_at` is the deadline from before. The client gets at
/// least five minutes to try again, even if that deadline has passed during the pause.
pub async fn undo_pause(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    ends_at: Option<DateTime<Utc>>,
) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET paused_at = NULL, ends_at = greatest($2, now() + interval '5 minutes')
        WHERE environment_id = $1 AND paused_at IS NOT NULL",
        sandbox.owner_id,
        ends_at
    )
    .execute(&mut *db)
    .await?;
    sandboxes::set_requested_state(db, sandbox, RequestedState::Awake).await
}

pub(crate) async fn mark_resumed(db: &mut PgConnection, sandbox: &Sandbox, timeout: Timeout) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET paused_at = NULL, started_at = now(), is_starting = true, has_started = true,
            timeout_seconds = $2, ends_at = now() + interval '1 s' * $3
        WHERE environment_id = $1",
        sandbox.owner_id,
        timeout.seconds,
        timeout.seconds_with_start()
    )
    .execute(&mut *db)
    .await?;
    sandboxes::set_requested_state(db, sandbox, RequestedState::Awake).await
}

/// The retention counts from the pause. `None` keeps a paused sandbox for ever.
pub async fn set_retention(db: &mut PgConnection, sandbox: &Sandbox, seconds: Option<i64>) -> Result<()> {
    sqlx::query!(
        "UPDATE e2b_sandboxes SET retention_seconds = $2::bigint,
            ends_at = CASE WHEN paused_at IS NULL THEN ends_at ELSE paused_at + interval '1 s' * $2::bigint END
        WHERE environment_id = $1",
        sandbox.owner_id,
        seconds
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Marks every sandbox as paused just now. A restored backup does not know which sandboxes were paused or
/// extended after it was taken, so none may be killed for its old deadline.
pub(crate) async fn pause_all(pool: &PgPool) -> Result<()> {
    sqlx::query!(
        "WITH paused AS (
            UPDATE e2b_sandboxes SET paused_at = now(), ends_at = now() + interval '1 s' * retention_seconds
        )
        UPDATE sandboxes SET requested_state = 'paused' WHERE requested_state = 'awake'"
    )
    .execute(pool)
    .await?;
    Ok(())
}

/// A sandbox whose timeout or retention has ended.
pub struct Overdue {
    pub sandbox_id: SandboxId,
    pub action: OnTimeout,
}

/// With `only`, checks just that sandbox. A sandbox whose resume was never confirmed is paused again, because its
/// client still takes it for paused.
pub async fn overdue(db: &mut PgConnection, only: Option<&SandboxId>, limit: i64) -> Result<Vec<Overdue>> {
    let query = sqlx::query_as!(
        Overdue,
        r#"SELECT sandbox_id AS "sandbox_id: SandboxId",
            CASE
                WHEN paused_at IS NOT NULL THEN 'kill'
                WHEN is_starting AND has_started AND on_timeout = 'kill' THEN 'pause'
                ELSE on_timeout
            END AS "action!: OnTimeout"
        FROM e2b_sandboxes JOIN environments e ON e.id = environment_id
        WHERE ends_at <= now() AND ($1::text IS NULL OR sandbox_id = $1) LIMIT $2"#,
        only as _,
        limit
    );
    Ok(query.fetch_all(db).await?)
}
