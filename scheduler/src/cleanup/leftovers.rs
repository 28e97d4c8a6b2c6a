//! Deletes from the store what belonged to jobs that have ended, and to deleted sandboxes' Runs.

use anyhow::Result;
use berm_core::id::SandboxId;
use berm_core::store::{Object, Store};
use chrono::{TimeDelta, Utc};
use sqlx::PgPool;

use crate::Settings;

/// An upload whose job was not recorded within this long belongs to a request that was refused.
const RECORDING_LIMIT: TimeDelta = TimeDelta::hours(1);
const UPLOADS_PER_PASS: usize = 20_000;

pub async fn pass(pool: &PgPool, store: &Store, settings: &Settings) -> Result<()> {
    let limit = RECORDING_LIMIT.min(TimeDelta::seconds(settings.grace_seconds.into()));
    let uploads = store.uploads(UPLOADS_PER_PASS).await?;
    let select = "SELECT finished_at IS NOT NULL FROM jobs WHERE id = $1";
    for (job, stored_at) in uploads {
        let ended: Option<bool> = sqlx::query_scalar(select).bind(&job).fetch_optional(pool).await?;
        if ended.unwrap_or(stored_at + limit < Utc::now()) {
            store.delete(&Object::upload(&job)).await?;
        }
    }

    // A worker that has not heard of the delete yet may still store a Run's output, so a sandbox
    // stays on the list for a while.
    let select = "SELECT id FROM sandboxes WHERE purging ORDER BY deleted_at LIMIT $1";
    for id in sqlx::query_scalar::<_, SandboxId>(select).bind(crate::BATCH).fetch_all(pool).await? {
        store.delete_runs(&id).await?;
        let update =
            "UPDATE sandboxes SET purging = false WHERE id = $1 AND deleted_at < now() - interval '30 s'";
        sqlx::query(update).bind(id).execute(pool).await?;
    }
    Ok(())
}
