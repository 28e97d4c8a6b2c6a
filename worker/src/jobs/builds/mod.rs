//! One step of a build. The API chooses the steps, and the worker knows nothing of Dockerfiles.

mod output;

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};
use berm_core::builds::logs;
use berm_core::builds::steps::{Action, Step};
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_core::engine::executions::Execution;
use berm_core::engine::jobs::{self, Job};
use berm_core::engine::layers;
use berm_core::workflows::finish;
use berm_core::workflows::outcome::Outcome;
use berm_protocol::agent::Exec;
use berm_protocol::builds::{Command, ImageFacts, SCRIPT_FILE};
use berm_storage::Object;
use berm_types::checkpoints::CheckpointKind;
use berm_types::failure::{Code, Failure};
use berm_types::id::{BuildId, JobId};
use berm_types::runs::ExecStatus;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::output::StepOutput;
use super::context::JobContext;
use super::{exec, files};
use crate::errors::catch_failure;
use crate::guest::save_state::Writer;

const LOG_EVERY: Duration = Duration::from_millis(200);

pub async fn perform(cx: &JobContext<'_>, job: &Job, step: &Step, writer: Option<Writer>) -> Result<()> {
    match step {
        Step::Change { build, key, action, variables, timeout_seconds } => {
            let changing = async {
                act(cx, job, build, action, *timeout_seconds).await?;
                cx.guest.agent.finish_step(variables.clone()).await
            };
            let facts = catch_failure(Code::BuildFailed, changing.await)??;
            // The step has stopped writing, so the checkpoint can count as complete.
            drop(writer);
            save_layer(cx, job, build, key, &facts).await
        }
        Step::Pack { sources, upload } => {
            catch_failure(Code::BuildFailed, pack(cx, sources, upload).await)??;
            cx.succeed_with_owner(job).await
        }
    }
}

async fn act(
    cx: &JobContext<'_>,
    job: &Job,
    build: &BuildId,
    action: &Action,
    timeout_seconds: u64,
) -> Result<()> {
    let agent = &cx.guest.agent;
    match action {
        Action::KeepFiles => Ok(()),
        Action::MakeFolder { path, owner } => agent.make_folder(path.clone(), owner.clone()).await,
        Action::Unpack(destination) => {
            agent.unpack(destination.clone(), files::read_upload(cx, &job.id).await?).await
        }
        Action::Run(command) => {
            run(cx, job, build, command, command.timeout_seconds.unwrap_or(timeout_seconds)).await?;
            // As in Docker, no process outlives its step.
            agent.end_processes().await
        }
    }
}

async fn run(
    cx: &JobContext<'_>,
    job: &Job,
    build: &BuildId,
    command: &Command,
    timeout_seconds: u64,
) -> Result<()> {
    let exec = Exec {
        argv: command.argv.clone(),
        env: command.env.clone().into_iter().collect(),
        has_bare_env: true,
        cwd: command.cwd.clone(),
        user: command.user.clone(),
        file: command.script.clone().map(|script| (SCRIPT_FILE.into(), script)),
        timeout: Duration::from_secs(timeout_seconds),
        output_limit: usize::MAX,
        ..Exec::default()
    };
    let output = Mutex::new(StepOutput::default());
    let output = || output.lock().unwrap_or_else(PoisonError::into_inner);
    let ended = CancellationToken::new();
    let executing = async {
        let _cancel_on_exit = ended.drop_guard_ref();
        let execution = exec::execute(cx, job, exec, None, |_, piece| output().push(piece)).await;
        output().end_line_if_begun();
        execution
    };
    let logging = async {
        loop {
            let has_ended = ended.run_until_cancelled(sleep(LOG_EVERY)).await.is_none();
            let lines = output().take_lines();
            if !lines.is_empty() {
                fenced!(cx.db, |db, _sandbox| logs::append_output(db, build, &lines).await?)?;
            }
            if has_ended {
                return anyhow::Ok(());
            }
        }
    };
    let (execution, ()) = tokio::try_join!(executing, logging)?;
    match failure_of(execution, timeout_seconds) {
        Some(failure) => bail!(Failure { detail: output().tail(), ..failure }),
        None => Ok(()),
    }
}

fn failure_of(execution: Execution, timeout_seconds: u64) -> Option<Failure> {
    let message = match (execution.status, execution.exit_code, execution.error) {
        (ExecStatus::Completed, Some(0), _) => return None,
        (ExecStatus::Completed, Some(code), Some(limit)) => format!("it exited with code {code}. {limit}"),
        (ExecStatus::Completed, Some(code), None) => format!("it exited with code {code}"),
        (ExecStatus::Interrupted, ..) => {
            return Some(Failure::new(Code::Interrupted, "its worker was drained or shut down"));
        }
        (ExecStatus::Cancelled, _, failure) => return failure,
        (_, _, Some(failure)) => failure.message,
        (_, _, None) => format!("it did not succeed within {timeout_seconds} s"),
    };
    Some(Failure::new(Code::BuildFailed, message))
}

/// The layer and the job's end are one transaction, so a step that has succeeded is cached.
async fn save_layer(
    cx: &JobContext<'_>,
    job: &Job,
    build: &BuildId,
    key: &str,
    facts: &ImageFacts,
) -> Result<()> {
    let pending = cx.checkpointer().store_volume().await?;
    let checkpoint = NewCheckpoint::new(CheckpointKind::Auto);
    fenced!(cx.db, |db, sandbox| {
        if jobs::is_unfinished(db, &job.id).await? {
            pending.record_if_new(db, sandbox, &checkpoint).await?;
            let layer = layers::create(db, sandbox, build, key, facts).await?;
            finish::succeed(db, job, Outcome::Layer(layer)).await?;
        }
    })?;
    pending.committed();
    Ok(())
}

async fn pack(cx: &JobContext<'_>, sources: &[String], upload: &JobId) -> Result<()> {
    let max_bytes = u64::try_from(cx.sandbox.spec.resources.disk_mib)? << 20;
    let mut archive = cx.host.store.writer(&Object::upload(&cx.sandbox.account_id, upload)).await?;
    if let Err(error) = cx.guest.agent.pack(sources.into(), max_bytes, &mut archive).await {
        archive.abort().await;
        return Err(error);
    }
    archive
        .finish()
        .await
        .map_err(|error| Failure::new(Code::StoreUnavailable, format!("could not {error}")))?;
    Ok(())
}
