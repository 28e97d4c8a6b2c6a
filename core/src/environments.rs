//! Environments: root filesystems that take Runs, and can be forked.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::checkpoints::CheckpointStatus;
use crate::failure::{Code, Failure};
use crate::forks::ForkedFrom;
use crate::id::{AccountId, CheckpointId, EnvironmentId, SandboxId, WorkerId};
use crate::page::{Page, Window};
use crate::sandboxes::{self, Isolation, Resources, Sandbox, Spec, State};

pub type Labels = BTreeMap<String, String>;

names! {
    EnvironmentStatus { Ready, Updating, Error }
}

names! {
    RuntimeState { Stopped, Starting, Running, Paused }
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Environment {
    pub id: EnvironmentId,
    pub name: String,
    pub status: EnvironmentStatus,
    pub platform: Platform,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    pub labels_revision: i32,
    pub network_policy: NetworkPolicy,
    pub project_id: Option<String>,
    pub image: String,
    pub isolation: Isolation,
    pub resources: Resources,
    pub runtime: Runtime,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Platform {
    pub initial_checkpoint_status: CheckpointStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_checkpoint_snapshot_id: Option<CheckpointId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initial_checkpoint_error: Option<String>,
    /// Rises with each Run, and each recovery that may have lost work.
    pub workspace_revision: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<ForkedFrom>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkPolicy {
    pub mode: PolicyMode,
    pub domain_exceptions: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PolicyMode {
    AllowAll,
    BlockAll,
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    pub state: RuntimeState,
    pub worker_id: Option<WorkerId>,
    /// How often the guest ended without a stop.
    pub cold_restarts: i32,
}

#[derive(FromRow)]
struct Row {
    id: EnvironmentId,
    seq: i64,
    name: String,
    #[sqlx(json)]
    labels: Labels,
    labels_revision: i32,
    #[sqlx(json)]
    network_policy: NetworkPolicy,
    initial_checkpoint_id: Option<CheckpointId>,
    initial_error: Option<String>,
    #[sqlx(json(nullable))]
    forked_from: Option<ForkedFrom>,
    created_at: DateTime<Utc>,
    #[sqlx(flatten)]
    spec: Spec,
    state: State,
    worker_id: Option<WorkerId>,
    revision: i64,
    cold_restarts: i32,
}

macro_rules! select_environments {
    ($rest:literal) => {
        concat!(
            "SELECT e.*, profile, isolation, image_name, image_digest, cpus, memory_mib, disk_mib,
                 state, worker_id, revision, cold_restarts
             FROM environments e JOIN sandboxes s ON s.id = e.sandbox_id WHERE e.account_id = $1 ",
            $rest
        )
    };
}

impl From<Row> for Environment {
    fn from(row: Row) -> Self {
        let initial = CheckpointStatus::of(&row.initial_checkpoint_id, row.initial_error.is_some());
        let state = match row.state {
            State::Stopped | State::Failed => RuntimeState::Stopped,
            State::Starting => RuntimeState::Starting,
            State::Running | State::Stopping => RuntimeState::Running,
            State::Paused | State::Hibernated => RuntimeState::Paused,
        };
        Self {
            id: row.id,
            name: row.name,
            status: match initial {
                CheckpointStatus::Pending => EnvironmentStatus::Updating,
                CheckpointStatus::Ready => EnvironmentStatus::Ready,
                CheckpointStatus::Failed => EnvironmentStatus::Error,
            },
            platform: Platform {
                initial_checkpoint_status: initial,
                initial_checkpoint_snapshot_id: row.initial_checkpoint_id,
                initial_checkpoint_error: row.initial_error,
                workspace_revision: row.revision,
                forked_from: row.forked_from,
            },
            labels: row.labels,
            labels_revision: row.labels_revision,
            network_policy: row.network_policy,
            project_id: None,
            image: row.spec.image_name,
            isolation: row.spec.isolation,
            resources: row.spec.resources,
            runtime: Runtime {
                state,
                worker_id: row.worker_id.filter(|_| state != RuntimeState::Stopped),
                cold_restarts: row.cold_restarts,
            },
            created_at: row.created_at,
        }
    }
}

/// Adds the Environment that owns a new sandbox.
pub async fn create(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    name: &str,
    labels: &Labels,
    forked_from: Option<&ForkedFrom>,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO environments (id, account_id, sandbox_id, name, labels, forked_from)
         VALUES ($1, $2, $3, $4, $5, $6)",
    )
    .bind(&sandbox.owner_id)
    .bind(&sandbox.account_id)
    .bind(&sandbox.id)
    .bind(name)
    .bind(Json(labels))
    .bind(forked_from.map(Json))
    .execute(db)
    .await?;
    Ok(())
}

pub async fn finish_initialization(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    initial: &CheckpointId,
) -> Result<()> {
    let update = "UPDATE environments SET initial_checkpoint_id = $2 WHERE sandbox_id = $1";
    sqlx::query(update).bind(&sandbox.id).bind(initial).execute(db).await?;
    Ok(())
}

pub(crate) async fn fail_initialization(
    db: &mut PgConnection,
    sandbox: &SandboxId,
    cause: &str,
) -> Result<()> {
    let update = "UPDATE environments SET initial_error = $2 WHERE sandbox_id = $1";
    sqlx::query(update).bind(sandbox).bind(cause).execute(db).await?;
    Ok(())
}

pub(crate) fn failed(cause: &str) -> Failure {
    Failure::new(Code::EnvironmentFailed, format!("The Environment was not initialized: {cause}"))
}

/// Refuses work for an Environment whose initialization failed.
pub async fn require_usable(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let select = "SELECT initial_error FROM environments WHERE sandbox_id = $1";
    match sqlx::query_scalar::<_, Option<String>>(select).bind(&sandbox.id).fetch_one(db).await? {
        Some(cause) => bail!(failed(&cause)),
        None => Ok(()),
    }
}

pub async fn get(db: &mut PgConnection, account: &AccountId, id: &EnvironmentId) -> Result<Environment> {
    let select = select_environments!("AND e.id = $2");
    let row: Option<Row> = sqlx::query_as(select).bind(account).bind(id).fetch_optional(db).await?;
    Ok(row.ok_or(Failure::not_found("Environment"))?.into())
}

pub async fn sandbox_id(db: &mut PgConnection, account: &AccountId, id: &EnvironmentId) -> Result<SandboxId> {
    let select = "SELECT sandbox_id FROM environments WHERE id = $1 AND account_id = $2";
    let sandbox = sqlx::query_scalar(select).bind(id).bind(account).fetch_optional(db).await?;
    Ok(sandbox.ok_or(Failure::not_found("Environment"))?)
}

pub async fn lock(db: &mut PgConnection, account: &AccountId, id: &EnvironmentId) -> Result<Sandbox> {
    let sandbox = sandbox_id(db, account, id).await?;
    Ok(sandboxes::lock(db, &sandbox).await?.ok_or(Failure::not_found("Environment"))?)
}

pub async fn list(pool: &PgPool, account: &AccountId, window: Window) -> Result<Page<Environment>> {
    let select = select_environments!("AND e.seq < $2 ORDER BY e.seq DESC LIMIT $3");
    let rows =
        sqlx::query_as(select).bind(account).bind(window.before).bind(window.rows()).fetch_all(pool).await?;
    Ok(window.page(rows, |row: &Row| row.seq).map(Environment::from))
}
