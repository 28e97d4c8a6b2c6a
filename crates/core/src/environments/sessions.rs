//! Sessions. Each has a folder in which an Environment's harness keeps its history between Runs.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use crate::db::page::{Page, Window};
use crate::failure::Failure;
use crate::id::{EnvironmentId, SessionId};

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Session {
    pub id: SessionId,
    #[serde(skip)]
    pub seq: i64,
    pub environment_id: EnvironmentId,
    pub name: Option<String>,
    pub created_at: DateTime<Utc>,
}

/// The columns of a [`Session`].
macro_rules! columns {
    () => {
        "id, seq, environment_id, name, created_at"
    };
}

pub async fn create(
    db: &mut PgConnection,
    environment: &EnvironmentId,
    id: &SessionId,
    name: Option<&str>,
) -> Result<()> {
    let insert = "INSERT INTO sessions (id, environment_id, name) VALUES ($1, $2, $3)";
    sqlx::query(insert).bind(id).bind(environment).bind(name).execute(db).await?;
    Ok(())
}

pub async fn get(db: &mut PgConnection, environment: &EnvironmentId, id: &str) -> Result<Session> {
    let select = concat!("SELECT ", columns!(), " FROM sessions WHERE id = $1 AND environment_id = $2");
    let session = sqlx::query_as(select).bind(id).bind(environment).fetch_optional(db).await?;
    Ok(session.ok_or(Failure::not_found("Session in this Environment"))?)
}

pub async fn list(pool: &PgPool, environment: &EnvironmentId, window: Window) -> Result<Page<Session>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM sessions WHERE seq < $1 AND environment_id = $3 ORDER BY seq DESC LIMIT $2"
    );
    Ok(window
        .page(window.query(select).bind(environment).fetch_all(pool).await?, |session: &Session| session.seq))
}
