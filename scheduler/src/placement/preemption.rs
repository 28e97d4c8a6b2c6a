//! Keeps an account whose sandboxes are never idle from holding all workers. For a sandbox that has
//! waited a whole turn, one of theirs is stopped after its running job, and waits in its place.

use anyhow::Result;
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, Work};
use berm_core::engine::placement;
use berm_core::id::{JobId, SandboxId};
use sqlx::PgPool;

use crate::Settings;

macro_rules! open_stops {
    ($rest:literal) => {
        concat!(
            "SELECT sandbox_id FROM jobs WHERE finished_at IS NULL AND work ->> 'reason' = 'turn' ",
            $rest
        )
    };
}

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let (turn, waiting) = (
        i64::from(settings.turn_seconds),
        placement::waiting(pool, settings.turn_seconds, crate::BATCH).await?,
    );
    let Some(first) = waiting.iter().find(|sandbox| sandbox.is_overdue) else {
        return crate::withdraw_stops(pool, open_stops!("AND status = 'queued'")).await;
    };
    // One at a time, unless its job goes on for a turn. The other account must not end up with less,
    // unless this one has nothing.
    let select = concat!(
        "SELECT s.id FROM sandboxes s JOIN account_shares USING (account_id) JOIN live_workers w ON w.id = s.worker_id
         WHERE account_id <> $1 AND s.isolation = $2 AND w.memory_mib >= $3 AND s.worker_id = coalesce($6, s.worker_id)
           AND ($4 = 0 OR held_mib - s.memory_mib >= $4 + $3)
           AND state = 'running' AND profile <> 'production' AND moved_at + interval '1 s' * $5 < now()
           AND (SELECT NOT bool_or(ahead) FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
           AND NOT EXISTS (",
        open_stops!("AND created_at + interval '1 s' * $5 > now()"),
        ") ORDER BY held_mib DESC, free_mib DESC, moved_at LIMIT 1"
    );
    let select = sqlx::query_scalar::<_, SandboxId>(select)
        .bind(&first.account_id)
        .bind(first.isolation)
        .bind(first.memory_mib);
    let chosen = select.bind(first.share_mib).bind(turn).bind(&first.worker_id).fetch_optional(pool).await?;
    if let Some(id) = chosen
        && let Some((mut db, sandbox)) = crate::lock(pool, &id).await?
        && sandbox.worker_id.is_some()
        && jobs::queue(&mut db, &id).await?.iter().all(|job| !job.ahead)
    {
        jobs::submit(&mut db, &sandbox, &JobId::random(), &Work::Stop { reason: Reason::Turn }).await?;
        db.commit().await?;
    }
    Ok(())
}
