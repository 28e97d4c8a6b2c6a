//! What all duties share: working on one sandbox at a time, under its lock.

use anyhow::Result;
use berm_core::engine::jobs;
use berm_core::engine::sandboxes::{self, Sandbox};
use berm_core::workflows::finish;
use berm_types::failure::{Code, Failure};
use berm_types::id::SandboxId;
use berm_types::jobs::{JobKind, JobStatus};
use sqlx::{PgPool, PgTransaction};

/// The most rows that one pass handles.
pub const BATCH_SIZE: i64 = 500;

/// Begins a transaction that holds the sandbox's lock. Returns `None` if the sandbox is deleted or another
/// transaction has the lock. A later pass then tries again.
pub async fn try_lock_sandbox(
    pool: &PgPool,
    id: &SandboxId,
) -> Result<Option<(PgTransaction<'static>, Sandbox)>> {
    let mut transaction = pool.begin().await?;
    Ok(sandboxes::try_lock(&mut transaction, id).await?.map(|sandbox| (transaction, sandbox)))
}

/// Cancels the stop jobs that were queued to take these sandboxes off their workers. A stop that has
/// started is left to finish.
pub async fn cancel_queued_stops(pool: &PgPool, sandboxes: Vec<SandboxId>) -> Result<()> {
    let failure = Failure::new(Code::Cancelled, "The sandbox need no longer leave its worker.");
    for id in sandboxes {
        let Some((mut db, _)) = try_lock_sandbox(pool, &id).await? else { continue };
        for job in jobs::unfinished(&mut db, &id).await? {
            if job.ahead && job.kind == JobKind::Stop && job.status == JobStatus::Queued {
                finish::abandon(&mut db, &job, JobStatus::Cancelled, &failure).await?;
            }
        }
        db.commit().await?;
    }
    Ok(())
}
