//! Measurements of the CPU, memory and disk that a sandbox uses. Each is kept for an hour.

use anyhow::Result;
use berm_protocol::agent::Usage;
use berm_types::environments::UsageSample;
use berm_types::id::SandboxId;
use sqlx::PgPool;

pub async fn record(pool: &PgPool, sandbox: &SandboxId, cpu_percent: f64, usage: Usage) -> Result<()> {
    sqlx::query!(
        "INSERT INTO usage_samples (sandbox_id, cpu_percent, memory_bytes, cache_bytes, disk_bytes)
        VALUES ($1, $2, $3, $4, $5)",
        sandbox.as_str(),
        cpu_percent,
        i64::try_from(usage.memory_bytes)?,
        i64::try_from(usage.cache_bytes)?,
        i64::try_from(usage.disk_bytes)?
    )
    .execute(pool)
    .await?;
    Ok(())
}

/// Oldest first. `first` and `last` are Unix seconds, and both are included.
pub async fn between(pool: &PgPool, sandbox: &SandboxId, first: i64, last: i64) -> Result<Vec<UsageSample>> {
    let query = sqlx::query_as!(
        UsageSample,
        "SELECT at, cpu_percent, memory_bytes, cache_bytes, disk_bytes FROM usage_samples
        WHERE sandbox_id = $1 AND floor(extract(epoch FROM at))::bigint BETWEEN $2 AND $3 ORDER BY at",
        sandbox.as_str(),
        first,
        last
    );
    Ok(query.fetch_all(pool).await?)
}

pub async fn delete_old(pool: &PgPool) -> Result<()> {
    sqlx::query!("DELETE FROM usage_samples WHERE at < now() - interval '1 hour'").execute(pool).await?;
    Ok(())
}
