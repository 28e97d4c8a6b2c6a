//! What an App's servers, installs and builds have printed.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use super::servers::Stage;
use crate::db::page::{Page, Window};
use crate::engine::sandboxes::Sandbox;
use crate::id::{AppId, DeploymentId};

/// For each App and source.
pub const KEPT_LINES: usize = 2000;

#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct LogLine {
    #[serde(skip)]
    pub seq: i64,
    pub source: Stage,
    pub deployment_id: Option<DeploymentId>,
    pub text: String,
    pub created_at: DateTime<Utc>,
}

pub async fn append(db: &mut PgConnection, sandbox: &Sandbox, lines: &[String]) -> Result<()> {
    let (app, source) = (sandbox.client_id(), Stage::of(sandbox));
    let insert = "INSERT INTO logs (app_id, source, deployment_id, text) SELECT $1, $2, nullif($3, $1), unnest($4::text[])";
    sqlx::query(insert).bind(app).bind(source).bind(&sandbox.owner_id).bind(lines).execute(&mut *db).await?;
    let trim = "DELETE FROM logs WHERE app_id = $1 AND source = $2
        AND seq <= (SELECT seq FROM logs WHERE app_id = $1 AND source = $2 ORDER BY seq DESC OFFSET $3 LIMIT 1)";
    sqlx::query(trim).bind(app).bind(source).bind(KEPT_LINES as i64).execute(db).await?;
    Ok(())
}

pub async fn list(
    pool: &PgPool,
    app: &AppId,
    source: Option<Stage>,
    window: Window,
) -> Result<Page<LogLine>> {
    let select = "SELECT seq, source, deployment_id, text, created_at FROM logs WHERE seq < $1 AND app_id = $3 AND source = coalesce($4, source) ORDER BY seq DESC LIMIT $2";
    Ok(window
        .page(window.query(select).bind(app).bind(source).fetch_all(pool).await?, |line: &LogLine| line.seq))
}
