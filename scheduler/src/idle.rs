//! Stops sandboxes that have had no job for their idle time.

use anyhow::Result;
use berm_core::events::Reason;
use berm_core::id::{JobId, SandboxId};
use berm_core::jobs::{self, Work};
use sqlx::{PgConnection, PgPool};

use crate::Settings;

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let candidates = idle(&mut *pool.acquire().await?, settings, None).await?;
    for id in candidates {
        let Some((mut db, sandbox)) = crate::lock(pool, &id).await? else { continue };
        if !idle(&mut db, settings, Some(&id)).await?.is_empty() {
            jobs::submit(&mut db, &sandbox, &JobId::random(), &Work::Stop { reason: Reason::Idle }).await?;
            db.commit().await?;
        }
    }
    Ok(())
}

async fn idle(
    db: &mut PgConnection,
    settings: &Settings,
    only: Option<&SandboxId>,
) -> Result<Vec<SandboxId>> {
    Ok(sqlx::query_scalar(
        "SELECT id FROM sandboxes s
         WHERE worker_id IS NOT NULL AND state = 'running' AND ($3::text IS NULL OR id = $3)
             AND active_at + interval '1 s' * CASE profile WHEN 'app' THEN $1 ELSE $2 END < now()
             AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
         LIMIT $4",
    )
    .bind(i64::from(settings.app_idle_seconds))
    .bind(i64::from(settings.env_idle_seconds))
    .bind(only)
    .bind(crate::BATCH)
    .fetch_all(db)
    .await?)
}
