//! Projects: groups of an account's Environments, which a token can be confined to.

use anyhow::{Result, ensure};
use berm_types::accounts::Project;
use berm_types::failure::{Code, Failure};
use berm_types::id::ProjectId;
use sqlx::{PgConnection, PgPool};

use super::tokens;
use crate::db::page::{Page, Window};
use crate::engine::scope::Scope;

pub async fn create(db: &mut PgConnection, scope: &Scope, id: &ProjectId, name: &str) -> Result<()> {
    sqlx::query!(
        "INSERT INTO projects (id, account_id, name) VALUES ($1, $2, $3)",
        id.as_str(),
        scope.account_id.as_str(),
        name
    )
    .execute(db)
    .await?;
    Ok(())
}

/// In a transaction, this keeps the Project from being deleted until the transaction ends.
pub async fn get(db: &mut PgConnection, scope: &Scope, id: &ProjectId) -> Result<Project> {
    let query = sqlx::query_as!(
        Project,
        "SELECT id, seq, name, created_at FROM projects WHERE id = $1 AND account_id = $2 AND id = coalesce($3, id)
        FOR KEY SHARE",
        id.as_str(), scope.account_id.as_str(), scope.within
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("Project"))?)
}

pub async fn list(pool: &PgPool, scope: &Scope, window: Window) -> Result<Page<Project>> {
    let query = sqlx::query_as!(
        Project,
        "SELECT id, seq, name, created_at FROM projects
        WHERE account_id = $1 AND id = coalesce($2, id) AND seq < $3 ORDER BY seq DESC LIMIT $4",
        scope.account_id.as_str(),
        scope.within,
        window.before,
        window.rows_to_fetch()
    );
    Ok(window.page(query.fetch_all(pool).await?, |project| project.seq))
}

pub async fn rename(db: &mut PgConnection, scope: &Scope, id: &ProjectId, name: &str) -> Result<()> {
    get(db, scope, id).await?;
    sqlx::query!("UPDATE projects SET name = $2 WHERE id = $1", id.as_str(), name).execute(db).await?;
    Ok(())
}

/// Also revokes the Project's tokens.
pub async fn delete(db: &mut PgConnection, scope: &Scope, id: &ProjectId) -> Result<()> {
    let deleted = sqlx::query!(
        "DELETE FROM projects WHERE id = $1 AND account_id = $2",
        id.as_str(),
        scope.account_id.as_str()
    )
    .execute(&mut *db)
    .await?;
    ensure!(deleted.rows_affected() == 1, Failure::not_found("Project"));

    // Counted after the delete, which has waited for any Environment that was being created.
    let left = sqlx::query_scalar!(
        r#"SELECT count(*) AS "count!" FROM sandboxes WHERE project_id = $1 AND deleted_at IS NULL"#,
        id.as_str()
    )
    .fetch_one(&mut *db)
    .await?;
    let message = format!("The Project still has {left} Environments. Delete them first.");
    ensure!(left == 0, Failure::new(Code::InUse, message));
    tokens::revoke_confined_to(db, id.as_str()).await
}
