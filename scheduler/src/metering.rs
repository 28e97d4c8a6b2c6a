//! Charges for usage, and pauses the Environments that only a read has woken for an account without credit.

use anyhow::Result;
use berm_core::accounts::{credit, usage};
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::State;
use berm_core::workflows::submit;
use berm_core::workflows::work::Work;
use berm_types::events::Reason;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};
use crate::settings::Settings;

pub async fn charge(pool: &PgPool) -> Result<()> {
    while usage::charge_due_sandboxes(pool, BATCH_SIZE).await? == BATCH_SIZE {}
    Ok(())
}

pub async fn pause_unpaid(pool: &PgPool, settings: &Settings) -> Result<()> {
    for id in credit::idle_after_waking(pool, settings.env_idle_seconds, BATCH_SIZE).await? {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &id).await? else { continue };
        if credit::can_pay_for(&mut db, &sandbox.account_id, sandbox.spec.profile).await? {
            credit::set_woken_without_credit(&mut db, &sandbox, false).await?;
        } else if sandbox.state == State::Running && jobs::queue(&mut db, &id).await?.is_empty() {
            submit::submit_internal(
                &mut db,
                &sandbox,
                &Work::Pause { reason: Reason::NoCredit, to_disk: false },
            )
            .await?;
        }
        db.commit().await?;
    }
    Ok(())
}
