//! The rows of checkpoints. A row is written last, once its manifest and packs are in the store.

use anyhow::{Result, ensure};
use berm_storage::manifest::StoredVolume;
use berm_types::checkpoints::{Checkpoint, CheckpointKind};
use berm_types::failure::{Code, Failure};
use berm_types::id::{CheckpointId, RunId, SandboxId};
use serde_json::Value;
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use super::garbage::{self, Billing};
use super::sandboxes::{Sandbox, StoredMemory};
use crate::db::page::{Page, Window};

/// How many unnamed checkpoints a sandbox keeps, besides its newest automatic checkpoint.
const MAX_UNNAMED: i32 = 100;

/// The identity and purpose of a new checkpoint.
#[derive(Debug, Clone)]
pub struct NewCheckpoint {
    pub id: CheckpointId,
    pub kind: CheckpointKind,
    pub name: Option<String>,
    pub run_id: Option<RunId>,
    pub memory: Option<CheckpointMemory>,
}

/// What a checkpoint with memory has besides its volume.
#[derive(Debug, Clone)]
pub struct CheckpointMemory {
    pub stored: StoredMemory,
    /// The records of the processes in that memory, which the engine does not read.
    pub processes: Value,
}

impl NewCheckpoint {
    pub fn new(kind: CheckpointKind) -> Self {
        Self { id: CheckpointId::random(), kind, name: None, run_id: None, memory: None }
    }
}

/// An existing checkpoint that a fork, a rollback or a guest starts from.
pub struct Source {
    pub id: CheckpointId,
    pub manifest: String,
    pub memory: Option<CheckpointMemory>,
}

impl Source {
    pub fn require_memory(&self) -> Result<&CheckpointMemory, Failure> {
        let message =
            "The checkpoint has only files. Leave `memory` out, or take a checkpoint with `memory`.";
        self.memory.as_ref().ok_or(Failure::new(Code::NoMemory, message))
    }
}

/// Whether a checkpoint holds everything that its sandbox has written.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Coverage {
    /// Nothing can have been written since the checkpoint was taken, so the sandbox is now saved.
    Complete,
    MayLackWrites,
}

/// Records a checkpoint that has the same content as an earlier one, for a sandbox that is saved.
pub async fn record_existing(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    label: &NewCheckpoint,
    manifest: String,
) -> Result<Checkpoint> {
    record(db, sandbox, label, &StoredVolume::existing(manifest), Coverage::Complete).await
}

/// Records a checkpoint and makes it the sandbox's current checkpoint. A Run's checkpoint raises the
/// revision. Idempotent.
pub async fn record(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    label: &NewCheckpoint,
    stored: &StoredVolume,
    coverage: Coverage,
) -> Result<Checkpoint> {
    let earlier = sqlx::query_as!(
        Checkpoint,
        r#"SELECT id, seq, kind, name, run_id, parent_id, revision, created_at, memory IS NOT NULL AS "memory!"
        FROM checkpoints WHERE id = $1"#,
        label.id.as_str()
    );
    if let Some(recorded) = earlier.fetch_optional(&mut *db).await? {
        return Ok(recorded);
    }
    ensure!(stored.parent.is_none() || stored.parent == sandbox.manifest, garbage::maybe_collected());
    garbage::claim(db, sandbox, &stored.new_objects, Billing::Billed).await?;
    let checkpoint = sqlx::query_as!(
        Checkpoint,
        r#"WITH sandbox AS (
            UPDATE sandboxes SET checkpoint_id = $1, manifest = $6, unsaved = unsaved AND NOT $7,
                revision = revision + ($3 = 'run')::int, stored_bytes = stored_bytes + $8, meter_at = now()
            WHERE id = $2 RETURNING revision
        )
        INSERT INTO checkpoints (id, sandbox_id, kind, name, run_id, manifest, memory, processes, revision, parent_id)
        SELECT $1, $2, $3, $4, $5, $6, $9, $10, revision, (SELECT checkpoint_id FROM sandboxes WHERE id = $2)
        FROM sandbox
        RETURNING id, seq, kind, name, run_id, parent_id, revision, created_at, memory IS NOT NULL AS "memory!""#,
        label.id.as_str(),
        sandbox.id.as_str(),
        label.kind.as_str(),
        label.name,
        label.run_id as _,
        stored.manifest,
        coverage == Coverage::Complete,
        stored.new_bytes(),
        label.memory.as_ref().map(|memory| Json(&memory.stored)) as _,
        label.memory.as_ref().map(|memory| &memory.processes)
    )
    .fetch_one(&mut *db)
    .await?;
    expire(db, sandbox).await?;
    Ok(checkpoint)
}

/// A statement that deletes the unused checkpoints `c` of sandbox `$1` that meet a condition. A checkpoint is
/// in use if it is initial or current, backs up a commit, or is needed by an unfinished job or batch.
macro_rules! delete_unused {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query!(
            "DELETE FROM checkpoints c WHERE c.sandbox_id = $1 AND c.kind <> 'initial'
                AND NOT EXISTS (SELECT FROM sandboxes WHERE id = $1 AND checkpoint_id = c.id)
                AND NOT EXISTS (SELECT FROM commits WHERE checkpoint_id = c.id)
                AND NOT EXISTS (
                    SELECT FROM batch_bases JOIN batches b ON b.id = batch_id
                    WHERE checkpoint_id = c.id AND finished_at IS NULL
                )
                AND NOT EXISTS (
                    SELECT FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL AND work ->> 'snapshot_id' = c.id
                )
                AND " + $condition,
            $($argument),+
        )
    };
}

/// Deletes the oldest unnamed checkpoints beyond the limit.
async fn expire(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    delete_unused!(
        "c.id IN (
            SELECT id FROM (
                SELECT id, kind, row_number() OVER (PARTITION BY kind = 'auto' ORDER BY seq DESC) AS age
                FROM checkpoints WHERE sandbox_id = $1 AND name IS NULL AND kind <> 'initial'
            ) unnamed
            WHERE age > CASE kind WHEN 'auto' THEN 1 ELSE $2 END
        )",
        sandbox.id.as_str(),
        MAX_UNNAMED
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn delete(db: &mut PgConnection, sandbox: &Sandbox, id: &str) -> Result<()> {
    source(db, &sandbox.id, id).await?;
    let deleted = delete_unused!("c.id = $2", sandbox.id.as_str(), id).execute(db).await?;
    let message = "The checkpoint is the initial or the current one, or an unfinished job or batch needs it.";
    ensure!(deleted.rows_affected() == 1, Failure::new(Code::InUse, message));
    Ok(())
}

/// Deletes the checkpoints with this name. One that is in use only loses its name, and so expires like any other.
pub(crate) async fn discard_named(db: &mut PgConnection, sandbox: &Sandbox, name: &str) -> Result<()> {
    // If such a checkpoint is the current one, a parent with the same content can take its place.
    sqlx::query!(
        "UPDATE sandboxes s SET checkpoint_id = parent.id
        FROM checkpoints c JOIN checkpoints parent ON parent.id = c.parent_id
        WHERE s.id = $1 AND c.id = s.checkpoint_id AND c.name = $2
            AND parent.sandbox_id = $1 AND parent.manifest = c.manifest",
        sandbox.id.as_str(),
        name
    )
    .execute(&mut *db)
    .await?;
    delete_unused!("c.name = $2", sandbox.id.as_str(), name).execute(&mut *db).await?;
    sqlx::query!(
        "UPDATE checkpoints SET name = NULL WHERE sandbox_id = $1 AND name = $2",
        sandbox.id.as_str(),
        name
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Marks the sandbox as saved: nothing was written since its current checkpoint.
pub async fn mark_saved(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!("UPDATE sandboxes SET unsaved = false WHERE id = $1", sandbox.id.as_str())
        .execute(db)
        .await?;
    Ok(())
}

/// Fails unless the sandbox has a checkpoint with this id.
pub async fn source(db: &mut PgConnection, sandbox: &SandboxId, id: &str) -> Result<Source> {
    let query = sqlx::query!(
        r#"SELECT id, manifest, memory AS "memory: Json<StoredMemory>", processes FROM checkpoints
        WHERE id = $1 AND sandbox_id = $2"#,
        id,
        sandbox.as_str()
    );
    let row = query.fetch_optional(db).await?.ok_or(Failure::not_found("checkpoint in this Environment"))?;
    let memory = row
        .memory
        .zip(row.processes)
        .map(|(stored, processes)| CheckpointMemory { stored: stored.0, processes });
    Ok(Source { id: row.id, manifest: row.manifest, memory })
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Checkpoint>> {
    let query = sqlx::query_as!(
        Checkpoint,
        r#"SELECT id, seq, kind, name, run_id, parent_id, revision, created_at, memory IS NOT NULL AS "memory!"
        FROM checkpoints WHERE sandbox_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3"#,
        sandbox.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |checkpoint| checkpoint.seq))
}
