//! Takes each sandbox that has had no job for long enough one step down: an App stops, and an
//! Environment or a deployment pauses, hibernates and at last stops.

use anyhow::Result;
use berm_core::engine::events::Reason;
use berm_core::engine::jobs::{self, Work};
use berm_core::engine::sandboxes::{Profile, State};
use berm_core::id::{JobId, SandboxId};
use sqlx::{PgConnection, PgPool};

use crate::Settings;

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let candidates = idle(&mut *pool.acquire().await?, settings, None).await?;
    for id in candidates {
        let Some((mut db, sandbox)) = crate::lock(pool, &id).await? else { continue };
        let work = match (sandbox.spec.profile, sandbox.state) {
            (Profile::App, _) | (_, State::Hibernated) => Work::Stop { reason: Reason::Idle },
            (_, state) => Work::Pause { reason: Reason::Idle, to_disk: state == State::Paused },
        };
        if !idle(&mut db, settings, Some(&id)).await?.is_empty() {
            jobs::submit(&mut db, &sandbox, &JobId::random(), &work).await?;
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
    let limits = [
        settings.app_idle_seconds,
        settings.env_idle_seconds,
        settings.hibernate_seconds,
        settings.memory_image_seconds,
    ];
    Ok(sqlx::query_scalar(
        "SELECT id FROM sandboxes s
         WHERE worker_id IS NOT NULL AND ($2::text IS NULL OR id = $2)
             AND active_at + interval '1 s' * ($1::bigint[])[CASE
                 WHEN state = 'running' AND profile <> 'environment' THEN 1
                 WHEN state = 'running' THEN 2
                 WHEN state = 'paused' THEN 3
                 WHEN state = 'hibernated' THEN 4
             END] < now()
             AND (state <> 'running' OR awake_until < now())
         AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = s.id AND finished_at IS NULL)
         LIMIT $3",
    )
    .bind(limits.map(i64::from))
    .bind(only)
    .bind(crate::BATCH)
    .fetch_all(db)
    .await?)
}
