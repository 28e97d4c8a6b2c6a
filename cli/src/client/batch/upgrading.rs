//! Opens a folder of version 1, whose client made each fork and Run itself. A task that had begun is collected from
//! its fork, so that it does not run twice. The tasks that had not begun go to a batch on the server.

use anyhow::{Context, Result};
use berm_types::checkpoints::CheckpointStatus;
use berm_types::environments::Labels;
use berm_types::failure::Code;
use berm_types::id::EnvironmentId;
use berm_types::runs::Run;
use serde::Deserialize;

use super::collecting::{read_output_and_patch, write_results};
use super::folder::{FORK_FILE, Folder, Plan, STATUS_FILE};
use super::status::TaskResult;
use crate::client::api::{Api, with_query};
use crate::client::errors::error_code;
use crate::client::printing::with_spinner;
use crate::client::reply::Untyped;
use crate::client::sandboxes::ENVIRONMENT;

/// The fields of an Environment that are needed here.
#[derive(Deserialize)]
struct Fork {
    id: EnvironmentId,
    labels: Labels,
}

/// Repeating this after an interruption does no harm.
pub async fn collect_begun_tasks(api: &Api, folder: &Folder, plan: &Plan, keep: bool) -> Result<()> {
    for (number, text) in (1..).zip(&plan.tasks) {
        let task_folder = folder.task_folder(number);
        let is_done = task_folder.read_json::<Untyped>(STATUS_FILE)?.is_some();
        let Some(fork) = task_folder.read_json(FORK_FILE)?.filter(|_| !is_done) else { continue };
        let first_run = first_run_of(api, &fork).await;
        let unreadable =
            || format!("the fork of task {number} cannot be read; remove its folder to run it again");
        let Some(run) = first_run.with_context(unreadable)? else {
            task_folder.remove()?;
            continue;
        };
        let run = with_spinner("Waiting for a task that has begun", api.wait_for_run(&run.id)).await?;
        let (files, patch_loss) = read_output_and_patch(api, &run).await?;
        let mut result = TaskResult { kept: keep, ..TaskResult::of_run(number, text, &run) };
        if let Some(cause) = patch_loss.or(other_loss(&run)) {
            result.keep_fork_because(&cause)?;
        }
        write_results(folder, files, &result)?;
    }
    delete_spent_forks(api, folder, plan).await
}

async fn first_run_of(api: &Api, fork: &EnvironmentId) -> Result<Option<Run>> {
    Ok(api.list(&format!("{}/{fork}/runs", ENVIRONMENT.root), usize::MAX).await?.pop())
}

fn other_loss(run: &Run) -> Option<String> {
    let has_unknown_changes = run.diff.is_none() && run.checkpoint.status == CheckpointStatus::Ready;
    let loss = run.error.as_ref().filter(|error| has_unknown_changes || error.code == Code::DiffFailed);
    loss.map(|error| error.message.clone())
}

/// Deletes the forks that have no Run, and those whose results are collected.
async fn delete_spent_forks(api: &Api, folder: &Folder, plan: &Plan) -> Result<()> {
    let label = format!("batch={}", plan.id);
    let listing = with_query(ENVIRONMENT.root, [("label", Some(label.as_str()))]);
    for fork in api.list::<Fork>(&listing, usize::MAX).await? {
        let Some(number) = fork.labels.get("task").and_then(|number| number.parse().ok()) else { continue };
        let result = folder.task_folder(number).read_json::<TaskResult>(STATUS_FILE)?;
        let is_collected = result.is_some_and(|result| result.environment_id == fork.id && !result.kept);
        if is_collected || first_run_of(api, &fork.id).await?.is_none() {
            match api.delete::<Untyped>(&format!("{}/{}", ENVIRONMENT.root, fork.id)).await {
                Err(error) if error_code(&error) != Some(Code::NotFound) => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}
