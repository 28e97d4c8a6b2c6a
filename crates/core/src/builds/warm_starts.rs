//! Warm starts: for a template with a start command, the files and the memory of a sandbox in which that command
//! is ready. A warm start outlives the sandbox that it was saved from.

use anyhow::Result;
use berm_types::id::BuildId;
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use crate::engine::checkpoints::{CheckpointMemory, Source};
use crate::engine::sandboxes::StoredMemory;

pub struct WarmStart {
    pub manifest: String,
    pub memory: CheckpointMemory,
}

/// The transaction must have locked the checkpoint's sandbox.
pub async fn create(db: &mut PgConnection, build: &BuildId, checkpoint: &Source) -> Result<()> {
    sqlx::query!(
        "INSERT INTO warm_starts (build_id, account_id, manifest, memory, processes)
        SELECT b.id, b.account_id, manifest, memory, processes FROM builds b, checkpoints c WHERE b.id = $1 AND c.id = $2
        ON CONFLICT DO NOTHING",
        build.as_str(),
        checkpoint.id.as_str()
    )
    .execute(db)
    .await?;
    Ok(())
}

/// The warm start cannot be deleted until the transaction ends.
pub async fn find(db: &mut PgConnection, build: &BuildId) -> Result<Option<WarmStart>> {
    let query = sqlx::query!(
        r#"SELECT manifest, memory AS "memory: Json<StoredMemory>", processes FROM warm_starts
        WHERE build_id = $1 FOR KEY SHARE"#,
        build.as_str()
    );
    Ok(query.fetch_optional(db).await?.map(|row| WarmStart {
        manifest: row.manifest,
        memory: CheckpointMemory { stored: row.memory.0, processes: row.processes },
    }))
}

/// Deletes the warm starts of the finished builds that no image name points at.
pub async fn delete_unused(pool: &PgPool) -> Result<()> {
    sqlx::query!(
        "DELETE FROM warm_starts USING builds b
        WHERE b.id = warm_starts.build_id AND finished_at IS NOT NULL
            AND NOT EXISTS (SELECT FROM image_names WHERE build_id = b.id)"
    )
    .execute(pool)
    .await?;
    Ok(())
}
