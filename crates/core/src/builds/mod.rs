//! Builds. The API works through a build's steps, and gives each step that is not cached to a sandbox as a job.
//!
//! Lock a build's sandbox before the build's row, and the build's job before both.

pub mod logs;
pub mod progress;
mod reading;
pub mod scratch_files;
pub mod steps;
pub mod templates;
pub mod warm_starts;

use anyhow::{Result, ensure};
use berm_types::builds::BuildStatus;
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, BuildId, EventId, JobId, LayerId, SandboxId};
use berm_types::images::{ImageConfig, ImageName};
use berm_types::sandboxes::Resources;
use sqlx::{PgConnection, PgPool};

use crate::engine::account_events::{self, Subject};

pub use self::reading::{Filter, StoredBuild, find_by_uuid, get, list};

/// How many builds an account may have created in the last hour without starting them.
const WAITING_LIMIT: i64 = 1000;

/// Adds a build that waits for its job. `names` differ only in their tags.
pub async fn create(
    db: &mut PgConnection,
    account: &AccountId,
    id: &BuildId,
    names: &[ImageName],
    resources: Resources,
) -> Result<()> {
    let inserted = sqlx::query!(
        "INSERT INTO builds (id, account_id, names, template, cpus, memory_mib, disk_mib)
        SELECT $1, $2, $3, split_part(($3::text[])[1], ':', 1), $4, $5, $6
        WHERE $7 > (
            SELECT count(*) FROM builds WHERE account_id = $2 AND status = 'waiting' AND created_at > now() - interval '1 h'
        )",
        id.as_str(),
        account.as_str(),
        names as _,
        resources.cpus,
        resources.memory_mib,
        resources.disk_mib,
        WAITING_LIMIT
    );
    let message = format!("The account has created {WAITING_LIMIT} builds in an hour without starting them.");
    ensure!(inserted.execute(db).await?.rows_affected() == 1, Failure::new(Code::TooManyJobs, message));
    Ok(())
}

/// Returns false if the build already has a job.
pub async fn attach_job(db: &mut PgConnection, id: &BuildId, job: &JobId) -> Result<bool> {
    let query = sqlx::query!(
        "UPDATE builds SET status = 'queued', job_id = $2 WHERE id = $1 AND status = 'waiting'",
        id.as_str(),
        job.as_str()
    );
    Ok(query.execute(db).await?.rows_affected() == 1)
}

pub(crate) async fn succeed(
    db: &mut PgConnection,
    id: &BuildId,
    layer: &LayerId,
    config: &ImageConfig,
) -> Result<()> {
    sqlx::query!(
        "UPDATE builds SET status = 'succeeded', layer_id = $2, config = $3, finished_at = now() WHERE id = $1",
        id.as_str(),
        layer.as_str(),
        config as _
    )
    .execute(&mut *db)
    .await?;
    publish_end(db, id, BuildStatus::Succeeded).await
}

async fn publish_end(db: &mut PgConnection, id: &BuildId, status: BuildStatus) -> Result<()> {
    let data = serde_json::json!({ "status": status });
    account_events::publish(db, &EventId::random(), Subject::Build(id), "finished", data).await
}

/// Ends the job's build as `failed` or `cancelled`. Does nothing if the build has ended.
pub(crate) async fn abandon(db: &mut PgConnection, job: &JobId, failure: &Failure) -> Result<()> {
    let status = if failure.code == Code::Cancelled { BuildStatus::Cancelled } else { BuildStatus::Failed };
    let ended = sqlx::query_scalar!(
        "UPDATE builds SET status = $2, error = $3, finished_at = now() WHERE job_id = $1 AND finished_at IS NULL
        RETURNING id",
        job.as_str(),
        status.as_str(),
        failure as _
    );
    if let Some(id) = ended.fetch_optional(&mut *db).await? {
        publish_end(db, &id, status).await?;
    }
    Ok(())
}

/// The sandboxes whose builds have ended. Deleting one also kills a step that is still running.
pub async fn retired_sandboxes(pool: &PgPool, limit: i64) -> Result<Vec<SandboxId>> {
    let query = sqlx::query_scalar!(
        "SELECT id FROM sandboxes s WHERE profile = 'build' AND deleted_at IS NULL AND NOT EXISTS (
            SELECT FROM builds WHERE id = split_part(s.owner_id, '-', 1) AND sandbox_id = s.id AND finished_at IS NULL
        )
        LIMIT $1",
        limit
    );
    Ok(query.fetch_all(pool).await?)
}

/// The `owner_id` for a new sandbox of the build. A build can have several, one after the other.
pub fn new_sandbox_owner(id: &BuildId) -> String {
    format!("{id}-{}", berm_types::id::random_text(8))
}
