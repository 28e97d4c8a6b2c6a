//! Deletes from the store the uploads of finished jobs, unused scratch files, the Run output of deleted sandboxes,
//! and Runs that have expired.

use anyhow::Result;
use berm_core::builds::scratch_files;
use berm_core::engine::{jobs, retention};
use berm_core::environments::runs;
use berm_storage::{Store, Upload};
use chrono::{TimeDelta, Utc};
use sqlx::PgPool;

use crate::locking::BATCH_SIZE;
use crate::settings::Settings;

/// An upload whose job was not recorded within this long belongs to a request that was refused.
const RECORDING_LIMIT: TimeDelta = TimeDelta::hours(1);
const UPLOADS_PER_PASS: usize = 20_000;

pub async fn pass(pool: &PgPool, store: &Store, settings: &Settings) -> Result<()> {
    let recording_limit = RECORDING_LIMIT.min(TimeDelta::seconds(settings.grace_seconds.into()));
    for Upload { job, object } in store.uploads(UPLOADS_PER_PASS).await? {
        let is_needed = jobs::needs_upload(&mut *pool.acquire().await?, &job).await?;
        let is_unused = match is_needed {
            Some(is_needed) => !is_needed,
            // No such job is recorded.
            None => object.stored_at + recording_limit < Utc::now(),
        };
        if is_unused {
            store.delete_listed(&object).await?;
        }
    }
    for id in retention::sandboxes_to_purge(pool, BATCH_SIZE).await? {
        store.delete_runs(&id).await?;
        retention::mark_purged(pool, &id).await?;
    }
    if let Some(days) = settings.run_retention_days {
        runs::expiry::delete_older_than(pool, store, days, 10 * BATCH_SIZE).await?;
    }
    scratch_files::delete_unused(pool, store, BATCH_SIZE).await
}
