//! Fails jobs that have waited too long to start.

use anyhow::Result;
use berm_core::accounts::Scope;
use berm_core::engine::jobs::{self, JobStatus};
use berm_core::failure::{Code, Failure};
use berm_core::id::{JobId, SandboxId};
use sqlx::PgPool;

pub async fn pass(pool: &PgPool, queue_seconds: u32) -> Result<()> {
    let overdue: Vec<(JobId, SandboxId)> = sqlx::query_as(
        "SELECT id, sandbox_id FROM jobs
         WHERE finished_at IS NULL AND status = 'queued' AND created_at + interval '1 s' * $1 < now()
         ORDER BY seq LIMIT $2",
    )
    .bind(i64::from(queue_seconds))
    .bind(crate::BATCH)
    .fetch_all(pool)
    .await?;
    let failure =
        Failure::new(Code::CapacityUnavailable, format!("The job did not start within {queue_seconds} s."));
    for (job, sandbox) in overdue {
        let Some((mut db, sandbox)) = crate::lock(pool, &sandbox).await? else { continue };
        let job = jobs::get(&mut db, &Scope::of(&sandbox.account_id), &job).await?;
        if job.status == JobStatus::Queued {
            jobs::abandon(&mut db, &job, JobStatus::Failed, &failure).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
