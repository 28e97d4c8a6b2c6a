//! Deletes the packs and manifests that no checkpoint needs. A leak is preferred to a loss. A layer counts as a
//! checkpoint here. So do a template's warm start, the built image that a sandbox was made from, and the memory that
//! a sandbox last stored.
//!
//! A new checkpoint needs only two kinds of objects: those recorded with it, and those of a checkpoint that
//! exists while it holds its sandbox's lock. So once no checkpoint needs a recorded object, none ever will,
//! and one consistent read of both tables is enough to *condemn* the object (mark it for deletion). A
//! condemned object is deleted after the grace period.
//!
//! An object without a row is an *orphan*: its checkpoint has failed, or has yet to commit. An old orphan
//! gets a condemned row, which makes the checkpoint fail if it tries to commit after all.
//!
//! The same read tells which blobs of each pack are needed, so a collection also [repacks](super::repacking).

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use berm_storage::ListedObject;
use berm_storage::manifest::{AccountStore, Depth, NewObject, Walk};
use berm_types::failure::{Code, Failure};
use berm_types::id::AccountId;
use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use sqlx::types::Json;
use sqlx::{PgConnection, PgPool};

use super::repacking::{self, RecordedObject};
use super::sandboxes::Sandbox;

const CONCURRENT_DELETES: usize = 8;
/// How many accounts a collection visits with no sign that they have garbage.
const ACCOUNTS_VISITED_IN_TURN: i64 = 50;

/// Whether objects count among their sandbox's stored bytes.
#[derive(Clone, Copy)]
pub(crate) enum Billing<'a> {
    Billed,
    /// They belong to the hibernation whose RAM has this manifest.
    FreeFor(&'a str),
}

pub(crate) fn maybe_collected() -> Failure {
    Failure::new(Code::CheckpointFailed, "The checkpoint was not stored: its data may have been collected.")
}

/// Records the objects that a new checkpoint has uploaded. Fails if any may have been collected.
pub(crate) async fn claim(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    objects: &[NewObject],
    billing: Billing<'_>,
) -> Result<()> {
    if objects.is_empty() {
        return Ok(());
    }
    let (paths, sizes): (Vec<_>, Vec<_>) =
        objects.iter().map(|object| (object.path.clone(), object.bytes)).unzip();
    let free_for = match billing {
        Billing::Billed => None,
        Billing::FreeFor(manifest) => Some(manifest),
    };
    let inserted = sqlx::query!(
        "INSERT INTO objects (account_id, sandbox_id, path, bytes, free_for)
        SELECT $1, $2, path, bytes, $5 FROM unnest($3::text[], $4::bigint[]) AS new (path, bytes)
        ON CONFLICT DO NOTHING",
        sandbox.account_id.as_str(),
        sandbox.id.as_str(),
        &paths,
        &sizes,
        free_for
    )
    .execute(db)
    .await?;
    ensure!(inserted.rows_affected() == paths.len() as u64, maybe_collected());
    Ok(())
}

/// Elects one scheduler to collect in each `period`. Returns the start of the grace period to the winner.
pub async fn claim_collection(
    pool: &PgPool,
    period: Duration,
    grace: Duration,
) -> Result<Option<DateTime<Utc>>> {
    let query = sqlx::query_scalar!(
        r#"UPDATE installation SET collected_at = now() WHERE collected_at + interval '1 s' * $1 < now()
        RETURNING now() - interval '1 s' * $2 AS "grace_began!""#,
        period.as_secs_f64(),
        grace.as_secs_f64()
    );
    Ok(query.fetch_optional(pool).await?)
}

/// Picks the accounts for a collection that comes every `period`: those with a recent job, and those with objects
/// to delete. Orphans leave no sign in the database, so the other accounts take turns.
pub async fn pick_accounts(
    pool: &PgPool,
    period: Duration,
    grace_began: DateTime<Utc>,
) -> Result<Vec<AccountId>> {
    let query = sqlx::query_scalar!(
        "SELECT id FROM accounts WHERE id IN (
            SELECT account_id FROM jobs WHERE finished_at > now() - interval '2 s' * $1
            UNION SELECT account_id FROM objects WHERE condemned_at < $2 AND sandbox_id IS NOT NULL
            UNION (SELECT id FROM accounts ORDER BY collected_at LIMIT $3)
        )",
        period.as_secs_f64(),
        grace_began,
        ACCOUNTS_VISITED_IN_TURN
    );
    Ok(query.fetch_all(pool).await?)
}

/// Collects one account's garbage, and returns the bytes freed. Skips objects condemned since `grace_began`,
/// and orphans stored since then.
pub async fn collect(
    pool: &PgPool,
    account_store: AccountStore<'_>,
    grace_began: DateTime<Utc>,
) -> Result<u64> {
    let account = account_store.account;
    // This comes first, so that an account whose collection fails does not take the turns of others.
    sqlx::query!("UPDATE accounts SET collected_at = now() WHERE id = $1", account.as_str())
        .execute(pool)
        .await?;
    let listed = account_store.list().await?;
    // One statement, so that all tables are seen at the same moment.
    let rows = sqlx::query!(
        r#"SELECT
            ARRAY(
                SELECT c.manifest FROM checkpoints c JOIN sandboxes s ON s.id = c.sandbox_id WHERE s.account_id = $1
                UNION SELECT manifest FROM layers WHERE account_id = $1
                UNION SELECT manifest FROM warm_starts WHERE account_id = $1
                UNION SELECT image_manifest FROM sandboxes WHERE account_id = $1 AND image_manifest IS NOT NULL
                UNION SELECT unnest(ARRAY[memory ->> 'ram', memory ->> 'devices']) FROM (
                    SELECT c.memory FROM checkpoints c JOIN sandboxes s ON s.id = c.sandbox_id WHERE s.account_id = $1
                    UNION ALL SELECT memory FROM warm_starts WHERE account_id = $1
                ) memories WHERE memory IS NOT NULL
            ) AS "manifests!",
            ARRAY(
                SELECT unnest(ARRAY[memory ->> 'ram', memory ->> 'devices']) FROM sandboxes
                WHERE account_id = $1 AND memory IS NOT NULL
            ) AS "hibernation_manifests!",
            ARRAY(
                SELECT to_json(o) FROM (
                    SELECT path, coalesce(original_path, path) AS original_path, bytes, is_sealed,
                        free_for IS NULL AS is_billed
                    FROM objects
                    WHERE account_id = $1 AND condemned_at IS NULL
                ) o
            ) AS "recorded!: Vec<Json<RecordedObject>>""#,
        account.as_str()
    )
    .fetch_one(pool)
    .await?;
    let mut walk = Walk::new(account_store, Depth::Pages);
    for manifest in &rows.manifests {
        walk.visit(manifest).await?;
    }
    let recorded: Vec<_> = rows.recorded.into_iter().map(|object| object.0).collect();
    let packs_of_checkpoints = walk.pack_paths();
    for object in &recorded {
        if !object.is_billed && packs_of_checkpoints.contains(&object.original_path) {
            bill(pool, &object.path).await?;
        }
    }
    for manifest in &rows.hibernation_manifests {
        walk.visit(manifest).await?;
    }
    let needed = walk.into_needed().await?;

    // One row at a time, so that no row stays locked while waiting for a checkpoint that has locked another.
    for object in recorded.iter().filter(|object| !needed.contains_key(&object.original_path)) {
        condemn(pool, &object.path).await?;
    }
    let recorded_paths: HashSet<_> = recorded.iter().map(|object| &object.path).collect();
    for object in &listed {
        let is_orphan = !recorded_paths.contains(&object.path) && !needed.contains_key(&object.path);
        if is_orphan && object.stored_at < grace_began {
            condemn_orphan(pool, account, &object.path).await?;
        }
    }
    let freed = delete_condemned(pool, account_store, listed, grace_began).await?;
    repacking::replace_sparse_and_plain(pool, account_store, &recorded, &needed).await?;
    Ok(freed)
}

/// For an object that a hibernation has stored, and that a checkpoint needs.
async fn bill(pool: &PgPool, path: &str) -> Result<()> {
    sqlx::query!(
        "WITH billed AS (
            UPDATE objects SET free_for = NULL WHERE path = $1 AND free_for IS NOT NULL AND condemned_at IS NULL
            RETURNING sandbox_id, bytes
        )
        UPDATE sandboxes s SET stored_bytes = stored_bytes + bytes, meter_at = now() FROM billed WHERE s.id = sandbox_id",
        path
    )
    .execute(pool)
    .await?;
    Ok(())
}

async fn condemn(pool: &PgPool, path: &str) -> Result<()> {
    sqlx::query!(
        "WITH condemned AS (
            UPDATE objects SET condemned_at = now() WHERE path = $1 AND condemned_at IS NULL
            RETURNING sandbox_id, bytes, free_for
        )
        UPDATE sandboxes s SET stored_bytes = stored_bytes - bytes FROM condemned
        WHERE s.id = sandbox_id AND bytes > 0 AND free_for IS NULL",
        path
    )
    .execute(pool)
    .await?;
    Ok(())
}

async fn condemn_orphan(pool: &PgPool, account: &AccountId, path: &str) -> Result<()> {
    sqlx::query!(
        "INSERT INTO objects (account_id, path, bytes, condemned_at) VALUES ($1, $2, 0, now()) ON CONFLICT DO NOTHING",
        account.as_str(), path
    ).execute(pool).await?;
    Ok(())
}

async fn delete_condemned(
    pool: &PgPool,
    account_store: AccountStore<'_>,
    mut listed: Vec<ListedObject>,
    grace_began: DateTime<Utc>,
) -> Result<u64> {
    let due = sqlx::query_scalar!(
        "SELECT path FROM objects WHERE account_id = $1 AND (condemned_at < $2 OR sandbox_id IS NULL)",
        account_store.account.as_str(),
        grace_began
    )
    .fetch_all(pool)
    .await?;
    let due_paths: HashSet<&String> = due.iter().collect();
    listed.retain(|object| due_paths.contains(&object.path));

    let bytes = listed.iter().map(|object| object.bytes).sum();
    let deletes =
        stream::iter(listed).map(|object| async move { account_store.store.delete_listed(&object).await });
    deletes.buffer_unordered(CONCURRENT_DELETES).try_collect::<()>().await?;

    // An orphan's row stays, so that its checkpoint cannot commit. Retention deletes the row along with old
    // jobs.
    sqlx::query!("DELETE FROM objects WHERE path = ANY ($1) AND sandbox_id IS NOT NULL", &due)
        .execute(pool)
        .await?;
    Ok(bytes)
}
