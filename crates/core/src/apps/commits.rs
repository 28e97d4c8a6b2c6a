//! An App's Git commits, each with the checkpoint that backs it up.

use anyhow::Result;
use berm_types::apps::Commit;
use berm_types::failure::Failure;
use berm_types::id::{AppId, CheckpointId, CommitId};
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};

/// The `created_by` of automatic commits.
pub const SYSTEM: &str = "system";

/// What Git reports of a commit.
#[derive(Debug, Clone)]
pub struct GitCommit {
    pub sha: String,
    pub subject: String,
}

/// The commits to record with one backup.
pub struct CommitsToRecord {
    pub current: GitCommit,
    /// The App's first commit, which is listed with the first backup.
    pub template: Option<GitCommit>,
}

/// Returns the existing row if the current commit is already listed.
pub async fn record(
    db: &mut PgConnection,
    app: &AppId,
    heads: &CommitsToRecord,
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
    head: &GitCommit,
    created_by: &str,
    backup: &CheckpointId,
) -> Result<Commit> {
    // The update changes nothing. It is there so that an existing row is returned.
    let query = sqlx::query_as!(
        Commit,
        "INSERT INTO commits (id, app_id, commit_sha, message, created_by, checkpoint_id) VALUES ($1, $2, $3, $4, $5, $6)
        ON CONFLICT (app_id, commit_sha) DO UPDATE SET checkpoint_id = commits.checkpoint_id
        RETURNING id, seq, app_id, commit_sha, message, created_by, created_at",
        CommitId::random() as _, app.as_str(), head.sha, head.subject, created_by, backup.as_str()
    );
    Ok(query.fetch_one(db).await?)
}

pub async fn get(db: &mut PgConnection, app: &str, id: &str) -> Result<Commit> {
    let query = sqlx::query_as!(
        Commit,
        "SELECT id, seq, app_id, commit_sha, message, created_by, created_at FROM commits WHERE id = $1 AND app_id = $2",
        id,
        app
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("commit in this App"))?)
}

/// The manifest of the checkpoint that holds the commit.
pub async fn backup_manifest(db: &mut PgConnection, commit: &CommitId) -> Result<String> {
    let query = sqlx::query_scalar!(
        "SELECT manifest FROM checkpoints WHERE id = (SELECT checkpoint_id FROM commits WHERE id = $1)",
        commit.as_str()
    );
    Ok(query.fetch_one(db).await?)
}

pub async fn list(pool: &PgPool, app: &AppId, window: Window) -> Result<Page<Commit>> {
    let query = sqlx::query_as!(
        Commit,
        "SELECT id, seq, app_id, commit_sha, message, created_by, created_at FROM commits
        WHERE app_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3",
        app.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |commit| commit.seq))
}
