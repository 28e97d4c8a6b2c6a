//! The two halves of a deployment: exporting a commit from the App, and building it in a new sandbox.

use std::time::Instant;

use anyhow::Result;
use berm_core::apps::commits;
use berm_core::apps::data::{Handover, Successor};
use berm_core::apps::deployments::Deploy;
use berm_core::engine::jobs::Job;
use berm_core::workflows::deploy;
use berm_protocol::agent::{AppDataStep, Exec};
use berm_protocol::files::Edit;
use berm_storage::Object;
use berm_types::checkpoints::CheckpointKind;
use berm_types::failure::Code;

use super::commits::{commit_and_back_up, git, retry_from_backup};
use super::context::JobContext;
use super::{files, handover, servers};
use crate::guest::save_state::Writer;
use crate::recorder::store_file;

const COMMIT_MESSAGE: &str = "Save changes before deploying";

/// Runs in the App's sandbox. It stores the commit's files as the job's upload, and moves the job on.
pub async fn export(cx: &JobContext<'_>, job: &Job, deploy: &Deploy, writer: Option<Writer>) -> Result<()> {
    drop(writer);
    let commit = match &deploy.commit_id {
        Some(id) => fenced!(cx.db, |db, sandbox| commits::get(db, &sandbox.owner_id, id).await?)?,
        None => commit_and_back_up(cx, COMMIT_MESSAGE, &deploy.created_by).await?,
    };
    let git = git(cx).await?;
    let make_archive = || git.run_into_file("archive", &commit.commit_sha, cx.host.volumes.scratch_file());
    let archive = retry_from_backup(cx, &git, &commit, Code::GitFailed, make_archive).await?;
    store_file(&cx.host.store, &Object::upload(&cx.sandbox.account_id, &job.id), archive).await?;
    fenced!(cx.db, |db, sandbox| deploy::hand_over(db, sandbox, job, deploy, &commit).await?)
}

/// Runs in the deployment's own sandbox.
pub async fn build(cx: &JobContext<'_>, job: &Job, deploy: &Deploy) -> Result<()> {
    servers::with_log(cx, Code::BuildFailed, build_and_start(cx, job, deploy)).await?;
    fenced!(cx.db, |db, sandbox| deploy::publish(db, sandbox, job).await?)
}

/// The built files are saved before the server has run, and before it gets traffic.
async fn build_and_start(cx: &JobContext<'_>, job: &Job, deploy: &Deploy) -> Result<()> {
    files::apply_upload(cx, job, Edit::Import { replace: true, touch: false, absolute: false }).await?;
    let recipe = servers::read_recipe(cx).await?;
    let began = Instant::now();
    for (name, script) in [("install", &recipe.install), ("build", &recipe.build)] {
        if let Some(script) = script.clone() {
            let timeout = servers::BUILD_LIMIT.saturating_sub(began.elapsed());
            servers::run_build_step(cx, job, name, Exec { script, timeout, ..Exec::default() }).await?;
        }
    }
    cx.guest.agent.end_processes().await?;
    cx.checkpointer().save(CheckpointKind::Auto).await?;

    let room_bytes = cx.guest.agent.app_data(AppDataStep::MeasureRoom).await?;
    let successor = Successor { id: deploy.id.clone(), room_bytes };
    if !handover::take(cx, job, Handover::IfNotEmpty(successor.clone())).await? {
        // The previous server has no data, so it serves while this one starts. It may yet write some meanwhile.
        servers::start(cx, job, &recipe, &deploy.host).await?;
        if !handover::take(cx, job, Handover::Final(successor)).await? {
            return Ok(());
        }
    }
    servers::start(cx, job, &recipe, &deploy.host).await
}
