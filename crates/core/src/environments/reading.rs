//! Environments as clients see them.

use anyhow::Result;
use berm_types::checkpoints::CheckpointStatus;
use berm_types::environments::{
    Checkout, DEFAULT_WORKSPACE, Environment, EnvironmentStatus, ForkedFrom, Harness, Labels, NetworkPolicy,
    Platform, RepositoryState, Runtime, RuntimeState, Variables,
};
use berm_types::failure::Failure;
use berm_types::id::{CheckpointId, EnvironmentId, ProjectId, WorkerId};
use berm_types::sandboxes::{Isolation, Resources};
use chrono::{DateTime, Utc};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, RowSize, Window};
use crate::engine::sandboxes::State;
use crate::engine::scope::Scope;

struct Row {
    id: EnvironmentId,
    name: String,
    labels: Json<Labels>,
    labels_revision: i32,
    network_policy: NetworkPolicy,
    harness: Option<Harness>,
    env: Json<Variables>,
    default_user: Option<String>,
    ttl_seconds: Option<i32>,
    expires_at: Option<DateTime<Utc>>,
    repository: Option<Checkout>,
    initial_checkpoint_id: Option<CheckpointId>,
    initial_error: Option<String>,
    forked_from: Option<ForkedFrom>,
    created_at: DateTime<Utc>,
    isolation: Isolation,
    image_name: String,
    workspace: Option<String>,
    cpus: i32,
    memory_mib: i32,
    disk_mib: i32,
    project_id: Option<ProjectId>,
    state: State,
    worker_id: Option<WorkerId>,
    revision: i64,
    cold_restarts: i32,
    error: Option<Failure>,
    checkpoint_id: Option<CheckpointId>,
    parent_id: Option<CheckpointId>,
}

/// A query for the Environments `e`, with their sandboxes `s`, that meet a condition.
macro_rules! select_environments {
    ($condition:literal, $($argument:expr),+) => {
        sqlx::query_as!(
            Row,
            r#"SELECT e.id, e.name, e.labels, e.labels_revision, e.network_policy, e.harness, e.repository,
                e.env, e.default_user, e.ttl_seconds, s.workspace,
                least(e.expires_at, (
                    SELECT ends_at FROM e2b_sandboxes
                    WHERE environment_id = e.id AND (on_timeout = 'kill' OR paused_at IS NOT NULL)
                )) AS expires_at,
                e.initial_checkpoint_id, e.initial_error, e.forked_from, e.created_at,
                s.isolation, s.image_name, s.cpus, s.memory_mib, s.disk_mib, s.project_id, s.state, s.worker_id,
                s.revision, s.cold_restarts, s.error AS "error: Failure", s.checkpoint_id,
                (SELECT parent_id FROM checkpoints WHERE id = e.initial_checkpoint_id) AS "parent_id: CheckpointId"
            FROM environments e JOIN sandboxes s ON s.id = e.sandbox_id WHERE "# + $condition,
            $($argument),+
        )
        .map(Environment::from)
    };
}

impl From<Row> for Environment {
    fn from(row: Row) -> Self {
        let initial = CheckpointStatus::of(row.initial_checkpoint_id.as_ref(), row.initial_error.is_some());
        let status = match initial {
            CheckpointStatus::Pending => EnvironmentStatus::Updating,
            CheckpointStatus::Ready => EnvironmentStatus::Ready,
            CheckpointStatus::Failed | CheckpointStatus::Skipped => EnvironmentStatus::Error,
        };
        let state = match row.state {
            State::Stopped | State::Failed => RuntimeState::Stopped,
            State::Starting => RuntimeState::Starting,
            State::Running | State::Stopping => RuntimeState::Running,
            State::Paused | State::Hibernated => RuntimeState::Paused,
        };
        let repository = row.repository.as_ref().map(|checkout| RepositoryState {
            url: checkout.url.clone(),
            reference: checkout.reference.clone(),
            initialized: initial == CheckpointStatus::Ready,
        });
        Self {
            id: row.id,
            name: row.name,
            status,
            platform: Platform {
                initial_checkpoint_status: initial,
                initial_checkpoint_snapshot_id: row.initial_checkpoint_id,
                initial_checkpoint_error: row.initial_error,
                workspace_revision: row.revision,
                forked_from: row.forked_from,
                repository,
            },
            repository: row.repository,
            labels: row.labels.0,
            labels_revision: row.labels_revision,
            network_policy: row.network_policy,
            project_id: row.project_id,
            harness: row.harness,
            env: row.env.0,
            user: row.default_user,
            workspace: row.workspace.unwrap_or(DEFAULT_WORKSPACE.into()),
            ttl_seconds: row.ttl_seconds,
            expires_at: row.expires_at,
            image: row.image_name,
            isolation: row.isolation,
            resources: Resources { cpus: row.cpus, memory_mib: row.memory_mib, disk_mib: row.disk_mib },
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

pub async fn get(db: &mut PgConnection, scope: &Scope, id: &EnvironmentId) -> Result<Environment> {
    let query = select_environments!(
        "e.id = $1 AND in_scope(s, $2, $3)",
        id.as_str(),
        scope.account_id.as_str(),
        scope.within
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("Environment"))?)
}

pub struct Filter<'a> {
    pub name: Option<&'a str>,
    /// A part of the name or of a label.
    pub search: Option<&'a str>,
    /// One JSON object per label, as `{key: value}`. All must match.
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
    let sizes = sqlx::query_as!(
        RowSize,
        r#"SELECT e.id, e.seq, octet_length(concat(e.labels, e.network_policy, e.harness, e.env))::bigint AS "bytes!"
        FROM environments e JOIN sandboxes s ON s.id = e.sandbox_id
        WHERE e.account_id = $1 AND in_scope(s, $1, $2) AND e.labels @> ALL ($3)
            AND ($4::text IS NULL OR e.forked_from ->> 'environmentId' = $4)
            AND ($5::text IS NULL OR s.project_id = $5)
            AND ($6::text IS NULL OR e.name = $6)
            AND ($9::text IS NULL OR strpos(lower(e.name), lower($9)) > 0
                OR EXISTS (SELECT FROM jsonb_each_text(e.labels) WHERE strpos(lower(key || '=' || value), lower($9)) > 0))
            AND e.seq < $7
        ORDER BY e.seq DESC LIMIT $8"#,
        scope.account_id.as_str(),
        scope.within,
        &filter.labels,
        filter.forked_from as _,
        filter.project as _,
        filter.name,
        window.before,
        window.rows_to_fetch(),
        filter.search
    );
    let Page { items: ids, next } = window.page_of_ids(sizes.fetch_all(pool).await?);
    let items = select_environments!("e.id = ANY ($1) ORDER BY e.seq DESC", &ids).fetch_all(pool).await?;
    Ok(Page { items, next })
}
