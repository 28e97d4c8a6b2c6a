//! Runs a batch's tasks, each in its own fork, and collects their results.

use std::time::Duration;

use anyhow::{Context, Result};
use berm_types::checkpoints::CheckpointStatus;
use berm_types::environments::{Labels, NewFork};
use berm_types::failure::{Code, Failure};
use berm_types::id::{EnvironmentId, RunId};
use berm_types::runs::Run;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reqwest::Method;
use serde::Deserialize;

use super::Command;
use super::folder::{FORK_FILE, Folder, Plan, STATUS_FILE};
use super::status::{TaskOutcome, TaskStatus};
use crate::client::api::{Api, with_query};
use crate::client::copying;
use crate::client::errors::error_code;
use crate::client::printing::{note, progress_bar};
use crate::client::reply::{Untyped, WithJson};
use crate::client::sandboxes::ENVIRONMENT;

pub struct Runner<'a> {
    pub api: &'a Api,
    pub command: &'a Command,
    pub folder: Folder,
    pub plan: Plan,
}

/// The fields of an Environment that a batch reads. The full type rejects settings that a newer server adds.
#[derive(Deserialize)]
struct Fork {
    id: EnvironmentId,
    labels: Labels,
}

fn runs_path(fork: &EnvironmentId) -> String {
    format!("{}/{fork}/runs", ENVIRONMENT.root)
}

impl Runner<'_> {
    /// Returns the outcomes in the order of the tasks' numbers.
    pub async fn run_all(&self, numbers: &[usize]) -> Result<Vec<TaskOutcome>> {
        let total = numbers.len();
        let bar = progress_bar("{spinner} {pos}/{len} tasks {wide_bar} {msg} ({elapsed})", "", total as u64);
        let mut running = stream::iter(numbers)
            .map(|number| self.outcome_of(*number))
            .buffer_unordered(self.command.parallel.into());
        let mut outcomes = Vec::new();
        let mut failed = 0;
        while let Some(outcome) = running.try_next().await? {
            if outcome.exit_code() != Some(0) || !outcome.has_complete_results() {
                failed += 1;
            }
            bar.inc(1);
            bar.set_message(format!("{failed} failed"));
            if bar.is_hidden() {
                let done = bar.position();
                let code =
                    outcome.exit_code().map(|code| format!(" with exit code {code}")).unwrap_or_default();
                note(&format!("{done}/{total}: task {} {}{code}", outcome.number(), outcome.status_name()));
            }
            outcomes.push(outcome);
        }
        self.delete_leftover_forks().await?;
        outcomes.sort_by_key(TaskOutcome::number);
        Ok(outcomes)
    }

    fn task(&self, number: usize) -> &str {
        &self.plan.tasks[number - 1]
    }

    /// Returns the stored outcome of a task, or runs the task if there is none.
    async fn outcome_of(&self, number: usize) -> Result<TaskOutcome> {
        let folder = self.folder.task_folder(number);
        if let Some(status) = folder.read_json(STATUS_FILE)? {
            return Ok(TaskOutcome::Finished(status));
        }
        let error = match self.run_task(number, &folder).await {
            Ok(status) => return Ok(TaskOutcome::Finished(Box::new(WithJson::new(status)?))),
            Err(error) => error,
        };
        match error_code(&error) {
            Some(code @ (Code::InvalidRequest | Code::PayloadTooLarge | Code::NotFound)) => {
                let failure = Failure { code, message: format!("{error:#}"), detail: None };
                Ok(TaskOutcome::refused(number, self.task(number), failure))
            }
            _ => Err(error),
        }
    }

    /// Each step is skipped or replayed if an interrupted batch has already done it.
    async fn run_task(&self, number: usize, folder: &Folder) -> Result<TaskStatus> {
        let fork: EnvironmentId = match folder.read_json(FORK_FILE)? {
            Some(fork) => fork,
            None => {
                let fork = self.create_fork(number).await.context("the base cannot be forked")?;
                folder.write_json(FORK_FILE, &fork)?;
                fork
            }
        };
        let run_id = self.find_or_start_run(&fork, self.task(number)).await?;
        let run = self.api.wait_for_run(&run_id).await?;

        let output_path = format!("/v1/runs/{run_id}/output");
        let mut output = copying::download(self.api, &output_path, &ProgressBar::hidden()).await?;
        folder.write_file("output", &mut output)?;
        let loss = self.collect_patch(&run, folder).await?;

        let kept = self.command.keep || loss.is_some();
        let error = match loss {
            Some(cause) => {
                let message = format!("{cause} Its files are in the fork {fork}, which is kept.");
                note(&format!("berm: task {number}: {message}"));
                Some(WithJson::new(Failure { code: Code::DiffFailed, message, detail: None })?)
            }
            None => self.api.decode(run.raw_field("error").clone())?,
        };
        let status = TaskStatus {
            number,
            task: self.task(number).into(),
            run_id,
            kept,
            changed_files: run.diff.as_ref().map(|diff| diff.files.len()),
            environment_id: run.environment_id.clone(),
            status: run.status,
            exit_code: run.exit_code,
            error,
            diff: run.raw_field("diff").clone(),
            started_at: run.started_at,
            finished_at: run.finished_at,
        };
        folder.write_json(STATUS_FILE, &status)?;
        if !kept {
            self.delete_fork(&fork).await?;
        }
        Ok(status)
    }

    /// Two checks keep a task from running twice. Listing the fork's Runs finds a Run whose idempotency key
    /// has expired, and the key finds a Run that the API is still accepting.
    async fn find_or_start_run(&self, fork: &EnvironmentId, task: &str) -> Result<RunId> {
        let path = runs_path(fork);
        let listed = self.api.list::<Run>(&path, usize::MAX).await;
        let mut runs = listed.context("its fork cannot be read; remove its folder to run it again")?;
        if let Some(oldest) = runs.pop() {
            return Ok(oldest.id);
        }
        let request = self.command.run_request(task)?;
        let key = format!("batch.{fork}");
        let run: Run =
            self.api.fetch(|| self.api.request_with_key(Method::POST, &path, &key).json(&request)).await?;
        Ok(run.id)
    }

    /// Saves the Run's patch. Returns the cause if results were lost, in which case only the fork has the
    /// task's changes.
    async fn collect_patch(&self, run: &Run, folder: &Folder) -> Result<Option<String>> {
        if run.diff.is_none() {
            if run.checkpoint.status != CheckpointStatus::Ready {
                return Ok(None);
            }
            let message = run.error.as_ref().map_or("", |error| &error.message);
            return Ok(Some(format!("{message} The Run has no patch.").trim().into()));
        }
        let path = format!("/v1/runs/{}/diff", run.id);
        match copying::download(self.api, &path, &ProgressBar::hidden()).await {
            Ok(mut patch) => folder.write_file("patch", &mut patch)?,
            Err(error) if error_code(&error) == Some(Code::DiffFailed) => {
                let code_suffix = format!(" ({})", Code::DiffFailed);
                return Ok(Some(error.to_string().trim_end_matches(&code_suffix).into()));
            }
            Err(error) => return Err(error),
        }
        let diff_error = run.error.as_ref().filter(|error| error.code == Code::DiffFailed);
        Ok(diff_error.map(|error| error.message.clone()))
    }

    /// Retries for as long as the base is busy with someone else's Run.
    async fn create_fork(&self, number: usize) -> Result<EnvironmentId> {
        let Plan { id, environment_id, snapshot_id, .. } = &self.plan;
        let path = format!("{}/{environment_id}/forks", ENVIRONMENT.root);
        let request = NewFork {
            name: format!("batch-{id}-{number}"),
            snapshot_id: Some(snapshot_id.clone()),
            labels: Some(Labels::from([("batch".into(), id.clone()), ("task".into(), number.to_string())])),
            memory: None,
        };
        loop {
            match self.api.post::<Fork>(&path, &request).await {
                Err(error) if error_code(&error) == Some(Code::EnvironmentBusy) => {
                    tokio::time::sleep(Duration::from_secs(1)).await
                }
                fork => return Ok(fork?.id),
            }
        }
    }

    async fn delete_fork(&self, fork: &EnvironmentId) -> Result<()> {
        match self.api.delete::<Untyped>(&format!("{}/{fork}", ENVIRONMENT.root)).await {
            Err(error) if error_code(&error) != Some(Code::NotFound) => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes the forks that an interrupted batch left behind: forks without a Run, and forks whose
    /// results are already collected.
    async fn delete_leftover_forks(&self) -> Result<()> {
        let label = format!("batch={}", self.plan.id);
        let listing = with_query(ENVIRONMENT.root, [("label", Some(label.as_str()))]);
        for fork in self.api.list::<Fork>(&listing, usize::MAX).await? {
            let Some(number) = fork.labels.get("task").and_then(|number| number.parse().ok()) else {
                continue;
            };
            let folder = self.folder.task_folder(number);
            let is_unused = self.api.list::<Untyped>(&runs_path(&fork.id), 1).await?.is_empty();
            let status = folder.read_json::<TaskStatus>(STATUS_FILE)?;
            let is_collected = status.is_some_and(|status| status.environment_id == fork.id && !status.kept);
            if is_unused && folder.read_json::<EnvironmentId>(FORK_FILE)?.as_ref() == Some(&fork.id) {
                // The task must get a new fork when the batch is resumed.
                folder.write_json(FORK_FILE, &None::<EnvironmentId>)?;
            }
            if is_unused || is_collected {
                self.delete_fork(&fork.id).await?;
            }
        }
        Ok(())
    }
}
