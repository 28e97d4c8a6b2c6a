//! The rows of checkpoints. A row is written last, once its manifest and packs are in the store.

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use super::garbage;
use super::sandboxes::Sandbox;
use crate::db::page::{Page, Window};
use crate::failure::{Code, Failure};
use crate::id::{CheckpointId, RunId, SandboxId};
use crate::manifest::Stored;

const KEPT: i32 = 100;

names! {
    CheckpointKind { Initial, Run, Manual, Rollback, Fork, Auto }
}

names! {
    CheckpointStatus { Pending, Ready, Failed }
}

impl CheckpointStatus {
    pub(crate) fn of(checkpoint: &Option<CheckpointId>, settled: bool) -> Self {
        match (checkpoint, settled) {
            (Some(_), _) => Self::Ready,
            (None, true) => Self::Failed,
            (None, false) => Self::Pending,
        }
    }
}

#[derive(Debug, Clone, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// What other requests take as a `snapshotId`.
    pub id: CheckpointId,
    #[serde(skip)]
    pub seq: i64,
    pub kind: CheckpointKind,
    pub name: Option<String>,
    pub run_id: Option<RunId>,
    /// The checkpoint that was current before it, which may be gone by now. For a fork's first, its source's.
    pub parent_id: Option<CheckpointId>,
    pub revision: i64,
    #[serde(skip)]
    pub manifest: String,
    pub created_at: DateTime<Utc>,
}

/// What a checkpoint is for.
#[derive(Debug, Clone)]
pub struct Label {
    pub id: CheckpointId,
    pub kind: CheckpointKind,
    pub name: Option<String>,
    pub run_id: Option<RunId>,
}

impl Label {
    pub fn new(kind: CheckpointKind) -> Self {
        Self { id: CheckpointId::random(), kind, name: None, run_id: None }
    }
}

/// The columns of a [`Checkpoint`].
macro_rules! columns {
    () => {
        "id, seq, kind, name, run_id, parent_id, revision, manifest, created_at"
    };
}

/// Records a checkpoint as the sandbox's current one. A Run's raises the revision. `complete`
/// says that nothing can have been written since it was taken. Repeating this changes nothing.
pub async fn record(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    label: &Label,
    stored: &Stored,
    complete: bool,
) -> Result<Checkpoint> {
    let select =
        sqlx::query_as(concat!("SELECT ", columns!(), " FROM checkpoints WHERE id = $1")).bind(&label.id);
    if let Some(recorded) = select.fetch_optional(&mut *db).await? {
        return Ok(recorded);
    }
    garbage::claim(db, sandbox, stored).await?;
    let checkpoint = sqlx::query_as(
        concat!("WITH sandbox AS (
             UPDATE sandboxes SET checkpoint_id = $1, manifest = $6, unsaved = unsaved AND NOT $7,
                 revision = revision + ($3 = 'run')::int, meter_at = now(), stored_bytes = stored_bytes + $8
             WHERE id = $2 RETURNING revision
         )
         INSERT INTO checkpoints (id, sandbox_id, kind, name, run_id, manifest, revision, parent_id)
         SELECT $1, $2, $3, $4, $5, $6, revision, (SELECT checkpoint_id FROM sandboxes WHERE id = $2) FROM sandbox RETURNING ", columns!()),
    )
    .bind(&label.id)
    .bind(&sandbox.id)
    .bind(label.kind)
    .bind(&label.name)
    .bind(&label.run_id)
    .bind(&stored.manifest)
    .bind(complete)
    .bind(stored.packs.iter().map(|(_, bytes)| bytes).sum::<i64>())
    .fetch_one(&mut *db)
    .await?;
    expire(db, sandbox).await.map(|()| checkpoint)
}

/// The condition that nothing depends on the checkpoint `c` of the sandbox `$1`.
macro_rules! unused {
    () => {
        " c.sandbox_id = $1 AND c.kind <> 'initial'
          AND NOT EXISTS (SELECT FROM sandboxes WHERE id = $1 AND checkpoint_id = c.id)
          AND NOT EXISTS (SELECT FROM commits WHERE checkpoint_id = c.id)
          AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL AND work ->> 'snapshot_id' = c.id) "
    };
}

/// Keeps what is used, the named ones, the newest automatic one and the newest others.
async fn expire(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let delete = concat!(
        "DELETE FROM checkpoints c USING (
             SELECT id, row_number() OVER (PARTITION BY kind = 'auto' ORDER BY seq DESC) AS age
             FROM checkpoints WHERE sandbox_id = $1 AND name IS NULL AND kind <> 'initial'
         ) unnamed
         WHERE c.id = unnamed.id AND age > CASE c.kind WHEN 'auto' THEN 1 ELSE $2 END AND",
        unused!()
    );
    sqlx::query(delete).bind(&sandbox.id).bind(KEPT).execute(db).await?;
    Ok(())
}

pub async fn delete(db: &mut PgConnection, sandbox: &Sandbox, id: &str) -> Result<()> {
    get(db, &sandbox.id, id).await?;
    let delete = concat!("DELETE FROM checkpoints c WHERE id = $2 AND", unused!());
    let deleted = sqlx::query(delete).bind(&sandbox.id).bind(id).execute(db).await?;
    let message = "The checkpoint is the initial or the current one, or a fork or rollback waits for it.";
    ensure!(deleted.rows_affected() == 1, Failure::new(Code::InUse, message));
    Ok(())
}

/// Notes that the current checkpoint still holds everything.
pub async fn confirm(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query("UPDATE sandboxes SET unsaved = false WHERE id = $1").bind(&sandbox.id).execute(db).await?;
    Ok(())
}

pub async fn get(db: &mut PgConnection, sandbox: &SandboxId, id: &str) -> Result<Checkpoint> {
    let select = concat!("SELECT ", columns!(), " FROM checkpoints WHERE id = $1 AND sandbox_id = $2");
    let checkpoint = sqlx::query_as(select).bind(id).bind(sandbox).fetch_optional(db).await?;
    Ok(checkpoint.ok_or(Failure::not_found("checkpoint in this Environment"))?)
}

pub async fn list(pool: &PgPool, sandbox: &SandboxId, window: Window) -> Result<Page<Checkpoint>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM checkpoints WHERE seq < $1 AND sandbox_id = $3 ORDER BY seq DESC LIMIT $2"
    );
    let rows = window.query(select).bind(sandbox).fetch_all(pool).await?;
    Ok(window.page(rows, |checkpoint: &Checkpoint| checkpoint.seq))
}
