//! Deleting a sandbox together with its App, deployment or Environment.

use anyhow::Result;
use berm_types::failure::{Code, Failure};
use berm_types::jobs::JobStatus;
use sqlx::PgConnection;

use super::finish;
use crate::apps::{self, deployments};
use crate::engine::placement;
use crate::engine::sandboxes::{self, Profile, Sandbox};
use crate::environments;

/// Works in any state, and needs no worker. A worker that holds the sandbox sees that the epoch has changed,
/// and ends the guest.
pub async fn delete_sandbox(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    for deployed in sandboxes::lock_dependents(db, sandbox).await? {
        Box::pin(delete_sandbox(db, &deployed)).await?;
    }
    let failure = Failure::new(Code::Cancelled, "The sandbox was deleted.");
    finish::abandon_all(db, sandbox, JobStatus::Cancelled, &failure).await?;
    placement::release(db, sandbox).await?;
    match sandbox.spec.profile {
        Profile::App => apps::delete(db, sandbox).await?,
        Profile::Production => deployments::forget_sandbox(db, sandbox).await?,
        Profile::Environment => environments::delete(db, sandbox).await?,
        Profile::Build => {}
    }
    sandboxes::mark_deleted(db, sandbox).await?;
    if sandbox.spec.profile == Profile::Environment {
        environments::runs::results::keep_only_results(db, sandbox).await?;
    }
    match &sandbox.worker_id {
        Some(worker) => placement::notify(db, worker, &sandbox.id).await,
        None => Ok(()),
    }
}
