//! Projects: groups of an account's Environments, which a token can be confined to.

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{FromRow, PgConnection, PgPool};
use utoipa::ToSchema;

use super::Scope;
use crate::db::page::{Page, Window};
use crate::failure::{Code, Failure};
use crate::id::ProjectId;

#[derive(Debug, Serialize, FromRow, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Project {
    pub id: ProjectId,
    #[serde(skip)]
    pub seq: i64,
    pub name: String,
    pub created_at: DateTime<Utc>,
}

/// The columns of a [`Project`].
macro_rules! columns {
    () => {
        "id, seq, name, created_at"
    };
}

pub async fn create(db: &mut PgConnection, scope: &Scope, id: &ProjectId, name: &str) -> Result<()> {
    let insert = "INSERT INTO projects (id, account_id, name) VALUES ($1, $2, $3)";
    sqlx::query(insert).bind(id).bind(&scope.account_id).bind(name).execute(db).await?;
    Ok(())
}

/// In a transaction, the Project cannot be deleted until that ends.
pub async fn get(db: &mut PgConnection, scope: &Scope, id: &ProjectId) -> Result<Project> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM projects WHERE id = $3 AND account_id = $1 AND id = coalesce($2, id) FOR KEY SHARE"
    );
    let project = sqlx::query_as(select)
        .bind(&scope.account_id)
        .bind(&scope.within)
        .bind(id)
        .fetch_optional(db)
        .await?;
    Ok(project.ok_or(Failure::not_found("Project"))?)
}

pub async fn list(pool: &PgPool, scope: &Scope, window: Window) -> Result<Page<Project>> {
    let select = concat!(
        "SELECT ",
        columns!(),
        " FROM projects WHERE seq < $1 AND account_id = $3 AND id = coalesce($4, id) ORDER BY seq DESC LIMIT $2"
    );
    let rows = window.query(select).bind(&scope.account_id).bind(&scope.within).fetch_all(pool).await?;
    Ok(window.page(rows, |project: &Project| project.seq))
}

pub async fn rename(db: &mut PgConnection, scope: &Scope, id: &ProjectId, name: &str) -> Result<()> {
    get(db, scope, id).await?;
    sqlx::query("UPDATE projects SET name = $2 WHERE id = $1").bind(id).bind(name).execute(db).await?;
    Ok(())
}

/// Its tokens go with it.
pub async fn delete(db: &mut PgConnection, scope: &Scope, id: &ProjectId) -> Result<()> {
    let delete = "DELETE FROM projects WHERE id = $1 AND account_id = $2";
    let deleted = sqlx::query(delete).bind(id).bind(&scope.account_id).execute(&mut *db).await?;
    ensure!(deleted.rows_affected() == 1, Failure::not_found("Project"));
    // A later statement, so that it sees an Environment whose creation the delete has waited for.
    let select = "WITH tokens AS (DELETE FROM tokens WHERE within = $1)
                  SELECT count(*) FROM sandboxes WHERE project_id = $1 AND deleted_at IS NULL";
    let left: i64 = sqlx::query_scalar(select).bind(id).fetch_one(db).await?;
    ensure!(
        left == 0,
        Failure::new(Code::InUse, format!("The Project still has {left} Environments. Delete them first."))
    );
    Ok(())
}
