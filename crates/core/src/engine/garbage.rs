//! Deletes the packs and manifests that no checkpoint needs. A leak is preferred to a loss.
//!
//! A new checkpoint needs only objects that are recorded with it, and those of a checkpoint that
//! exists then, under its sandbox's lock. So a recorded object that no checkpoint needs at one
//! moment is never needed again, and one look at both tables is enough to condemn it.
//!
//! An object without a row is from a checkpoint that failed, or has yet to commit. Once it is old it
//! gets a row that is condemned, and its checkpoint, should that come after all, is refused.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use sqlx::{PgConnection, PgPool};

use super::sandboxes::Sandbox;
use crate::failure::{Code, Failure};
use crate::manifest::{Shelf, Stored, Walk};
use crate::store::{Object, manifest_path, pack_path, shelf_path};

const DELETES_AT_ONCE: usize = 8;

/// Records the objects that a checkpoint has brought.
pub(crate) async fn claim(db: &mut PgConnection, sandbox: &Sandbox, stored: &Stored) -> Result<()> {
    let collected = || {
        Failure::new(
            Code::CheckpointFailed,
            "The checkpoint was not stored: its data may have been collected.",
        )
    };
    ensure!(stored.parent.is_none() || stored.parent == sandbox.manifest, collected());
    if stored.packs.is_empty() {
        return Ok(());
    }
    let packs = stored.packs.iter().map(|(pack, bytes)| (pack_path(&sandbox.account_id, pack), *bytes));
    let objects = packs.chain([(manifest_path(&sandbox.account_id, &stored.manifest), 0)]);
    let (paths, sizes): (Vec<String>, Vec<_>) =
        objects.map(|(path, bytes)| (path.to_string(), bytes)).unzip();
    let insert = "INSERT INTO objects (account_id, sandbox_id, path, bytes)
                  SELECT $1, $2, path, bytes FROM unnest($3::text[], $4::bigint[]) AS new (path, bytes) ON CONFLICT DO NOTHING";
    let inserted = sqlx::query(insert)
        .bind(&sandbox.account_id)
        .bind(&sandbox.id)
        .bind(&paths)
        .bind(sizes)
        .execute(db)
        .await?;
    ensure!(inserted.rows_affected() == paths.len() as u64, collected());
    Ok(())
}

/// Spares what was condemned after `old`, or has no row and was stored after that.
/// Returns the bytes that were freed.
pub async fn collect(pool: &PgPool, shelf: Shelf<'_>, old: DateTime<Utc>) -> Result<u64> {
    let listed: Vec<_> = shelf.store.0.list(Some(&shelf_path(shelf.account))).try_collect().await?;
    let select = "SELECT ARRAY(SELECT DISTINCT c.manifest FROM checkpoints c JOIN sandboxes s ON s.id = c.sandbox_id WHERE s.account_id = $1),
                         ARRAY(SELECT path FROM objects WHERE account_id = $1 AND condemned_at IS NULL)";
    let (manifests, recorded): (Vec<String>, Vec<String>) =
        sqlx::query_as(select).bind(shelf.account).fetch_one(pool).await?;
    let mut walk = Walk::new(shelf, false);
    for manifest in &manifests {
        walk.visit(manifest).await?;
    }
    let needed = walk.reached();
    let unneeded: Vec<_> = recorded.iter().filter(|path| !needed.contains(&Path::from(&***path))).collect();
    for path in unneeded {
        let condemn = "WITH condemned AS (UPDATE objects SET condemned_at = now() WHERE path = $1 AND condemned_at IS NULL RETURNING sandbox_id, bytes)
                       UPDATE sandboxes s SET stored_bytes = stored_bytes - bytes FROM condemned WHERE s.id = sandbox_id AND bytes > 0";
        sqlx::query(condemn).bind(path).execute(pool).await?;
    }
    // One at a time, so that this holds no row while it waits for a checkpoint that wants another.
    let recorded: HashSet<_> = recorded.iter().map(String::as_str).collect();
    let is_stray = |path: &Path| !recorded.contains(path.as_ref()) && !needed.contains(path);
    for stray in listed.iter().filter(|object| object.last_modified < old && is_stray(&object.location)) {
        let insert = "INSERT INTO objects (account_id, path, bytes, condemned_at) VALUES ($1, $2, 0, now()) ON CONFLICT DO NOTHING";
        sqlx::query(insert).bind(shelf.account).bind(stray.location.as_ref()).execute(pool).await?;
    }

    let select =
        "SELECT path FROM objects WHERE account_id = $1 AND (condemned_at < $2 OR sandbox_id IS NULL)";
    let select = sqlx::query_scalar(select).bind(shelf.account).bind(old);
    let condemned: HashSet<String> = select.fetch_all(pool).await?.into_iter().collect();
    let doomed: Vec<_> =
        listed.into_iter().filter(|object| condemned.contains(object.location.as_ref())).collect();
    let (bytes, store) = (doomed.iter().map(|object| object.size).sum(), shelf.store);
    let deletes =
        stream::iter(doomed).map(|object| async move { store.delete(&Object(object.location)).await });
    deletes.buffer_unordered(DELETES_AT_ONCE).try_collect::<()>().await?;
    // Only a stray's row has a checkpoint to keep out. It goes with the old jobs.
    let forget = "DELETE FROM objects WHERE path = ANY ($1) AND sandbox_id IS NOT NULL";
    sqlx::query(forget).bind(Vec::from_iter(condemned)).execute(pool).await?;
    Ok(bytes)
}
