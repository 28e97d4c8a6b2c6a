//! Deletes from the store the uploads of finished jobs, unused scratch files, and the Run output of deleted sandboxes.

use anyhow::Result;
use berm_core::builds::scratch_files;
use berm_core::engine::{jobs, retention};
use berm_storage::{Object, Store};
use chrono::{TimeDelta, Utc};
use sqlx::PgPool;

use crate::locking::BATCH_SIZE;
use crate::settings::Settings;

/// An upload whose job was not recorded within this long belongs to a request that was refused.
const RECORDING_LIMIT: TimeDelta = TimeDelta::hours(1);
const UPLOADS_PER_PASS: usize = 20_000;

pub async fn pass(pool: &PgPool, store: &Store, settings: &Settings) -> Result<()> {
    let recording_limit = RECORDING_LIMIT.min(TimeDelta::seconds(settings.grace_seconds.into()));
    for (job, stored_at) in store.uploads(UPLOADS_PER_PASS).await? {
        let has_finished = jobs::has_finished(&mut *pool.acquire().await?, &job).await?;
        let is_unused = match has_finished {
            Some(has_finished) => has_finished,
            // No such job is recorded.
            None => stored_at + recording_limit < Utc::now(),
        };
        if is_unused {
            store.delete(&Object::upload(&job)).await?;
        }
    }
    for id in retention::sandboxes_to_purge(pool, BATCH_SIZE).await? {
        store.delete_runs(&id).await?;
        retention::mark_purged(pool, &id).await?;
    }
    scratch_files::delete_unused(pool, store, BATCH_SIZE).await
}
