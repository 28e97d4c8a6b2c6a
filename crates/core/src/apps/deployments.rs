//! Deployments: an App's commits in production, each in a sandbox of its own.

use anyhow::{Context, Result, bail};
use berm_types::apps::{Commit, Deployment};
use berm_types::events::Reason;
use berm_types::failure::{Code, Failure};
use berm_types::id::{AppId, DeploymentId, SandboxId};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};

use super::commits;
use crate::db::page::{Page, RowSize, Window};
use crate::engine::sandboxes::{self, Profile, Sandbox, Spec};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Deploy {
    pub id: DeploymentId,
    /// The commit to deploy. With `None`, the App's current files are committed first.
    pub commit_id: Option<String>,
    pub created_by: String,
    /// The server's public name.
    pub host: String,
}

/// Adds a deployment that is building. An App has at most one at a time.
pub(crate) async fn create(db: &mut PgConnection, app: &Sandbox, deploy: &Deploy) -> Result<()> {
    let commit = match &deploy.commit_id {
        Some(id) => Some(commits::get(db, &app.owner_id, id).await?),
        None => None,
    };
    require_none_building(db, app).await?;
    let (commit_id, sha) = commit.map(|commit| (commit.id, commit.commit_sha)).unzip();
    sqlx::query!(
        "INSERT INTO deployments (id, app_id, commit_id, commit_sha) VALUES ($1, $2, $3, $4)",
        deploy.id.as_str(),
        app.owner_id,
        commit_id as _,
        sha
    )
    .execute(db)
    .await?;
    Ok(())
}

async fn require_none_building(db: &mut PgConnection, app: &Sandbox) -> Result<()> {
    let query = sqlx::query_scalar!(
        "SELECT id FROM deployments WHERE app_id = $1 AND status = 'building'",
        app.owner_id
    );
    if let Some(id) = query.fetch_optional(db).await? {
        let message = format!("The deployment {id} is still building. Wait for it, or cancel its job.");
        bail!(Failure::new(Code::DeploymentUnsettled, message));
    }
    Ok(())
}

/// Records the deployment's commit, and creates the sandbox in which it is built and served.
pub(crate) async fn create_sandbox(
    db: &mut PgConnection,
    app: &Sandbox,
    id: &DeploymentId,
    commit: &Commit,
) -> Result<Sandbox> {
    let spec = Spec {
        profile: Profile::Production,
        app_id: Some(commit.app_id.clone()),
        template_digest: None,
        ..app.spec.clone()
    };
    let sandbox = sandboxes::create(db, &app.account_id, id.as_str(), &spec, Reason::Request).await?;
    sqlx::query!(
        "UPDATE deployments SET commit_id = $2, commit_sha = $3, sandbox_id = $4 WHERE id = $1",
        id.as_str(),
        commit.id.as_str(),
        commit.commit_sha,
        sandbox.id.as_str()
    )
    .execute(db)
    .await?;
    Ok(sandbox)
}

/// Routes traffic to the deployment in `sandbox`. Its predecessor has 30 s to finish its requests. An
/// unpublished deployment without a `retire_at` has held the data until now, and retires too.
pub(crate) async fn publish(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!(
        "UPDATE deployments SET status = CASE status WHEN 'live' THEN 'superseded' ELSE status END, retire_at = now() + '30 s'
        WHERE app_id = $1 AND status IN ('live', 'unpublished') AND retire_at IS NULL AND sandbox_id <> $2",
        sandbox.client_id(),
        sandbox.id.as_str()
    )
    .execute(&mut *db)
    .await?;
    sqlx::query!(
        "UPDATE deployments SET status = 'live', published_at = now() WHERE id = $1 AND status = 'building'",
        sandbox.owner_id
    )
    .execute(db)
    .await?;
    Ok(())
}

pub(crate) async fn fail(db: &mut PgConnection, id: &DeploymentId, failure: &Failure) -> Result<()> {
    sqlx::query!("UPDATE deployments SET status = 'failed', error = $2, retire_at = now() WHERE id = $1 AND status = 'building'", id.as_str(), failure as _)
        .execute(db).await?;
    Ok(())
}

/// Returns the sandbox of the deployment that was live, if any was.
pub(crate) async fn unpublish(db: &mut PgConnection, app: &Sandbox) -> Result<Option<Sandbox>> {
    require_none_building(db, app).await?;
    let live = lock_current_sandboxes(db, app).await?.pop();
    sqlx::query!(
        "UPDATE deployments SET status = 'unpublished' WHERE app_id = $1 AND status = 'live'",
        app.owner_id
    )
    .execute(db)
    .await?;
    Ok(live)
}

/// Locks the sandboxes of all the App's deployments, and returns those that are building or live.
pub(crate) async fn lock_current_sandboxes(db: &mut PgConnection, app: &Sandbox) -> Result<Vec<Sandbox>> {
    let mut locked = sandboxes::lock_dependents(db, app).await?;
    let current = sqlx::query_scalar!(
        "SELECT sandbox_id FROM deployments WHERE app_id = $1 AND status IN ('building', 'live')",
        app.owner_id
    )
    .fetch_all(db)
    .await?;
    locked.retain(|sandbox| current.iter().flatten().any(|id| *id == sandbox.id));
    Ok(locked)
}

/// The sandboxes of deployments that have failed, or no longer get traffic.
pub async fn retired_sandboxes(pool: &PgPool, limit: i64) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT sandbox_id AS "sandbox_id!" FROM deployments WHERE retire_at <= now() AND sandbox_id IS NOT NULL LIMIT $1"#,
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

/// The deployment stays in the App's list after its sandbox is deleted.
pub(crate) async fn forget_sandbox(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query!("UPDATE deployments SET sandbox_id = NULL WHERE id = $1", sandbox.owner_id)
        .execute(db)
        .await?;
    Ok(())
}

pub(crate) async fn get(db: &mut PgConnection, id: &str) -> Result<Deployment> {
    with_ids(db, &[id.into()]).await?.pop().context("the deployment is gone")
}

pub async fn list(db: &mut PgConnection, app: &AppId, window: Window) -> Result<Page<Deployment>> {
    let sizes = sqlx::query_as!(
        RowSize,
        r#"SELECT id, seq, coalesce(octet_length(error::text), 0)::bigint AS "bytes!" FROM deployments
        WHERE app_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3"#,
        app.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    let Page { items: ids, next } = window.page_of_ids(sizes.fetch_all(&mut *db).await?);
    Ok(Page { items: with_ids(db, &ids).await?, next })
}

async fn with_ids(db: &mut PgConnection, ids: &[String]) -> Result<Vec<Deployment>> {
    let query = sqlx::query_as!(
        Deployment,
        "SELECT id, seq, app_id, commit_id, commit_sha, status, error, published_at, created_at FROM deployments
        WHERE id = ANY ($1) ORDER BY seq DESC",
        ids
    );
    Ok(query.fetch_all(db).await?)
}
