//! Moves production's data folder from the deployment that holds it to a new deployment. The two may be on
//! different workers, so the data passes through the store.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berm_core::apps::data::{self, Handover, Successor};
use berm_core::engine::jobs::Job;
use berm_core::engine::scope::Scope;
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::reports::{self, JobReport};
use berm_core::workflows::{deploy, finish};
use berm_protocol::agent::{APP_DATA_DIR, AppDataStep};
use berm_protocol::files::Edit;
use berm_types::checkpoints::CheckpointKind;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use tokio::time::sleep;

use super::context::JobContext;
use super::{files, servers};
use crate::errors::catch_failure;
use crate::fenced_db::wait_if_transient;

/// How long a new deployment waits for the holder, which may first need a worker.
const WAIT_LIMIT: Duration = Duration::from_secs(600);
const POLL_EVERY: Duration = Duration::from_millis(25);
/// Lets the requests arrive that the gateway had passed on just before it began to hold them.
const ARRIVAL_TIME: Duration = Duration::from_millis(100);

/// Runs in the holder's sandbox.
pub async fn give(cx: &JobContext<'_>, job: &Job, handover: &Handover) -> Result<()> {
    let (Handover::IfNotEmpty(successor) | Handover::Final(successor)) = handover else {
        return unpublish(cx, job).await;
    };
    let agent = &cx.guest.agent;
    let bytes = catch_failure(Code::BuildFailed, agent.app_data(AppDataStep::MeasureData).await)??;
    if bytes == 0 && matches!(handover, Handover::IfNotEmpty(_)) {
        return cx.succeed_with_owner(job).await;
    }
    require_room(bytes, successor)?;

    fenced!(cx.db, |db, sandbox| data::begin_handover(db, sandbox, &successor.id).await?)?;
    if try_removing_empty_folder(cx).await? {
        return cx.succeed_with_owner(job).await;
    }
    end_server_and_save(cx).await?;
    // An archive's headers can take more than the files.
    let max_bytes = 2 * (u64::try_from(cx.sandbox.spec.resources.disk_mib)? << 20);
    let archive =
        catch_failure(Code::BuildFailed, agent.export(APP_DATA_DIR, cx.download(max_bytes)?).await)??;
    cx.succeed_with_upload(job, archive).await
}

async fn unpublish(cx: &JobContext<'_>, job: &Job) -> Result<()> {
    if try_removing_empty_folder(cx).await? {
        return fenced!(cx.db, |db, sandbox| {
            data::retire_holder(db, sandbox).await?;
            finish::succeed_with_owner(db, sandbox, job).await?
        });
    }
    end_server_and_save(cx).await?;
    cx.succeed_with_owner(job).await
}

fn require_room(bytes: u64, successor: &Successor) -> Result<()> {
    let message = format!(
        "`$BERM_DATA` takes {} MiB, and the new deployment has room for {} MiB. The old one keeps serving.",
        bytes.div_ceil(1 << 20),
        successor.room_bytes >> 20
    );
    ensure!(bytes <= successor.room_bytes, Failure::new(Code::BuildFailed, message));
    Ok(())
}

/// Returns whether the folder is gone, so that the server can write nothing more there.
async fn try_removing_empty_folder(cx: &JobContext<'_>) -> Result<bool> {
    Ok(cx.guest.agent.app_data(AppDataStep::RemoveIfEmpty).await? == 0)
}

async fn end_server_and_save(cx: &JobContext<'_>) -> Result<()> {
    sleep(ARRIVAL_TIME).await;
    servers::drain_requests(cx).await;
    cx.guest.agent.end_processes().await?;
    cx.checkpointer().save(CheckpointKind::Auto).await?;
    Ok(())
}

/// Runs in the new deployment's sandbox. Returns whether there was any data. If so, the holder's server has
/// ended, and this sandbox is saved with the data, and has no processes.
pub async fn take(cx: &JobContext<'_>, job: &Job, handover: Handover) -> Result<bool> {
    let kill_switch = &cx.state.kill_switch;
    let handed_over = tokio::select! {
        report = cx.host.lease.timeout(WAIT_LIMIT, ask_holder(cx, handover)) => report,
        () = kill_switch.triggered(cx.host, job) => return Err(kill_switch.cause(job).into()),
    };
    let too_slow =
        || format!("The previous deployment did not give up its data in {} s.", WAIT_LIMIT.as_secs());
    let Some(holders_job) = handed_over.with_context(too_slow)?? else { return Ok(false) };

    let agent = &cx.guest.agent;
    agent.end_processes().await?;
    agent.app_data(AppDataStep::Clear).await?;
    let archive = files::read_upload(cx, &holders_job).await?;
    agent.edit(Edit::Import { replace: false, touch: false, absolute: true }, Some(archive)).await?;
    cx.checkpointer().save(CheckpointKind::Auto).await?;
    Ok(true)
}

/// Returns the job whose upload is the data, or `None` if there is no data.
async fn ask_holder(cx: &JobContext<'_>, handover: Handover) -> Result<Option<JobId>> {
    loop {
        match try_asking_holder(cx, handover.clone()).await {
            Err(error) if wait_if_transient(&error).await => {}
            Err(error) => return Err(error),
            // The holder was retired meanwhile, or a client has cancelled its job.
            Ok(Some(JobReport { error: Some(failure), .. })) if failure.code == Code::Cancelled => {
                sleep(POLL_EVERY).await
            }
            Ok(Some(JobReport { error: Some(failure), .. })) => {
                bail!("The previous deployment could not give up its data. {failure}")
            }
            Ok(Some(JobReport { id, outcome: Some(Outcome::Upload), .. })) => return Ok(Some(id)),
            Ok(_) => return Ok(None),
        }
    }
}

async fn try_asking_holder(cx: &JobContext<'_>, handover: Handover) -> Result<Option<JobReport>> {
    let pool = &cx.host.pool;
    let Some(job) = deploy::request_data(pool, cx.sandbox.client_id(), handover).await? else {
        return Ok(None);
    };
    loop {
        sleep(POLL_EVERY).await;
        let report =
            reports::get(&mut *pool.acquire().await?, &Scope::of(&cx.sandbox.account_id), &job).await?;
        if report.finished_at.is_some() {
            return Ok(Some(report));
        }
    }
}
