//! A deployment is made by one job. The job begins in the App's queue, where it chooses the commit and stores
//! the commit's files. It then moves to a new sandbox, so that the App does not wait for the build.

use anyhow::Result;
use berm_types::apps::Commit;
use sqlx::PgConnection;

use super::work::Work;
use super::{cancel, finish};
use crate::apps::deployments::{self, Deploy};
use crate::engine::jobs::{self, Job};
use crate::engine::placement;
use crate::engine::sandboxes::Sandbox;

/// Moves the job to the deployment's own sandbox. The commit's files must be in the store as the job's upload.
/// Repeating this changes nothing.
pub async fn hand_over(
    db: &mut PgConnection,
    app: &Sandbox,
    job: &Job,
    deploy: &Deploy,
    commit: &Commit,
) -> Result<()> {
    let is_still_here = jobs::queue(db, &app.id).await?.iter().any(|queued| queued.id == job.id);
    if !is_still_here || cancel::end_if_requested(db, job).await? {
        return Ok(());
    }
    let sandbox = deployments::create_sandbox(db, app, &deploy.id, commit).await?;
    jobs::move_to(db, job, &sandbox, serde_json::to_value(Work::Build(deploy.clone()))?).await?;
    placement::dispatch(db, &sandbox).await
}

/// Routes traffic to the deployment that was built in `sandbox`, and ends the job.
pub async fn publish(db: &mut PgConnection, sandbox: &Sandbox, job: &Job) -> Result<()> {
    if cancel::end_if_requested(db, job).await? {
        return Ok(());
    }
    deployments::publish(db, sandbox).await?;
    finish::succeed_with_owner(db, sandbox, job).await
}
