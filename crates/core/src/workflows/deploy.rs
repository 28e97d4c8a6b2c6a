//! A deployment is made by one job. The job begins in the App's queue, where it chooses the commit and stores
//! the commit's files. It then moves to a new sandbox, so that the App does not wait for the build. After the
//! build, it asks the holder of production's [data] for that data, with a job in the holder's sandbox.

use anyhow::Result;
use berm_types::apps::Commit;
use berm_types::id::JobId;
use sqlx::{PgConnection, PgPool};

use super::work::Work;
use super::{cancel, finish, submit};
use crate::apps::data::{self, Handover};
use crate::apps::deployments::{self, Deploy};
use crate::engine::jobs::{self, Job};
use crate::engine::placement;
use crate::engine::sandboxes::{self, Sandbox};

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

/// Returns the job in which the holder of the App's data hands it over, or `None` if there is no holder. This is a
/// transaction of its own, so that none holds the locks of two deployments.
pub async fn request_data(pool: &PgPool, app: &str, handover: Handover) -> Result<Option<JobId>> {
    let mut db = pool.begin().await?;
    let Some(id) = data::holder(&mut db, app).await? else { return Ok(None) };
    let Some(holder) = sandboxes::lock(&mut db, &id).await? else { return Ok(None) };
    let job = JobId::random();
    submit::submit(&mut db, &holder, &job, &Work::Handover(handover)).await?;
    db.commit().await?;
    Ok(Some(job))
}

/// Starts the server of a live deployment again, after the deployment that it had stopped for has failed.
pub async fn resume_holder(db: &mut PgConnection, holder: &Sandbox) -> Result<()> {
    if data::take_back(db, holder).await? {
        submit::submit_internal(db, holder, &Work::Reload).await?;
    }
    Ok(())
}

/// The live deployment's sandbox is deleted only if it has no data.
pub async fn unpublish(db: &mut PgConnection, app: &Sandbox) -> Result<()> {
    let Some(holder) = deployments::unpublish(db, app).await? else { return Ok(()) };
    submit::submit_internal(db, &holder, &Work::Handover(Handover::Unpublish)).await
}
