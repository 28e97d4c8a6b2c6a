//! Applies the idle timeouts. An idle App stops. An idle Environment or deployment moves one state at a
//! time: it pauses, then hibernates, and finally stops.

use anyhow::Result;
use berm_core::engine::due::{self, IdleLimits};
use berm_core::engine::sandboxes::{Profile, State};
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};
use crate::settings::Settings;

pub async fn pass(pool: &PgPool, settings: &Settings) -> Result<()> {
    let limits = IdleLimits {
        running_app_seconds: settings.app_idle_seconds,
        running_environment_seconds: settings.env_idle_seconds,
        paused_seconds: settings.hibernate_seconds,
        hibernated_seconds: settings.memory_image_seconds,
    };
    let candidates = due::idle_sandboxes(&mut *pool.acquire().await?, &limits, None, BATCH_SIZE).await?;
    for id in candidates {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &id).await? else { continue };
        let work = match (sandbox.spec.profile, sandbox.state) {
            (Profile::App, _) | (_, State::Hibernated) => Work::Stop { reason: Reason::Idle },
            (_, state) => Work::Pause { reason: Reason::Idle, to_disk: state == State::Paused },
        };
        let is_still_idle = !due::idle_sandboxes(&mut db, &limits, Some(&id), 1).await?.is_empty();
        if is_still_idle {
            submit::submit_internal(&mut db, &sandbox, &work).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
