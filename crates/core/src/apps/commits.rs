//! An App's Git commits, each with the checkpoint that backs it up.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::db::page::{Page, Window};
use crate::failure::Failure;
use crate::id::{AppId, CheckpointId, CommitId};

/// The `created_by` of automatic commits.
pub const SYSTEM: &str = "system";

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Commit {
    pub id: CommitId,
    #[serde(skip)]
    pub seq: i64,
    pub app_id: AppId,
    pub commit_sha: String,
    pub message: String,
    /// The id of the token that asked for it, or `system`.
    pub created_by: String,
    pub created_at: DateTime<Utc>,
    /// The backup that holds it.
    #[serde(skip)]
    pub checkpoint_id: String,
}

/// What Git reports of a commit.
#[derive(Debug, Clone)]
pub struct Head {
    pub sha: String,
    pub subject: String,
}

pub struct Heads {
    pub current: Head,
    /// The App's first commit, which is listed with the first backup.
    pub template: Option<Head>,
}

/// The columns of a [`Commit`].
macro_rules! columns {
    () => {
        "id, seq, app_id, commit_sha, message, created_by, created_at, checkpoint_id"
    };
}

/// Returns the existing row if the current commit is already listed.
pub async fn record(
    db: &mut PgConnection,
    app: &AppId,
    heads: &Heads,
    created_by: &str,
    backup: &CheckpointId,
) -> Result<Commit> {
    if let Some(template) = &heads.template {
        insert(db, app, template, SYSTEM, backup).await?;
    }
    insert(db, app, &heads.current, created_by, backup).await
}

async fn insert(
    db: &mut PgConnection,
    app: &AppId,
    head: &Head,
    created_by: &str,
    backup: &CheckpointId,
) -> Result<Commit> {
    Ok(sqlx::query_as(concat!(
        "INSERT INTO commits (id, app_id, commit_sha, message, created_by, checkpoint_id)
         VALUES ($1, $2, $3, $4, $5, $6)
         ON CONFLICT (app_id, commit_sha) DO UPDATE SET checkpoint_id = commits.checkpoint_id RETURNING ",
        columns!()
    ))
    .bind(CommitId::random())
    .bind(app)
    .bind(&head.sha)
    .bind(&head.subject)
    .bind(created_by)
    .bind(backup)
    .fetch_one(db)
    .await?)
}

pub async fn get(db: &mut PgConnection, app: &str, id: &str) -> Result<Commit> {
    let select = concat!("SELECT ", columns!(), " FROM commits WHERE id = $1 AND app_id = $2");
    Ok(sqlx::query_as(select)
        .bind(id)
        .bind(app)
        .fetch_optional(db)
        .await?
        .ok_or(Failure::not_found("commit in this App"))?)
}

pub async fn list(pool: &PgPool, app: &AppId, window: Window) -> Result<Page<Commit>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM commits WHERE seq < $1 AND app_id = $3 ORDER BY seq DESC LIMIT $2"
    );
    let rows = window.query(select).bind(app).fetch_all(pool).await?;
    Ok(window.page(rows, |commit: &Commit| commit.seq))
}
