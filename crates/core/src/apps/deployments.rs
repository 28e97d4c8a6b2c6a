//! Deployments: an App's commits in production, each in a sandbox of its own.
//!
//! One job makes a deployment. It begins in the App's queue, where it fixes the commit and stores
//! its files, and then moves to the new sandbox, so that the App does not wait for the build.

use anyhow::{Result, bail};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use super::commits::Commit;
use crate::db::page::{Page, Window};
use crate::engine::events::Reason;
use crate::engine::jobs::{self, Job, Work};
use crate::engine::placement;
use crate::engine::sandboxes::{self, Profile, Sandbox, Spec};
use crate::failure::{Code, Failure};
use crate::id::{AppId, CommitId, DeploymentId, SandboxId};

names! { DeploymentStatus { Building, Live, Failed, Superseded, Unpublished } }

#[derive(Debug, Serialize, Deserialize, FromRow, ToSchema)]
pub struct Deployment {
    pub id: DeploymentId,
    #[serde(skip)]
    pub seq: i64,
    pub app_id: AppId,
    /// Null until the App's turn has come to commit.
    pub commit_id: Option<CommitId>,
    pub commit_sha: Option<String>,
    pub status: DeploymentStatus,
    #[sqlx(json(nullable))]
    pub error: Option<Failure>,
    pub published_at: Option<DateTime<Utc>>,
    pub created_at: DateTime<Utc>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Deploy {
    pub id: DeploymentId,
    /// Without one, the App's files are committed first.
    pub commit_id: Option<String>,
    pub created_by: String,
    /// The server's public name.
    pub host: String,
}

async fn require_settled(db: &mut PgConnection, app: &Sandbox) -> Result<()> {
    let select = "SELECT id FROM deployments WHERE app_id = $1 AND status = 'building'";
    match sqlx::query_scalar::<_, String>(select).bind(&app.owner_id).fetch_optional(db).await? {
        Some(id) => bail!(Failure::new(
            Code::DeploymentUnsettled,
            format!("The deployment {id} is still building. Wait for it, or cancel its job.")
        )),
        None => Ok(()),
    }
}

/// The columns of a [`Deployment`].
macro_rules! columns {
    () => {
        "id, seq, app_id, commit_id, commit_sha, status, error, published_at, created_at"
    };
}

pub(crate) async fn admit(db: &mut PgConnection, app: &Sandbox, deploy: &Deploy) -> Result<()> {
    let commit = match &deploy.commit_id {
        Some(id) => Some(crate::apps::commits::get(db, &app.owner_id, id).await?),
        None => None,
    };
    require_settled(db, app).await?;
    let (commit_id, sha) = commit.map(|commit| (commit.id, commit.commit_sha)).unzip();
    let insert = "INSERT INTO deployments (id, app_id, commit_id, commit_sha) VALUES ($1, $2, $3, $4)";
    sqlx::query(insert).bind(&deploy.id).bind(&app.owner_id).bind(commit_id).bind(sha).execute(db).await?;
    Ok(())
}

/// Moves the job to a new sandbox, once the commit's files are its upload. Repeating this changes nothing.
pub async fn hand_over(
    db: &mut PgConnection,
    app: &Sandbox,
    job: &Job,
    deploy: &Deploy,
    commit: &Commit,
) -> Result<()> {
    if !jobs::queue(db, &app.id).await?.iter().any(|place| place.id == job.id)
        || jobs::yield_to_cancel(db, job).await?
    {
        return Ok(());
    }
    let spec = Spec {
        profile: Profile::Production,
        app_id: Some(commit.app_id.clone()),
        template_digest: None,
        ..app.spec.clone()
    };
    let sandbox = sandboxes::create(db, &app.account_id, deploy.id.as_str(), &spec, Reason::Request).await?;
    sqlx::query(
        "WITH deployment AS (UPDATE deployments SET commit_id = $2, commit_sha = $3, sandbox_id = $4 WHERE id = $1)
         UPDATE jobs SET sandbox_id = $4, work = $6, status = 'queued' WHERE id = $5",
    )
    .bind(&deploy.id)
    .bind(&commit.id)
    .bind(&commit.commit_sha)
    .bind(&sandbox.id)
    .bind(&job.id)
    .bind(Json(Work::Build(deploy.clone())))
    .execute(&mut *db)
    .await?;
    placement::dispatch(db, &sandbox).await
}

/// Gives it the traffic. Its predecessor has 30 s to finish the requests that it has.
pub async fn publish(db: &mut PgConnection, sandbox: &Sandbox, job: &Job) -> Result<()> {
    if jobs::yield_to_cancel(db, job).await? {
        return Ok(());
    }
    let supersede = "UPDATE deployments SET status = 'superseded', retire_at = now() + '30 s' WHERE app_id = $1 AND status = 'live' AND sandbox_id <> $2";
    sqlx::query(supersede).bind(&sandbox.spec.app_id).bind(&sandbox.id).execute(&mut *db).await?;
    let publish =
        "UPDATE deployments SET status = 'live', published_at = now() WHERE id = $1 AND status = 'building'";
    sqlx::query(publish).bind(&sandbox.owner_id).execute(&mut *db).await?;
    jobs::succeed_with_owner(db, sandbox, job).await
}

pub(crate) async fn fail(db: &mut PgConnection, id: &DeploymentId, failure: &Failure) -> Result<()> {
    let update = "UPDATE deployments SET status = 'failed', error = $2, retire_at = now() WHERE id = $1 AND status = 'building'";
    sqlx::query(update).bind(id).bind(Json(failure)).execute(db).await?;
    Ok(())
}

pub async fn unpublish(db: &mut PgConnection, app: &Sandbox) -> Result<()> {
    require_settled(db, app).await?;
    let update = "UPDATE deployments SET status = 'unpublished', retire_at = now() WHERE app_id = $1 AND status = 'live'";
    sqlx::query(update).bind(&app.owner_id).execute(db).await?;
    Ok(())
}

/// Locks the sandboxes of an App's deployments. The App's own is always locked first.
pub(crate) async fn lock_sandboxes(db: &mut PgConnection, app: &Sandbox) -> Result<Vec<Sandbox>> {
    let select = concat!(
        "SELECT ",
        sandboxes::sandbox_columns!(),
        " FROM sandboxes WHERE app_id = $1 AND deleted_at IS NULL ORDER BY id FOR NO KEY UPDATE"
    );
    Ok(sqlx::query_as(select).bind(&app.owner_id).fetch_all(db).await?)
}

/// The sandboxes that are no longer needed.
pub async fn retired(pool: &PgPool, most: i64) -> Result<Vec<SandboxId>> {
    let select =
        "SELECT sandbox_id FROM deployments WHERE retire_at <= now() AND sandbox_id IS NOT NULL LIMIT $1";
    Ok(sqlx::query_scalar(select).bind(most).fetch_all(pool).await?)
}

pub(crate) async fn get(db: &mut PgConnection, id: &str) -> Result<Deployment> {
    Ok(sqlx::query_as(concat!("SELECT ", columns!(), " FROM deployments WHERE id = $1"))
        .bind(id)
        .fetch_one(db)
        .await?)
}

pub async fn list(pool: &PgPool, app: &AppId, window: Window) -> Result<Page<Deployment>> {
    macro_rules! select {
        ($columns:expr) => {
            concat!(
                "SELECT ",
                $columns,
                " FROM deployments WHERE seq < $1 AND app_id = $3 ORDER BY seq DESC LIMIT $2"
            )
        };
    }
    let sizes = select!("coalesce(octet_length(error::text), 0)::bigint");
    let window = window.fit(&window.query(sizes).bind(app).fetch_all(pool).await?);
    let rows = window.query(select!(columns!())).bind(app).fetch_all(pool).await?;
    Ok(window.page(rows, |deployment: &Deployment| deployment.seq))
}
