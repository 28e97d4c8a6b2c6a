//! Which API tokens have created or connected to each E2B sandbox. A sandbox's access token and traffic token
//! are derived from such a grant, and so stop working when the API token is revoked.

use anyhow::Result;
use berm_types::id::{EnvironmentId, TokenId};
use sqlx::{PgConnection, PgPool};

pub struct Grant {
    /// The E2B id of the sandbox.
    pub sandbox: String,
    pub token: TokenId,
}

/// The sandbox must be locked.
pub async fn add(db: &mut PgConnection, environment: &EnvironmentId, token: &TokenId) -> Result<()> {
    sqlx::query!(
        "INSERT INTO e2b_grants (environment_id, token_id) SELECT $1, id FROM tokens WHERE id = $2 FOR KEY SHARE
        ON CONFLICT DO NOTHING",
        environment.as_str(),
        token.as_str()
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The grants of the sandboxes that answer calls, most recently started first. With `only`, just those of that
/// sandbox.
pub async fn of_reachable_sandboxes(pool: &PgPool, only: Option<&str>, limit: i64) -> Result<Vec<Grant>> {
    let query = sqlx::query_as!(
        Grant,
        "SELECT e.host_id AS sandbox, g.token_id AS token
        FROM e2b_grants g JOIN e2b_sandboxes b USING (environment_id) JOIN environments e ON e.id = environment_id
        WHERE (b.paused_at IS NULL OR b.auto_resume) AND ($1::text IS NULL OR e.host_id = $1)
        ORDER BY b.paused_at IS NULL DESC, b.started_at DESC LIMIT $2",
        only,
        limit
    );
    Ok(query.fetch_all(pool).await?)
}
