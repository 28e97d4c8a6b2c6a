//! The sandbox behind each App and Environment, and its changes of state.

use anyhow::Result;
use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection};
use utoipa::ToSchema;

use super::events::{self, EventKind, Reason};
use super::jobs::{self, JobStatus};
use super::placement;
use crate::accounts::Scope;
use crate::apps::deployments;
use crate::failure::{Code, Failure};
use crate::id::{AccountId, AppId, CheckpointId, ProjectId, SandboxId, WorkerId};

/// The wait after a failed start doubles from a second up to this.
const RETRY_LIMIT_SECONDS: i64 = 300;

names! {
    /// The only way in which the engine tells Apps, their deployments and Environments apart.
    Profile { App, Production, Environment }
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
            Self::App | Self::Production => 768,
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

/// What a sandbox is made of, and where it belongs. It never changes, and forks inherit it.
#[derive(Debug, Clone, FromRow)]
pub struct Spec {
    pub project_id: Option<ProjectId>,
    /// The App that it is a deployment of.
    pub app_id: Option<AppId>,
    pub template_digest: Option<String>,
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
    /// The id of the App, deployment or Environment.
    pub owner_id: String,
    #[sqlx(flatten)]
    pub spec: Spec,
    pub state: State,
    #[sqlx(json(nullable))]
    pub error: Option<SandboxError>,
    pub start_failures: i32,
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
    /// Whether the network's rules have changed since its worker took them.
    pub rules_changed: bool,
    /// The public name under which this guest's server was started.
    pub server_host: Option<String>,
    /// Until then, a terminal's use keeps it from pausing.
    pub awake_until: DateTime<Utc>,
}

impl Sandbox {
    /// The App or Environment that clients know it by.
    pub fn client_id(&self) -> &str {
        self.spec.app_id.as_ref().map_or(&self.owner_id, AppId::as_str)
    }
}

/// Why the last start failed.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SandboxError {
    pub code: Code,
    pub message: String,
    pub at: DateTime<Utc>,
    /// Until then, only an explicit start or an async request tries again.
    pub retry_at: DateTime<Utc>,
}

/// The columns of a [`Sandbox`].
macro_rules! sandbox_columns {
    () => {
        "id, account_id, owner_id, project_id, app_id, template_digest, profile, isolation, image_name, image_digest,
         cpus, memory_mib, disk_mib, state, error, start_failures, worker_id, last_worker_id, epoch, checkpoint_id,
         manifest, unsaved, memory_image, revision, rules_changed, server_host, awake_until"
    };
}
pub(crate) use sandbox_columns;

pub async fn create(
    db: &mut PgConnection,
    account: &AccountId,
    owner_id: &str,
    spec: &Spec,
    reason: Reason,
) -> Result<Sandbox> {
    let sandbox: Sandbox = sqlx::query_as(
        concat!("INSERT INTO sandboxes
            (id, account_id, owner_id, profile, isolation, image_name, image_digest, cpus, memory_mib, disk_mib,
             project_id, template_digest, app_id)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13) RETURNING ", sandbox_columns!()),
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
    .bind(&spec.project_id)
    .bind(&spec.template_digest)
    .bind(&spec.app_id)
    .fetch_one(&mut *db)
    .await?;
    events::record(db, &sandbox.id, EventKind::Created, reason, None).await?;
    Ok(sandbox)
}

/// Returns `None` for a deleted sandbox, as the functions below do.
pub async fn read(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    let select =
        concat!("SELECT ", sandbox_columns!(), " FROM sandboxes WHERE id = $1 AND deleted_at IS NULL");
    Ok(sqlx::query_as(select).bind(id).fetch_optional(db).await?)
}

pub async fn lock(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    let select = concat!(
        "SELECT ",
        sandbox_columns!(),
        " FROM sandboxes WHERE id = $1 AND deleted_at IS NULL FOR NO KEY UPDATE"
    );
    Ok(sqlx::query_as(select).bind(id).fetch_optional(db).await?)
}

/// The check behind each write of a worker: it holds the sandbox under this epoch, and its id.
pub async fn lock_held(
    db: &mut PgConnection,
    id: &SandboxId,
    epoch: i64,
    home: &str,
) -> Result<Option<Sandbox>> {
    let select = concat!(
        "SELECT ",
        sandbox_columns!(),
        " FROM sandboxes s WHERE id = $1 AND epoch = $2 AND deleted_at IS NULL
                      AND EXISTS (SELECT FROM workers WHERE home = $3) FOR NO KEY UPDATE"
    );
    Ok(sqlx::query_as(select).bind(id).bind(epoch).bind(home).fetch_optional(db).await?)
}

fn not_found(owner_id: &str) -> Failure {
    Failure::not_found(if owner_id.starts_with("app_") { "App" } else { "Environment" })
}

macro_rules! select_owned {
    ($locking:literal) => {
        concat!(
            "SELECT ",
            sandbox_columns!(),
            " FROM sandboxes s WHERE owner_id = $1 AND deleted_at IS NULL AND",
            in_scope!(2, 3),
            $locking
        )
    };
}

/// The sandbox of an App or Environment. This is where a token's scope is checked.
pub async fn find(db: &mut PgConnection, scope: &Scope, owner_id: &str) -> Result<Sandbox> {
    let select = sqlx::query_as(select_owned!("")).bind(owner_id).bind(&scope.account_id).bind(&scope.within);
    Ok(select.fetch_optional(db).await?.ok_or(not_found(owner_id))?)
}

pub async fn find_and_lock(db: &mut PgConnection, scope: &Scope, owner_id: &str) -> Result<Sandbox> {
    let select = sqlx::query_as(select_owned!("FOR NO KEY UPDATE"))
        .bind(owner_id)
        .bind(&scope.account_id)
        .bind(&scope.within);
    Ok(select.fetch_optional(db).await?.ok_or(not_found(owner_id))?)
}

/// Notes activity. Returns the address of the sandbox's worker, if its files can be read there now.
pub async fn visit(db: &mut PgConnection, id: &SandboxId) -> Result<Option<String>> {
    let select = concat!(touch!(), "SELECT address FROM sandboxes s JOIN workers w ON w.id = s.worker_id WHERE s.id = $1 AND state = 'running'
                      AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL AND kind = 'initialize')");
    Ok(sqlx::query_scalar(select).bind(id).fetch_optional(db).await?)
}

pub async fn keep_awake(db: &mut PgConnection, id: &SandboxId, time: std::time::Duration) -> Result<()> {
    sqlx::query("UPDATE sandboxes SET awake_until = now() + $2 WHERE id = $1 AND state = 'running'")
        .bind(id)
        .bind(time)
        .execute(db)
        .await?;
    Ok(())
}

/// Also returns `None` if someone else has the lock.
pub async fn try_lock(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    let select = concat!(
        "SELECT ",
        sandbox_columns!(),
        " FROM sandboxes WHERE id = $1 AND deleted_at IS NULL FOR NO KEY UPDATE SKIP LOCKED"
    );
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
    let retry_at =
        now + TimeDelta::seconds((1 << sandbox.start_failures.clamp(0, 9)).min(RETRY_LIMIT_SECONDS));
    let error = failure.filter(|_| state == State::Failed).map(|failure| {
        Json(SandboxError { code: failure.code, message: failure.message.clone(), at: now, retry_at })
    });
    let update = "UPDATE sandboxes SET state = $2, error = $3, active_at = now(),
                      server_host = CASE WHEN $2 NOT IN ('stopped', 'starting', 'failed') THEN server_host END,
                      awake_until = CASE WHEN $2 IN ('stopped', 'failed') THEN 'epoch' ELSE awake_until END,
                      start_failures = CASE $2 WHEN 'failed' THEN start_failures + 1 WHEN 'running' THEN 0 ELSE start_failures END,
                      ran = ran + greatest(now() - running_since, '0'), meter_at = now(),
                      running_since = CASE WHEN $2 IN ('running', 'stopping') THEN now() END
                  WHERE id = $1";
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
    for deployed in deployments::lock_sandboxes(db, sandbox).await? {
        Box::pin(delete(db, &deployed)).await?;
    }
    let failure = Failure::new(Code::Cancelled, "The sandbox was deleted.");
    for job in jobs::open(db, &sandbox.id).await? {
        jobs::abandon(db, &job, JobStatus::Cancelled, &failure).await?;
    }
    placement::release(db, sandbox).await?;
    sqlx::query(
        "WITH app AS (DELETE FROM apps WHERE sandbox_id = $1),
              environment AS (DELETE FROM environments WHERE sandbox_id = $1),
              deployment AS (UPDATE deployments SET sandbox_id = NULL WHERE id = $2),
         checkpoints AS (DELETE FROM checkpoints WHERE sandbox_id = $1),
              events AS (DELETE FROM events WHERE sandbox_id = $1),
              tokens AS (DELETE FROM tokens WHERE within = $2),
              -- A Run's output is deleted with its Environment, and its job holds a copy.
              runs AS (UPDATE jobs SET result = NULL WHERE owner_id = $2 AND kind = 'run')
         UPDATE sandboxes SET deleted_at = now(), state = 'stopped', checkpoint_id = NULL, manifest = NULL,
             image_digest = NULL, purging = true,
             ran = ran + greatest(now() - running_since, '0'), running_since = NULL, meter_at = now()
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
