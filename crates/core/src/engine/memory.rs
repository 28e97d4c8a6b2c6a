//! A guest's memory in the store.
//!
//! A sandbox may resume from its stored memory exactly while its state is `hibernated`. Its current checkpoint
//! is then the volume that the guest had, block for block. The state changes before a resumed guest runs, so
//! no stored memory continues a sandbox twice.

use anyhow::{Result, ensure};
use berm_storage::manifest::StoredVolume;
use berm_types::events::Reason;
use sqlx::PgConnection;
use sqlx::types::Json;

use super::garbage::{self, Billing};
use super::sandboxes::{self, Sandbox, State, StoredMemory};

/// Memory that is in the store, and that no row names yet.
pub struct NewMemory {
    pub ram: StoredVolume,
    pub devices: StoredVolume,
    pub platform: String,
    pub has_secrets: bool,
}

/// Records the memory of a guest that will never run again, and makes its sandbox hibernate.
pub async fn record(db: &mut PgConnection, sandbox: &Sandbox, new: &NewMemory, reason: Reason) -> Result<()> {
    let base = sandbox.memory.as_ref().map(|memory| &memory.ram);
    ensure!(new.ram.parent.is_none() || new.ram.parent.as_ref() == base, garbage::maybe_collected());
    for stored in [&new.ram, &new.devices] {
        garbage::claim(db, sandbox, &stored.new_objects, Billing::FreeFor(&new.ram.manifest)).await?;
    }
    let memory = StoredMemory {
        ram: new.ram.manifest.clone(),
        devices: new.devices.manifest.clone(),
        platform: new.platform.clone(),
        has_secrets: new.has_secrets,
    };
    hibernate_with(db, sandbox, &memory, reason).await
}

/// Makes a sandbox that has no guest resume from `memory`. Its current checkpoint must be the one that was
/// taken with that memory.
pub(crate) async fn hibernate_with(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    memory: &StoredMemory,
    reason: Reason,
) -> Result<()> {
    sqlx::query!("UPDATE sandboxes SET memory = $2 WHERE id = $1", sandbox.id.as_str(), Json(memory) as _)
        .execute(&mut *db)
        .await?;
    sandboxes::transition(db, sandbox, State::Hibernated, reason, None).await
}

/// Must commit before a guest that was loaded from the sandbox's memory runs.
pub async fn consume(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!("UPDATE sandboxes SET state = 'paused' WHERE id = $1", sandbox.id.as_str())
        .execute(db)
        .await?;
    Ok(())
}

/// Bills what the sandbox's last hibernation has stored, because a checkpoint now keeps it. The garbage collector
/// finds out what that memory also needs of earlier hibernations.
pub(crate) async fn start_billing(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    memory: &StoredMemory,
) -> Result<()> {
    sqlx::query!(
        "WITH billed AS (
            UPDATE objects SET free_for = NULL
            WHERE account_id = $1 AND sandbox_id = $2 AND free_for = $3 AND condemned_at IS NULL RETURNING bytes
        )
        UPDATE sandboxes SET stored_bytes = stored_bytes + (SELECT coalesce(sum(bytes), 0)::bigint FROM billed),
            meter_at = now()
        WHERE id = $2",
        sandbox.account_id.as_str(),
        sandbox.id.as_str(),
        memory.ram
    )
    .execute(db)
    .await?;
    Ok(())
}
