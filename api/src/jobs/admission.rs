//! The checks that a job must pass to be accepted.

use anyhow::{Result, bail};
use berm_core::engine::sandboxes::{Profile, Sandbox};
use berm_core::engine::workers;
use berm_core::environments;
use berm_core::workflows::account_checks::{self, Demand};
use berm_core::workflows::submit::{self, Submitted};
use berm_core::workflows::work::Work;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use sqlx::PgConnection;

/// Whether the client holds its request open until the job ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    Waits,
    DoesNotWait,
}

/// Records a job. If the client waits, a job that could not be served soon is refused instead.
pub async fn submit(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    id: &JobId,
    work: &Work,
    client: Client,
) -> Result<()> {
    if let Some(demand) = Demand::of(work) {
        account_checks::require(db, sandbox, demand).await?;
    }
    submit_regardless_of_account(db, sandbox, id, work, client).await
}

/// Like [`submit`], whatever the account's credit and limits are.
pub async fn submit_regardless_of_account(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    id: &JobId,
    work: &Work,
    client: Client,
) -> Result<()> {
    if sandbox.spec.profile == Profile::Environment && !matches!(work, Work::Delete | Work::Stop { .. }) {
        environments::require_usable(db, sandbox).await?;
    }
    let submitted = submit::submit(db, sandbox, id, work).await?;
    if submitted == Submitted::Finished || client == Client::DoesNotWait {
        return Ok(());
    }
    if !workers::any_live(db, sandbox).await? {
        let message = format!(
            "No live worker can run this sandbox ({}, {} MiB), or their disks are full. With `Prefer: respond-async` a job waits for one.",
            sandbox.spec.isolation, sandbox.spec.resources.memory_mib,
        );
        bail!(Failure::new(Code::ExecutionUnavailable, message));
    }
    if matches!(work, Work::Start { .. }) { Ok(()) } else { require_retry_due(sandbox) }
}

/// After a failed start, returns that start's error until the backoff has passed.
pub fn require_retry_due(sandbox: &Sandbox) -> Result<()> {
    match &sandbox.error {
        Some(error) if error.retry_at > chrono::Utc::now() => bail!(Failure::new(error.code, &error.message)),
        _ => Ok(()),
    }
}
