//! The sandbox behind each App and Environment, and its changes of state.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection};
use utoipa::ToSchema;

use crate::events::{self, EventKind, Reason};
use crate::failure::{Code, Failure};
use crate::id::{AccountId, CheckpointId, SandboxId, WorkerId};
use crate::jobs::{self, JobStatus};
use crate::placement;

names! {
    /// The only way in which the engine tells Apps from Environments.
    Profile { App, Environment }
}

names! {
    /// Fixed at creation, inherited by forks and respected by placement.
    Isolation { Microvm, Container }
}

names! {
    State {
        Stopped,
        Starting,
        Running,
        /// The guest is halted in memory, and equals its last checkpoint.
        Paused,
        /// Paused, with the guest's memory on its worker's disk.
        Hibernated,
        Stopping,
        Failed,
    }
}

impl Profile {
    pub fn default_resources(self) -> Resources {
        let disk_mib = match self {
            Self::App => 768,
            Self::Environment => 10_240,
        };
        Resources { cpus: 1, memory_mib: 2048, disk_mib }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, FromRow, ToSchema)]
pub struct Resources {
    pub cpus: i32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: i32,
    /// What the sandbox can write, beside its image.
    #[serde(rename = "diskMiB")]
    pub disk_mib: i32,
}

/// What a sandbox is made of. It never changes.
#[derive(Debug, Clone, FromRow)]
pub struct Spec {
    pub profile: Profile,
    pub isolation: Isolation,
    pub image_name: String,
    pub image_digest: String,
    #[sqlx(flatten)]
    pub resources: Resources,
}

#[derive(Debug, Clone, FromRow)]
pub struct Sandbox {
    pub id: SandboxId,
    pub account_id: AccountId,
    /// The id of the App or Environment.
    pub owner_id: String,
    #[sqlx(flatten)]
    pub spec: Spec,
    pub state: State,
    pub worker_id: Option<WorkerId>,
    pub last_worker_id: Option<WorkerId>,
    /// Rises whenever the sandbox is given to a worker or taken from one.
    pub epoch: i64,
    pub checkpoint_id: Option<CheckpointId>,
    pub manifest: Option<String>,
    /// Whether user code may have written since the last checkpoint.
    pub unsaved: bool,
    /// The digest of the memory image that the sandbox may resume from, once.
    pub memory_image: Option<String>,
    pub revision: i64,
}

/// Why the last start failed.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SandboxError {
    pub code: Code,
    pub message: String,
    pub at: DateTime<Utc>,
    /// When a request will try the start again.
    pub retry_at: DateTime<Utc>,
}

pub async fn create(
    db: &mut PgConnection,
    account: &AccountId,
    owner_id: &str,
    spec: &Spec,
    reason: Reason,
) -> Result<Sandbox> {
    let sandbox: Sandbox = sqlx::query_as(
        "INSERT INTO sandboxes
            (id, account_id, owner_id, profile, isolation, image_name, image_digest, cpus, memory_mib, disk_mib)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) RETURNING *",
    )
    .bind(SandboxId::random())
    .bind(account)
    .bind(owner_id)
    .bind(spec.profile)
    .bind(spec.isolation)
    .bind(&spec.image_name)
    .bind(&spec.image_digest)
    .bind(spec.resources.cpus)
    .bind(spec.resources.memory_mib)
    .bind(spec.resources.disk_mib)
    .fetch_one(&mut *db)
    .await?;
    events::record(db, &sandbox.id, EventKind::Created, reason, None).await?;
    Ok(sandbox)
}

/// Returns `None` for a deleted sandbox, as the functions below do.
pub async fn read(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    let select = "SELECT * FROM sandboxes WHERE id = $1 AND deleted_at IS NULL";
    Ok(sqlx::query_as(select).bind(id).fetch_optional(db).await?)
}

pub async fn lock(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    let select = "SELECT * FROM sandboxes WHERE id = $1 AND deleted_at IS NULL FOR NO KEY UPDATE";
    Ok(sqlx::query_as(select).bind(id).fetch_optional(db).await?)
}

/// Also returns `None` if someone else has the lock.
pub async fn try_lock(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    let select = "SELECT * FROM sandboxes WHERE id = $1 AND deleted_at IS NULL FOR NO KEY UPDATE SKIP LOCKED";
    Ok(sqlx::query_as(select).bind(id).fetch_optional(db).await?)
}

/// Changes the state, with an event. `failure` says what went wrong, if that is the reason.
pub async fn transition(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    state: State,
    reason: Reason,
    failure: Option<&Failure>,
) -> Result<()> {
    if sandbox.state == state {
        return Ok(());
    }
    let now = Utc::now();
    let error = failure.filter(|_| state == State::Failed).map(|failure| {
        Json(SandboxError { code: failure.code, message: failure.message.clone(), at: now, retry_at: now })
    });
    let update = "UPDATE sandboxes SET state = $2, error = $3, active_at = now() WHERE id = $1";
    sqlx::query(update).bind(&sandbox.id).bind(state).bind(error).execute(&mut *db).await?;
    let kind = match state {
        State::Stopped => EventKind::Stopped,
        State::Starting => EventKind::Starting,
        State::Running => EventKind::Running,
        State::Paused => EventKind::Paused,
        State::Hibernated => EventKind::Hibernated,
        State::Stopping => EventKind::Stopping,
        State::Failed => EventKind::Failed,
    };
    events::record(db, &sandbox.id, kind, reason, failure.map(|failure| failure.message.as_str())).await
}

/// Comes before anything in the guest may write.
pub async fn mark_unsaved(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    if !sandbox.unsaved {
        sqlx::query("UPDATE sandboxes SET unsaved = true WHERE id = $1")
            .bind(&sandbox.id)
            .execute(db)
            .await?;
    }
    Ok(())
}

pub async fn set_memory_image(db: &mut PgConnection, sandbox: &Sandbox, digest: Option<&str>) -> Result<()> {
    sqlx::query("UPDATE sandboxes SET memory_image = $2 WHERE id = $1")
        .bind(&sandbox.id)
        .bind(digest)
        .execute(db)
        .await?;
    Ok(())
}

/// For a change of files that no checkpoint records.
pub async fn raise_revision(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query("UPDATE sandboxes SET revision = revision + 1 WHERE id = $1")
        .bind(&sandbox.id)
        .execute(db)
        .await?;
    Ok(())
}

/// Deletes the sandbox and its owner, in any state and without a worker: the worker that holds it
/// finds its epoch gone, and ends the guest.
pub async fn delete(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let failure = Failure::new(Code::Cancelled, "The sandbox was deleted.");
    for job in jobs::open(db, &sandbox.id).await? {
        jobs::abandon(db, &job, JobStatus::Cancelled, &failure).await?;
    }
    placement::release(db, sandbox).await?;
    sqlx::query(
        "WITH app AS (DELETE FROM apps WHERE sandbox_id = $1),
              environment AS (DELETE FROM environments WHERE sandbox_id = $1),
              checkpoints AS (DELETE FROM checkpoints WHERE sandbox_id = $1),
              events AS (DELETE FROM events WHERE sandbox_id = $1),
              -- A Run's output is deleted with its Environment, and its job holds a copy.
              runs AS (UPDATE jobs SET result = NULL WHERE owner_id = $2 AND kind = 'run')
         UPDATE sandboxes SET deleted_at = now(), state = 'stopped', checkpoint_id = NULL, manifest = NULL
         WHERE id = $1",
    )
    .bind(&sandbox.id)
    .bind(&sandbox.owner_id)
    .execute(&mut *db)
    .await?;
    match &sandbox.worker_id {
        Some(worker) => placement::deliver(db, worker, &sandbox.id).await,
        None => Ok(()),
    }
}
