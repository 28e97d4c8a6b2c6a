//! Deletes the Runs that are older than the operator keeps them. Their checkpoints are not affected.

use anyhow::Result;
use berm_storage::Store;
use sqlx::PgPool;

use super::records::{RecordAddress, RecordKind};
use crate::engine::sandboxes;

/// Deletes at most `limit` Runs, the oldest first.
pub async fn delete_older_than(pool: &PgPool, store: &Store, days: u32, limit: i64) -> Result<()> {
    let due = sqlx::query!(
        r#"SELECT r.id, s.id AS sandbox, s.account_id, output_parts, collected_files,
            patch_bytes > octet_length(patch) AS "has_stored_patch!"
        FROM runs r JOIN sandboxes s ON s.owner_id = r.environment_id
        WHERE finished_at < now() - interval '1 day' * $1::bigint ORDER BY finished_at LIMIT $2"#,
        i64::from(days),
        limit
    );
    for run in due.fetch_all(pool).await? {
        // The objects go first, because only the row says what they are.
        let address = |kind| RecordAddress {
            account: run.account_id.clone(),
            sandbox: run.sandbox.clone(),
            run: run.id.clone(),
            kind,
        };
        let part_starts = [0].iter().chain(&run.output_parts).take(run.output_parts.len());
        for start in part_starts {
            store.delete(&address(RecordKind::Output).part(start.unsigned_abs())).await?;
        }
        if run.has_stored_patch {
            store.delete(&address(RecordKind::Patch).part(0)).await?;
        }
        if run.collected_files.is_some() {
            store.delete(&address(RecordKind::Files).part(0)).await?;
        }

        let mut db = pool.begin().await?;
        sandboxes::lock(&mut db, &run.sandbox).await?;
        sqlx::query!(
            "WITH deleted AS (DELETE FROM runs WHERE id = $1 RETURNING stored_bytes)
            UPDATE sandboxes SET run_bytes = run_bytes - deleted.stored_bytes FROM deleted WHERE id = $2",
            run.id.as_str(),
            run.sandbox.as_str()
        )
        .execute(&mut *db)
        .await?;
        db.commit().await?;
    }
    Ok(())
}
