//! Environments: root filesystems that take Runs, and can be forked.

pub mod connections;
pub mod forks;
pub mod rollbacks;
pub mod runs;
pub mod sessions;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use self::forks::ForkedFrom;
use crate::accounts::Scope;
use crate::db::page::{Page, Window};
use crate::engine::checkpoints::CheckpointStatus;
use crate::engine::sandboxes::{Isolation, Resources, Sandbox, Spec, State};
use crate::failure::{Code, Failure};
use crate::id::{CheckpointId, EnvironmentId, ProjectId, SandboxId, WorkerId};
use crate::network::NetworkPolicy;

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
    pub project_id: Option<ProjectId>,
    pub harness: Option<Harness>,
    pub image: String,
    pub isolation: Isolation,
    pub resources: Resources,
    pub runtime: Runtime,
    /// The checkpoint that its files were last saved as, or rolled back to.
    pub current_snapshot_id: Option<CheckpointId>,
    /// For a fork, the checkpoint of its source that it began from, which may be gone by now.
    pub parent_snapshot_id: Option<CheckpointId>,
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
    /// Rises with each Run, rollback and file change through the API, and each recovery that may have lost work.
    pub workspace_revision: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<ForkedFrom>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<RepositoryState>,
}

/// The agent CLI that takes a Run's `prompt` on its standard input.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Harness {
    #[schema(min_length = 1, max_length = 32_000)]
    pub command: String,
}

/// A public Git repository that `/workspace` starts as.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Repository {
    /// An `https` URL.
    #[schema(max_length = 2000)]
    pub url: String,
    /// A branch or a tag.
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct RepositoryState {
    pub url: String,
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    pub initialized: bool,
}

/// What an Environment has beside its sandbox, and its forks inherit.
#[derive(Debug, Default, FromRow)]
pub struct Setup {
    #[sqlx(json)]
    pub network_policy: NetworkPolicy,
    #[sqlx(json(nullable))]
    pub harness: Option<Harness>,
    #[sqlx(json(nullable))]
    pub repository: Option<Repository>,
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    pub state: RuntimeState,
    pub worker_id: Option<WorkerId>,
    /// How often the guest ended without a stop.
    pub cold_restarts: i32,
    /// Why it did not start the last time, or keeps crashing.
    pub error: Option<Failure>,
}

#[derive(FromRow)]
struct Row {
    id: EnvironmentId,
    seq: i64,
    name: String,
    #[sqlx(json)]
    labels: Labels,
    labels_revision: i32,
    #[sqlx(flatten)]
    setup: Setup,
    initial_checkpoint_id: Option<CheckpointId>,
    checkpoint_id: Option<CheckpointId>,
    parent_id: Option<CheckpointId>,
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
    #[sqlx(json(nullable))]
    error: Option<Failure>,
}

macro_rules! select_environments {
    ($($rest:expr),+) => {
        concat!(
            "SELECT e.id, e.seq, e.name, e.labels, e.labels_revision, e.network_policy, e.harness, e.repository,
                    e.initial_checkpoint_id, e.initial_error, e.forked_from, e.created_at,
                    s.profile, s.isolation, s.image_name, s.image_digest, s.cpus, s.memory_mib, s.disk_mib, s.project_id,
                    s.app_id, s.template_digest, s.state, s.worker_id, s.revision, s.cold_restarts, s.error, s.checkpoint_id,
                    (SELECT parent_id FROM checkpoints WHERE id = e.initial_checkpoint_id)
             FROM environments e JOIN sandboxes s ON s.id = e.sandbox_id ",
            $($rest),+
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
                repository: row.setup.repository.map(|Repository { url, reference }| RepositoryState {
                    url,
                    reference,
                    initialized: initial == CheckpointStatus::Ready,
                }),
            },
            labels: row.labels,
            labels_revision: row.labels_revision,
            network_policy: row.setup.network_policy,
            project_id: row.spec.project_id,
            harness: row.setup.harness,
            image: row.spec.image_name,
            isolation: row.spec.isolation,
            resources: row.spec.resources,
            runtime: Runtime {
                state,
                worker_id: row.worker_id.filter(|_| state != RuntimeState::Stopped),
                cold_restarts: row.cold_restarts,
                error: row.error,
            },
            current_snapshot_id: row.checkpoint_id,
            parent_snapshot_id: row.parent_id,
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
    setup: &Setup,
    forked_from: Option<&ForkedFrom>,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO environments (id, account_id, sandbox_id, name, labels, forked_from, network_policy, harness, repository)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
    )
    .bind(&sandbox.owner_id)
    .bind(&sandbox.account_id)
    .bind(&sandbox.id)
    .bind(name)
    .bind(Json(labels))
    .bind(forked_from.map(Json))
    .bind(Json(&setup.network_policy))
    .bind(setup.harness.as_ref().map(Json))
    .bind(setup.repository.as_ref().map(Json))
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
    match sqlx::query_scalar::<_, Option<String>>(select)
        .bind(&sandbox.id)
        .fetch_optional(db)
        .await?
        .flatten()
    {
        Some(cause) => bail!(failed(&cause)),
        None => Ok(()),
    }
}

pub async fn setup(db: &mut PgConnection, sandbox: &Sandbox) -> Result<Setup> {
    Ok(sqlx::query_as("SELECT network_policy, harness, repository FROM environments WHERE sandbox_id = $1")
        .bind(&sandbox.id)
        .fetch_one(db)
        .await?)
}

/// `None` leaves a part as it is.
#[derive(Default)]
pub struct Changes<'a> {
    pub name: Option<&'a str>,
    pub harness: Option<Option<&'a Harness>>,
    pub network_policy: Option<&'a NetworkPolicy>,
}

pub async fn change(db: &mut PgConnection, sandbox: &Sandbox, changes: Changes<'_>) -> Result<()> {
    sqlx::query(
        "UPDATE environments SET name = coalesce($2, name), network_policy = coalesce($3, network_policy),
             harness = CASE WHEN $4 THEN $5 ELSE harness END WHERE sandbox_id = $1",
    )
    .bind(&sandbox.id)
    .bind(changes.name)
    .bind(changes.network_policy.map(Json))
    .bind(changes.harness.is_some())
    .bind(changes.harness.flatten().map(Json))
    .execute(db)
    .await?;
    Ok(())
}

pub async fn replace_labels(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    labels: &Labels,
    revision: i64,
) -> Result<()> {
    let update = "UPDATE environments SET labels = $2, labels_revision = labels_revision + 1
                  WHERE sandbox_id = $1 AND labels_revision = $3";
    let updated = sqlx::query(update).bind(&sandbox.id).bind(Json(labels)).bind(revision).execute(db).await?;
    let message = format!("The labels are not at revision {revision}. Read them again.");
    ensure!(updated.rows_affected() == 1, Failure::new(Code::RevisionConflict, message));
    Ok(())
}

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &EnvironmentId) -> Result<Environment> {
    let select = sqlx::query_as(select_environments!("WHERE e.id = $1 AND", in_scope!(2, 3))).bind(id);
    let row: Option<Row> = select.bind(&scope.account_id).bind(&scope.within).fetch_optional(db).await?;
    Ok(row.ok_or(Failure::not_found("Environment"))?.into())
}

pub struct Filter<'a> {
    pub name: Option<&'a str>,
    /// Each is an object of one label.
    pub labels: Vec<serde_json::Value>,
    pub forked_from: Option<&'a EnvironmentId>,
    pub project: Option<&'a ProjectId>,
}

pub async fn list(
    pool: &PgPool,
    scope: &Scope,
    filter: Filter<'_>,
    window: Window,
) -> Result<Page<Environment>> {
    macro_rules! filtered {
        () => {
            concat!(
                "WHERE e.seq < $1 AND e.account_id = $3 AND",
                in_scope!(3, 4),
                "AND e.labels @> ALL ($5) AND ($6::text IS NULL OR e.forked_from ->> 'environmentId' = $6)
                 AND ($7::text IS NULL OR s.project_id = $7) AND ($8::text IS NULL OR e.name = $8) ORDER BY e.seq DESC LIMIT $2"
            )
        };
    }
    macro_rules! fetch {
        ($query:expr) => {
            $query
                .bind(&scope.account_id)
                .bind(&scope.within)
                .bind(&filter.labels)
                .bind(&filter.forked_from)
                .bind(&filter.project)
                .bind(filter.name)
                .fetch_all(pool)
        };
    }
    let sizes = concat!(
        "SELECT octet_length(concat(e.labels, e.network_policy, e.harness))::bigint
         FROM environments e JOIN sandboxes s ON s.id = e.sandbox_id ",
        filtered!()
    );
    let window = window.fit(&fetch!(window.query(sizes)).await?);
    let rows = fetch!(window.query(select_environments!(filtered!()))).await?;
    Ok(window.page(rows, |row: &Row| row.seq).map(Environment::from))
}
