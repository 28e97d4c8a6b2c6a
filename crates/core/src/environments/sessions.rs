//! Sessions. Each has a folder in which an Environment's harness keeps its history between Runs.

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{EnvironmentId, SessionId};
use berm_types::runs::Session;
use sqlx::{PgConnection, PgPool};

use crate::db::page::{Page, Window};

pub async fn create(
    db: &mut PgConnection,
    environment: &EnvironmentId,
    id: &SessionId,
    name: Option<&str>,
) -> Result<()> {
    sqlx::query!(
        "INSERT INTO sessions (id, environment_id, name) VALUES ($1, $2, $3)",
        id.as_str(),
        environment.as_str(),
        name
    )
    .execute(db)
    .await?;
    Ok(())
}

pub async fn get(db: &mut PgConnection, environment: &EnvironmentId, id: &str) -> Result<Session> {
    let query = sqlx::query_as!(
        Session,
        "SELECT id, seq, environment_id, name, created_at FROM sessions WHERE id = $1 AND environment_id = $2",
        id,
        environment.as_str()
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("Session in this Environment"))?)
}

pub async fn list(pool: &PgPool, environment: &EnvironmentId, window: Window) -> Result<Page<Session>> {
    let query = sqlx::query_as!(
        Session,
        "SELECT id, seq, environment_id, name, created_at FROM sessions
        WHERE environment_id = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3",
        environment.as_str(),
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |session| session.seq))
}
