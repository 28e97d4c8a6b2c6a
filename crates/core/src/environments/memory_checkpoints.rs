//! Checkpoints with memory. A guest is saved by hibernating, and such a checkpoint keeps what the hibernation
//! stored. A fork or a rollback with memory leaves an Environment hibernated with the checkpoint's memory.

use anyhow::{Context, Result, ensure};
use berm_types::checkpoints::{Checkpoint, CheckpointKind};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::sandboxes::Isolation;
use sqlx::PgConnection;

use super::processes::{in_memory, services};
use crate::engine::checkpoints::{self, CheckpointMemory, NewCheckpoint};
use crate::engine::memory;
use crate::engine::sandboxes::{self, Sandbox, StoredMemory};

pub fn require_microvm(sandbox: &Sandbox) -> Result<()> {
    let message = "`memory` needs a MicroVM, and this Environment is a container.";
    ensure!(sandbox.spec.isolation == Isolation::Microvm, Failure::new(Code::NeedsMicrovm, message));
    Ok(())
}

pub fn secrets_in_memory() -> Failure {
    let message = "A fork never gets secrets, and the memory has a process that was given some, through \
        `secretEnv` or an MCP server's credentials. End that process and save the memory again, or fork without \
        `memory`.";
    Failure::new(Code::SecretsInMemory, message)
}

pub fn require_no_secrets(memory: &StoredMemory) -> Result<()> {
    ensure!(!memory.has_secrets, secrets_in_memory());
    Ok(())
}

/// Records a checkpoint with the files and the memory of a hibernated sandbox.
pub(crate) async fn record(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    new_checkpoint: NewCheckpoint,
) -> Result<Checkpoint> {
    let stored = sandbox.hibernated_memory().context("the sandbox is not hibernated")?.clone();
    let manifest = sandbox.manifest.clone().context("the sandbox has no checkpoint")?;
    let memory = CheckpointMemory { stored, processes: in_memory::save(db, sandbox).await? };
    memory::start_billing(db, sandbox, &memory.stored).await?;
    checkpoints::record_existing(
        db,
        sandbox,
        &NewCheckpoint { memory: Some(memory), ..new_checkpoint },
        manifest,
    )
    .await
}

/// Gives a stopped sandbox back the memory and the processes of its own checkpoint, in place of its services.
pub(crate) async fn restore(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    memory: &CheckpointMemory,
) -> Result<()> {
    services::disable_all_restarts(db, sandbox).await?;
    in_memory::restore(db, sandbox, &memory.processes).await?;
    memory::hibernate_with(db, sandbox, &memory.stored, Reason::Rollback).await
}

/// Gives a new Environment the files, the memory and the processes that another one has saved. Returns its
/// sandbox, which is then hibernated.
pub async fn initialize_as_copy(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    manifest: &str,
    memory: &CheckpointMemory,
) -> Result<Sandbox> {
    in_memory::copy(db, sandbox, &memory.processes).await?;
    // The copies have new ids, and a rollback to the initial checkpoint must bring back those.
    let own =
        CheckpointMemory { stored: memory.stored.clone(), processes: in_memory::save(db, sandbox).await? };
    let initial = NewCheckpoint { memory: Some(own), ..NewCheckpoint::new(CheckpointKind::Initial) };
    checkpoints::record_existing(db, sandbox, &initial, manifest.into()).await?;
    super::finish_initialization(db, sandbox, &initial.id).await?;
    memory::hibernate_with(db, sandbox, &memory.stored, Reason::Fork).await?;
    sandboxes::reread(db, &sandbox.id).await
}
