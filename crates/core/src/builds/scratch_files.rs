//! The uploads that builds and imports read. They share one size limit for each account.
//!
//! A file that nothing needs is kept for a day, so that the next build need not upload it again. It is given up
//! sooner if the account needs the space.

use anyhow::{Result, ensure};
use berm_storage::{Object, Store};
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, ScratchFileId};
use sqlx::{PgConnection, PgPool};

/// Even a small file counts this much, which limits the number of files.
const SMALLEST_BYTES: i64 = 256 << 10;

pub struct ScratchFile {
    pub id: ScratchFileId,
    pub bytes: i64,
}

/// Serializes an account's reservations and image jobs.
pub(crate) async fn lock_account(db: &mut PgConnection, account: &AccountId) -> Result<()> {
    sqlx::query!("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", account.as_str())
        .execute(db)
        .await?;
    Ok(())
}

/// Makes room for `file.bytes` of an upload that is under way. Call again when the upload grows past that.
pub async fn reserve(
    pool: &PgPool,
    account: &AccountId,
    name: &str,
    file: &ScratchFile,
    limit_mib: u64,
) -> Result<()> {
    let mut db = pool.begin().await?;
    lock_account(&mut db, account).await?;
    let room = i64::try_from(limit_mib << 20)? - file.bytes.max(SMALLEST_BYTES);
    // A file that was just uploaded is kept, because its build is about to be submitted.
    let others = sqlx::query_scalar!(
        r#"WITH other AS (
            SELECT id, greatest(bytes, $4) AS bytes, used_at, used_at > now() - interval '10 min' OR is_needed(f) AS is_kept
            FROM scratch_files f WHERE account_id = $1 AND name IS NOT NULL AND id <> $2
        ), ranked AS (
            SELECT id, is_kept, bytes, sum(bytes) OVER (ORDER BY is_kept DESC, used_at DESC, id) > $3::bigint AS is_excess FROM other
        ), given_up AS (
            UPDATE scratch_files SET name = NULL WHERE id IN (SELECT id FROM ranked WHERE is_excess AND NOT is_kept)
        )
        SELECT coalesce(sum(bytes), 0)::bigint AS "bytes!" FROM ranked WHERE is_kept"#,
        account.as_str(),
        file.id.as_str(),
        room,
        SMALLEST_BYTES
    );
    let message = format!(
        "The account's uploads for builds and imports would take over {limit_mib} MiB. An upload counts until its jobs \
         have ended and it has been unused for 10 minutes."
    );
    ensure!(others.fetch_one(&mut *db).await? <= room, Failure::new(Code::LimitReached, message));
    sqlx::query!(
        "INSERT INTO scratch_files (id, account_id, name, bytes) VALUES ($1, $2, $3, $4)
        ON CONFLICT (id) DO UPDATE SET name = $3, bytes = $4, used_at = now()",
        file.id.as_str(),
        account.as_str(),
        name,
        file.bytes
    )
    .execute(&mut *db)
    .await?;
    Ok(db.commit().await?)
}

/// Call once the whole file is in the store.
pub async fn complete(pool: &PgPool, file: &ScratchFile) -> Result<()> {
    let updated = sqlx::query!(
        "UPDATE scratch_files SET is_complete = true, bytes = $2, used_at = now() WHERE id = $1 AND name IS NOT NULL",
        file.id.as_str(),
        file.bytes
    );
    let message = "The upload was so slow that its space was given to another.";
    ensure!(updated.execute(pool).await?.rows_affected() == 1, Failure::new(Code::LimitReached, message));
    Ok(())
}

pub async fn give_up(pool: &PgPool, id: &ScratchFileId) -> Result<()> {
    sqlx::query!("UPDATE scratch_files SET name = NULL WHERE id = $1", id.as_str()).execute(pool).await?;
    Ok(())
}

/// Finds the newest complete file with this name, and keeps it for longer.
pub async fn take_into_use(
    db: &mut PgConnection,
    account: &AccountId,
    name: &str,
) -> Result<Option<ScratchFile>> {
    let query = sqlx::query_as!(
        ScratchFile,
        "UPDATE scratch_files SET used_at = now() WHERE name = $2 AND id = (
            SELECT id FROM scratch_files WHERE account_id = $1 AND name = $2 AND is_complete ORDER BY used_at DESC LIMIT 1
        )
        RETURNING id, bytes",
        account.as_str(),
        name
    );
    Ok(query.fetch_optional(db).await?)
}

/// The archive of an import is named after its job, and is deleted as soon as that job has ended.
pub async fn delete_unused(pool: &PgPool, store: &Store, limit: i64) -> Result<()> {
    sqlx::query!(
        "UPDATE scratch_files f SET name = NULL
        WHERE name IS NOT NULL AND CASE
            WHEN used_at < now() - interval '1 day' THEN NOT is_needed(f)
            ELSE EXISTS (SELECT FROM jobs WHERE id = f.name AND finished_at IS NOT NULL)
        END"
    )
    .execute(pool)
    .await?;
    let given_up =
        sqlx::query!("SELECT id, account_id FROM scratch_files WHERE name IS NULL LIMIT $1", limit);
    for file in given_up.fetch_all(pool).await? {
        store.delete(&Object::scratch(&file.account_id, &file.id)).await?;
        sqlx::query!("DELETE FROM scratch_files WHERE id = $1", file.id.as_str()).execute(pool).await?;
    }
    Ok(())
}
