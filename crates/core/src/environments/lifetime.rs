//! An Environment's lifetime, at whose end the scheduler deletes it. Forks do not inherit the lifetime.

use anyhow::Result;
use berm_types::id::SandboxId;
use sqlx::{PgConnection, PgPool};

use crate::engine::sandboxes::Sandbox;

/// The lifetime counts from now. `None` removes it.
pub async fn set(db: &mut PgConnection, sandbox: &Sandbox, seconds: Option<i64>) -> Result<()> {
    sqlx::query!(
        "UPDATE environments SET ttl_seconds = $2::bigint, expires_at = now() + interval '1 s' * $2::bigint
        WHERE sandbox_id = $1",
        sandbox.id.as_str(),
        seconds
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Makes every lifetime count from now. A restored backup does not know which lifetimes were extended after it
/// was taken.
pub(crate) async fn restart_all(pool: &PgPool) -> Result<()> {
    sqlx::query!(
        "UPDATE environments SET expires_at = now() + interval '1 s' * ttl_seconds WHERE ttl_seconds IS NOT NULL"
    )
    .execute(pool)
    .await?;
    Ok(())
}

/// The sandboxes of the Environments whose lifetime has ended. With `only`, checks just that sandbox.
pub async fn expired(db: &mut PgConnection, only: Option<&SandboxId>, limit: i64) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        r#"SELECT sandbox_id AS "sandbox_id: SandboxId" FROM environments
        WHERE expires_at <= now() AND ($1::text IS NULL OR sandbox_id = $1) LIMIT $2"#,
        only as _,
        limit
    );
    Ok(query.fetch_all(db).await?)
}
