//! The sandbox behind each App, deployment, Environment and build, and its changes of state.

use std::time::Duration;

use anyhow::{Context, Result};
use berm_types::events::{EventKind, Reason};
use berm_types::failure::Failure;
use berm_types::id::{AccountId, AppId, CheckpointId, EventId, ProjectId, SandboxId, WorkerId};
use berm_types::sandboxes::{Isolation, Resources, SandboxError};
use berm_types::string_enum;
use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use sqlx::types::Json;

use super::account_events::{self, Subject};
use super::events;
use super::scope::Scope;

/// The wait after a failed start doubles from a second up to this.
const RETRY_LIMIT_SECONDS: i64 = 300;

string_enum! {
    /// The only way in which the engine tells Apps, their deployments, Environments and builds apart.
    Profile { App, Production, Environment, Build }
}

string_enum! {
    State {
        Stopped,
        Starting,
        Running,
        /// The guest is halted in memory, and equals its last checkpoint.
        Paused,
        /// Paused, with the guest's memory in the store. Any worker can resume it.
        Hibernated,
        Stopping,
        Failed,
    }
}

string_enum! {
    /// The state that a client has asked for, if the client decides when its sandbox pauses.
    RequestedState {
        /// The sandbox does not pause for being idle.
        Awake,
        /// The client's calls and the sandbox's visitors do not wake it.
        Paused,
    }
}

impl Profile {
    pub fn default_resources(self) -> Resources {
        let disk_mib = match self {
            Self::App | Self::Production => 768,
            Self::Environment | Self::Build => 10_240,
        };
        Resources { cpus: 1, memory_mib: 2048, disk_mib }
    }
}

/// A sandbox's configuration and ownership. It never changes, and forks inherit it.
#[derive(Debug, Clone)]
pub struct Spec {
    pub project_id: Option<ProjectId>,
    /// For a deployment's sandbox, the App that was deployed.
    pub app_id: Option<AppId>,
    pub template_digest: Option<String>,
    pub profile: Profile,
    pub isolation: Isolation,
    pub image_name: String,
    pub image_digest: String,
    /// For a built image, the checkpoint that the volume starts as.
    pub image_manifest: Option<String>,
    /// An Environment's working folder, if that is not the default.
    pub workspace: Option<String>,
    pub resources: Resources,
}

/// A guest's memory in the store. This is stored as JSON, in format 1: a new field needs a default, and any
/// other change needs a migration.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredMemory {
    /// The manifest of the guest's RAM.
    pub ram: String,
    /// The manifest of the state of the guest's CPUs and devices.
    pub devices: String,
    /// Names the VMM, the CPU and the agent's protocol. Only a worker with the same platform can load the memory.
    pub platform: String,
    /// Whether a process that was given secrets was still there.
    pub has_secrets: bool,
}

#[derive(Debug, Clone)]
pub struct Sandbox {
    pub id: SandboxId,
    pub account_id: AccountId,
    /// The id of the App, deployment or Environment.
    pub owner_id: String,
    pub spec: Spec,
    pub state: State,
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
    /// The memory that was stored last, if the guest has lived on since. See [`super::memory`].
    pub memory: Option<StoredMemory>,
    pub revision: i64,
    /// Whether the network rules have changed since the worker last loaded them.
    pub rules_changed: bool,
    /// The public name under which this guest's server was started.
    pub server_host: Option<String>,
    /// Terminal activity keeps the sandbox from pausing until this time.
    pub awake_until: DateTime<Utc>,
    pub requested_state: Option<RequestedState>,
}

impl Sandbox {
    /// The id of the App or Environment under which clients see this sandbox.
    pub fn client_id(&self) -> &str {
        self.spec.app_id.as_ref().map_or(&self.owner_id, AppId::as_str)
    }

    /// The memory to resume from, if the sandbox is hibernated.
    pub fn hibernated_memory(&self) -> Option<&StoredMemory> {
        self.memory.as_ref().filter(|_| self.state == State::Hibernated)
    }
}

/// The flat database row of a [`Sandbox`].
struct Row {
    id: SandboxId,
    account_id: AccountId,
    owner_id: String,
    project_id: Option<ProjectId>,
    app_id: Option<AppId>,
    template_digest: Option<String>,
    profile: Profile,
    isolation: Isolation,
    image_name: String,
    image_digest: String,
    image_manifest: Option<String>,
    workspace: Option<String>,
    cpus: i32,
    memory_mib: i32,
    disk_mib: i32,
    state: State,
    error: Option<SandboxError>,
    start_failures: i32,
    worker_id: Option<WorkerId>,
    last_worker_id: Option<WorkerId>,
    epoch: i64,
    checkpoint_id: Option<CheckpointId>,
    manifest: Option<String>,
    unsaved: bool,
    memory: Option<Json<StoredMemory>>,
    revision: i64,
    rules_changed: bool,
    server_host: Option<String>,
    awake_until: DateTime<Utc>,
    requested_state: Option<RequestedState>,
}

impl From<Row> for Sandbox {
    fn from(row: Row) -> Self {
        let spec = Spec {
            project_id: row.project_id,
            app_id: row.app_id,
            template_digest: row.template_digest,
            profile: row.profile,
            isolation: row.isolation,
            image_name: row.image_name,
            image_digest: row.image_digest,
            image_manifest: row.image_manifest,
            workspace: row.workspace,
            resources: Resources { cpus: row.cpus, memory_mib: row.memory_mib, disk_mib: row.disk_mib },
        };
        Self {
            id: row.id,
            account_id: row.account_id,
            owner_id: row.owner_id,
            spec,
            state: row.state,
            error: row.error,
            start_failures: row.start_failures,
            worker_id: row.worker_id,
            last_worker_id: row.last_worker_id,
            epoch: row.epoch,
            checkpoint_id: row.checkpoint_id,
            manifest: row.manifest,
            unsaved: row.unsaved,
            memory: row.memory.map(|memory| memory.0),
            revision: row.revision,
            rules_changed: row.rules_changed,
            server_host: row.server_host,
            awake_until: row.awake_until,
            requested_state: row.requested_state,
        }
    }
}

/// A query for the sandboxes `s` that meet a condition and are not deleted.
macro_rules! select_sandboxes {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            Row,
            r#"SELECT id, account_id, owner_id, project_id, app_id, template_digest, profile, isolation, image_name,
                image_digest AS "image_digest!", cpus, memory_mib, disk_mib, state, error, start_failures, worker_id,
                last_worker_id, epoch, checkpoint_id, manifest, unsaved, memory AS "memory: _", revision, rules_changed,
                server_host, awake_until, requested_state, image_manifest, workspace
            FROM sandboxes s WHERE deleted_at IS NULL AND "# + $condition,
            $($argument),+
        )
        .map(Sandbox::from)
    };
}

pub async fn create(
    db: &mut PgConnection,
    account: &AccountId,
    owner_id: &str,
    spec: &Spec,
    reason: Reason,
) -> Result<Sandbox> {
    let id = SandboxId::random();
    sqlx::query!(
        "INSERT INTO sandboxes (id, account_id, owner_id, profile, isolation, image_name, image_digest, cpus,
            memory_mib, disk_mib, project_id, template_digest, app_id, workspace, image_manifest, manifest,
            last_worker_id)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $15,
            (SELECT worker_id FROM layers WHERE account_id = $2 AND manifest = $15 LIMIT 1))",
        id.as_str(),
        account.as_str(),
        owner_id,
        spec.profile.as_str(),
        spec.isolation.as_str(),
        spec.image_name,
        spec.image_digest,
        spec.resources.cpus,
        spec.resources.memory_mib,
        spec.resources.disk_mib,
        spec.project_id as _,
        spec.template_digest,
        spec.app_id as _,
        spec.workspace,
        spec.image_manifest,
    )
    .execute(&mut *db)
    .await?;
    events::record(db, &id, EventKind::Created, reason, None).await?;
    reread(db, &id).await
}

/// Returns `None` for a deleted sandbox, as the locking functions below do.
pub async fn read(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    Ok(select_sandboxes!("id = $1", id.as_str()).fetch_optional(db).await?)
}

/// The current row of a sandbox that this transaction has locked or created.
pub async fn reread(db: &mut PgConnection, id: &SandboxId) -> Result<Sandbox> {
    read(db, id).await?.context("the locked sandbox is gone")
}

pub async fn lock(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    Ok(select_sandboxes!("id = $1 FOR NO KEY UPDATE", id.as_str()).fetch_optional(db).await?)
}

/// Also returns `None` if another transaction has the lock.
pub async fn try_lock(db: &mut PgConnection, id: &SandboxId) -> Result<Option<Sandbox>> {
    Ok(select_sandboxes!("id = $1 FOR NO KEY UPDATE SKIP LOCKED", id.as_str()).fetch_optional(db).await?)
}

/// Locks the sandbox for a write by its worker. This is the fencing check: returns `None` unless the sandbox
/// still has this epoch, and the process at `home` is still a registered worker.
pub async fn lock_if_epoch_matches(
    db: &mut PgConnection,
    id: &SandboxId,
    epoch: i64,
    home: &str,
) -> Result<Option<Sandbox>> {
    let query = select_sandboxes!(
        "id = $1 AND epoch = $2 AND EXISTS (SELECT FROM workers WHERE home = $3) FOR NO KEY UPDATE",
        id.as_str(),
        epoch,
        home
    );
    Ok(query.fetch_optional(db).await?)
}

pub async fn lock_all_of_worker(db: &mut PgConnection, worker: &WorkerId) -> Result<Vec<Sandbox>> {
    Ok(select_sandboxes!("worker_id = $1 ORDER BY id FOR NO KEY UPDATE", worker.as_str())
        .fetch_all(db)
        .await?)
}

/// Locks the sandboxes of the App's deployments. Always lock `parent`, the App's own sandbox, first.
pub async fn lock_dependents(db: &mut PgConnection, parent: &Sandbox) -> Result<Vec<Sandbox>> {
    Ok(select_sandboxes!("app_id = $1 ORDER BY id FOR NO KEY UPDATE", parent.owner_id).fetch_all(db).await?)
}

/// The sandbox of an App or Environment. This is where a token's scope is checked.
pub async fn find(db: &mut PgConnection, scope: &Scope, owner_id: &str) -> Result<Sandbox> {
    let query = select_sandboxes!(
        "owner_id = $1 AND in_scope(s, $2, $3)",
        owner_id,
        scope.account_id.as_str(),
        scope.within
    );
    Ok(query.fetch_optional(db).await?.ok_or_else(|| not_found(owner_id))?)
}

pub async fn find_and_lock(db: &mut PgConnection, scope: &Scope, owner_id: &str) -> Result<Sandbox> {
    let query = select_sandboxes!(
        "owner_id = $1 AND in_scope(s, $2, $3) FOR NO KEY UPDATE",
        owner_id,
        scope.account_id.as_str(),
        scope.within
    );
    Ok(query.fetch_optional(db).await?.ok_or_else(|| not_found(owner_id))?)
}

fn not_found(owner_id: &str) -> Failure {
    Failure::not_found(if owner_id.starts_with("app_") { "App" } else { "Environment" })
}

/// Notes that the sandbox is in use. Returns its worker's address, if its files can be read there now.
pub async fn touch_and_locate(db: &mut PgConnection, id: &SandboxId) -> Result<Option<String>> {
    let query = sqlx::query_scalar!(
        "WITH touched AS (
            UPDATE sandboxes SET active_at = now() WHERE id = $1 AND active_at < now() - interval '200 ms'
        )
        SELECT address FROM sandboxes s JOIN workers w ON w.id = s.worker_id
        WHERE s.id = $1 AND state = 'running'
            AND NOT EXISTS (SELECT FROM jobs WHERE sandbox_id = $1 AND finished_at IS NULL AND kind = 'initialize')",
        id.as_str()
    );
    Ok(query.fetch_optional(db).await?)
}

/// Keeps a running sandbox from pausing for the given time.
pub async fn keep_awake(db: &mut PgConnection, id: &SandboxId, time: Duration) -> Result<()> {
    sqlx::query!(
        "UPDATE sandboxes SET awake_until = now() + interval '1 s' * $2 WHERE id = $1 AND state = 'running'",
        id.as_str(),
        time.as_secs_f64()
    )
    .execute(db)
    .await?;
    Ok(())
}

pub(crate) async fn set_requested_state(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    requested_state: RequestedState,
) -> Result<()> {
    sqlx::query!(
        "UPDATE sandboxes SET requested_state = $2 WHERE id = $1",
        sandbox.id.as_str(),
        requested_state.as_str()
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Changes the state, and records an event. `failure` says what went wrong, if that is the reason.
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
    let error = failure.filter(|_| state == State::Failed).map(|failure| start_error(sandbox, failure));
    sqlx::query!(
        "UPDATE sandboxes SET state = $2, error = $3, active_at = now(),
            server_host = CASE WHEN $2 NOT IN ('stopped', 'starting', 'failed') THEN server_host END,
            memory = CASE WHEN $2 NOT IN ('stopped', 'starting', 'failed') THEN memory END,
            awake_until = CASE WHEN $2 IN ('stopped', 'failed') THEN 'epoch' ELSE awake_until END,
            start_failures = CASE $2 WHEN 'failed' THEN start_failures + 1 WHEN 'running' THEN 0 ELSE start_failures END,
            ran = ran + greatest(now() - running_since, '0'),
            running_since = CASE WHEN $2 IN ('running', 'stopping') THEN now() END,
            hibernated_while_kept_awake = ($2 = 'hibernated' AND is_kept_awake(sandboxes)),
            meter_at = now()
        WHERE id = $1",
        sandbox.id.as_str(), state.as_str(), error as _
    ).execute(&mut *db).await?;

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

fn start_error(sandbox: &Sandbox, failure: &Failure) -> SandboxError {
    let now = Utc::now();
    let backoff_seconds = (1 << sandbox.start_failures.clamp(0, 9)).min(RETRY_LIMIT_SECONDS);
    SandboxError {
        code: failure.code,
        message: failure.message.clone(),
        at: now,
        retry_at: now + TimeDelta::seconds(backoff_seconds),
    }
}

/// Must commit before anything in the guest may write.
pub async fn mark_unsaved(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    if !sandbox.unsaved {
        sqlx::query!("UPDATE sandboxes SET unsaved = true WHERE id = $1", sandbox.id.as_str())
            .execute(db)
            .await?;
    }
    Ok(())
}

/// A container cannot hibernate. So a container that pauses with processes stays paused, and is not stopped
/// for being idle.
pub async fn set_paused_with_processes(db: &mut PgConnection, sandbox: &Sandbox, value: bool) -> Result<()> {
    if sandbox.spec.isolation == Isolation::Container {
        sqlx::query!(
            "UPDATE sandboxes SET paused_with_processes = $2 WHERE id = $1 AND paused_with_processes <> $2",
            sandbox.id.as_str(),
            value
        )
        .execute(db)
        .await?;
    }
    Ok(())
}

/// Raises the revision, for a change to files that no checkpoint records.
pub async fn raise_revision(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!("UPDATE sandboxes SET revision = revision + 1 WHERE id = $1", sandbox.id.as_str())
        .execute(db)
        .await?;
    Ok(())
}

/// Records that the guest ended without a stop. Losing unsaved work changes the files, so it raises the
/// revision.
pub async fn count_cold_restart(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "UPDATE sandboxes SET revision = revision + $2, cold_restarts = cold_restarts + 1 WHERE id = $1",
        sandbox.id.as_str(),
        i64::from(sandbox.unsaved)
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Deletes the sandbox's checkpoints and events. Its own row stays for as long as its jobs do.
pub async fn mark_deleted(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "WITH checkpoints AS (DELETE FROM checkpoints WHERE sandbox_id = $1),
            events AS (DELETE FROM events WHERE sandbox_id = $1)
        UPDATE sandboxes SET deleted_at = now(), state = 'stopped', purging = true, run_bytes = 0,
            checkpoint_id = NULL, manifest = NULL, memory = NULL, image_digest = NULL, image_manifest = NULL,
            ran = ran + greatest(now() - running_since, '0'), running_since = NULL, meter_at = now()
        WHERE id = $1",
        sandbox.id.as_str()
    )
    .execute(&mut *db)
    .await?;
    let subject = Subject::Sandbox(&sandbox.id);
    account_events::publish(db, &EventId::random(), subject, "deleted", serde_json::json!({})).await
}
