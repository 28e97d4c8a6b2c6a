//! Replaces the packs that are mostly garbage, and the packs and manifests that are not encrypted.
//!
//! A new checkpoint reuses blobs only from a checkpoint that still exists, so a blob that no checkpoint needs is
//! never needed again. So a replacement that has the needed blobs serves every later checkpoint too. The
//! replaced object is condemned, and stays for the grace period like any other. A replacement that fails to be
//! recorded is an orphan.

use std::collections::HashMap;

use anyhow::Result;
use berm_storage::RepackedPack;
use berm_storage::manifest::{AccountStore, Needed, NewObject};
use serde::Deserialize;
use sqlx::PgPool;

/// A pack is repacked once one part in this many is garbage. Packs then take at most 1.25 times the live data.
const GARBAGE_DIVISOR: i64 = 5;
/// Less garbage than this is not worth a write.
const MIN_GARBAGE_BYTES: i64 = 4096;
/// For one account in one collection, so that other accounts are not kept waiting.
const MAX_REPLACEMENTS: usize = 5000;

/// An object that is not condemned.
#[derive(Debug, Deserialize)]
pub(super) struct RecordedObject {
    pub path: String,
    /// The path by which checkpoints name the object.
    pub original_path: String,
    bytes: i64,
    is_sealed: bool,
    pub is_billed: bool,
}

impl RecordedObject {
    fn is_worth_replacing(&self, needed: &Needed) -> bool {
        let is_sparse = match needed {
            Needed::Pack(live) => {
                self.bytes - live.bytes() >= MIN_GARBAGE_BYTES.max(self.bytes / GARBAGE_DIVISOR)
            }
            Needed::Manifest { .. } => false,
        };
        is_sparse || !self.is_sealed
    }
}

/// `recorded` and `needed` must come from the same moment. A damaged pack does not keep the others from being
/// replaced, and the first error is returned.
pub(super) async fn replace_sparse_and_plain(
    pool: &PgPool,
    account_store: AccountStore<'_>,
    recorded: &[RecordedObject],
    needed: &HashMap<String, Needed>,
) -> Result<()> {
    let mut due: Vec<_> = (recorded.iter())
        .filter_map(|object| Some((object, needed.get(&object.original_path)?)))
        .filter(|(object, needed)| object.is_worth_replacing(needed))
        .collect();
    due.truncate(MAX_REPLACEMENTS);
    let mut results = Vec::new();
    for (old, needed) in due {
        let replaced = replace(pool, account_store, old, needed).await;
        // Another scheduler may have replaced the object meanwhile, and dropped blobs that were needed until then.
        if replaced.is_err() && is_current(pool, old).await? {
            results.push(replaced);
        }
    }
    results.into_iter().collect()
}

async fn replace(
    pool: &PgPool,
    account_store: AccountStore<'_>,
    old: &RecordedObject,
    needed: &Needed,
) -> Result<()> {
    match needed {
        Needed::Manifest { name } => record(pool, old, &account_store.seal_manifest(name).await?, None).await,
        Needed::Pack(live) => {
            let (new, location) = account_store.repack(live).await?;
            metrics::counter!("berm_repacked_bytes_total").increment(new.bytes.unsigned_abs());
            record(pool, old, &new, Some(&location)).await
        }
    }
}

async fn is_current(pool: &PgPool, object: &RecordedObject) -> Result<bool> {
    let query = sqlx::query!("SELECT FROM objects WHERE path = $1 AND condemned_at IS NULL", object.path);
    Ok(query.fetch_optional(pool).await?.is_some())
}

/// Changes nothing if `old` has been condemned meanwhile, or `new` has been taken for an orphan.
async fn record(
    pool: &PgPool,
    old: &RecordedObject,
    new: &NewObject,
    location: Option<&RepackedPack>,
) -> Result<()> {
    sqlx::query!(
        "WITH old AS (
            SELECT account_id, sandbox_id, bytes, free_for FROM objects WHERE path = $1 AND condemned_at IS NULL FOR UPDATE
        ), new AS (
            INSERT INTO objects (account_id, sandbox_id, path, bytes, original_path, original_offsets, blob_ends, free_for)
            SELECT account_id, sandbox_id, $2, $3, $4, $5, $6, free_for FROM old ON CONFLICT DO NOTHING RETURNING bytes
        ), condemned AS (
            UPDATE objects SET condemned_at = now() WHERE path = $1 AND EXISTS (SELECT FROM new)
        )
        UPDATE sandboxes s SET stored_bytes = stored_bytes - old.bytes + new.bytes FROM old, new
        WHERE s.id = old.sandbox_id AND old.bytes <> new.bytes AND old.free_for IS NULL",
        old.path,
        new.path,
        new.bytes,
        location.map(|_| &old.original_path),
        location.map(|location| &location.original_offsets[..]),
        location.map(|location| &location.blob_ends[..])
    )
    .execute(pool)
    .await?;
    Ok(())
}
