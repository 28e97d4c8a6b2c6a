//! Fails jobs that have waited too long to start.

use std::time::Duration;

use anyhow::Result;
use berm_core::engine::{due, jobs};
use berm_core::workflows::finish;
use berm_types::failure::{Code, Failure};
use berm_types::jobs::JobStatus;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};

pub async fn pass(pool: &PgPool, queue_seconds: u32) -> Result<()> {
    let failure =
        Failure::new(Code::CapacityUnavailable, format!("The job did not start within {queue_seconds} s."));
    for overdue in due::jobs_queued_for(pool, Duration::from_secs(queue_seconds.into()), BATCH_SIZE).await? {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &overdue.sandbox_id).await? else { continue };
        if let Some(job) = jobs::get_unfinished(&mut db, &overdue.id).await?
            && job.status == JobStatus::Queued
            && job.sandbox_id == sandbox.id
        {
            finish::abandon(&mut db, &job, JobStatus::Failed, &failure).await?;
            db.commit().await?;
        }
    }
    Ok(())
}
