//! What an App's servers, installs and builds have printed.

use anyhow::Result;
use berm_types::apps::{LogLine, Stage};
use berm_types::id::AppId;
use sqlx::{PgConnection, PgPool};

use super::servers;
use crate::db::page::{Page, Window};
use crate::engine::sandboxes::Sandbox;

/// How many lines are kept per App and source.
pub const KEPT_LINES: usize = 2000;

pub async fn append(db: &mut PgConnection, sandbox: &Sandbox, lines: &[String]) -> Result<()> {
    let app = sandbox.client_id();
    let source = servers::stage_of(sandbox);
    let deployment = (source == Stage::Production).then_some(sandbox.owner_id.as_str());
    sqlx::query!(
        "INSERT INTO logs (app_id, source, deployment_id, text) SELECT $1, $2, $3, unnest($4::text[])",
        app,
        source.as_str(),
        deployment,
        lines
    )
    .execute(&mut *db)
    .await?;
    sqlx::query!(
        "DELETE FROM logs WHERE app_id = $1 AND source = $2
            AND seq <= (SELECT seq FROM logs WHERE app_id = $1 AND source = $2 ORDER BY seq DESC OFFSET $3 LIMIT 1)",
        app, source.as_str(), KEPT_LINES as i64
    ).execute(db).await?;
    Ok(())
}

pub async fn list(
    pool: &PgPool,
    app: &AppId,
    source: Option<Stage>,
    window: Window,
) -> Result<Page<LogLine>> {
    let query = sqlx::query_as!(
        LogLine,
        "SELECT seq, source, deployment_id, text, created_at FROM logs
        WHERE app_id = $1 AND source = coalesce($2, source) AND seq < $3 ORDER BY seq DESC LIMIT $4",
        app.as_str(),
        source.map(Stage::as_str),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |line| line.seq))
}
