//! Ends the jobs that have waited too long to start, or to go on after a move.

use std::time::Duration;

use anyhow::Result;
use berm_core::engine::{due, jobs};
use berm_core::workflows::finish;
use berm_types::failure::{Code, Failure};
use berm_types::jobs::JobStatus;
use sqlx::PgPool;

use crate::locking::{BATCH_SIZE, try_lock_sandbox};

pub async fn pass(pool: &PgPool, queue_seconds: u32) -> Result<()> {
    fail_queued(pool, queue_seconds).await?;
    interrupt_stranded(pool, queue_seconds).await
}

async fn interrupt_stranded(pool: &PgPool, queue_seconds: u32) -> Result<()> {
    let message = format!("The job left its worker, and no other took it within {queue_seconds} s.");
    let failure = Failure::new(Code::Interrupted, message);
    for stranded in
        due::jobs_stranded_for(pool, Duration::from_secs(queue_seconds.into()), BATCH_SIZE).await?
    {
        let Some((mut db, sandbox)) = try_lock_sandbox(pool, &stranded.sandbox_id).await? else { continue };
        if sandbox.worker_id.is_none()
            && let Some(job) = jobs::get_unfinished(&mut db, &stranded.id).await?
        {
            finish::abandon(&mut db, &job, JobStatus::Interrupted, &failure).await?;
            db.commit().await?;
        }
    }
    Ok(())
}

async fn fail_queued(pool: &PgPool, queue_seconds: u32) -> Result<()> {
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
