//! `berm batch`: a fork and a Run for each line of a file.

mod folder;
mod runner;
mod status;
mod tasks;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use berm_types::checkpoints::Checkpoint;
use berm_types::checkpoints::NewCheckpoint;
use berm_types::id::random_text;
use berm_types::jobs::WaitingFor;
use berm_types::runs::NewRun;
use clap::{Args, value_parser};

use self::folder::{Folder, Plan, RunSettings, STATUS_FILE};
use self::runner::Runner;
use self::status::TaskOutcome;
use super::api::Api;
use super::errors::NoResponse;
use super::printing::{Columns, Printer, note, with_spinner};
use super::sandboxes::ENVIRONMENT;
use super::{Client, runs};
use crate::signals::on_signal;

const COLUMNS: Columns = &[
    ("TASK", "/number"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("FILES", "/changedFiles"),
    ("LINE", "/task"),
    ("ERROR", "/error/message"),
];
const HOW_TO_RESUME: &str = "The same command goes on with the batch, and repeats nothing.";

#[derive(Args)]
pub struct Command {
    /// The name or id of the Environment to fork
    base: String,
    /// A file with one task per line, or `-` for standard input. Each line is a Bash script, unless you pass
    /// --command or --prompt
    tasks: PathBuf,
    /// The folder for each task's status, output and patch. Pass the same folder again to resume a batch
    #[arg(long, short, value_name = "FOLDER")]
    out: PathBuf,
    /// How many tasks run at once
    #[arg(long, short = 'j', default_value_t = 4, value_parser = value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Run this script for each task, with the task's line in $TASK
    #[arg(long, conflicts_with = "prompt")]
    command: Option<String>,
    /// Keep each task's fork, instead of deleting the fork after its results are written
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    options: runs::Options,
}

impl Command {
    pub async fn run(self, Client { api, printer }: &Client) -> Result<ExitCode> {
        ensure!(
            !api.is_key_given,
            "a batch takes no --key, because its folder keeps it from repeating anything"
        );
        // The forks of a batch always wait for each other.
        api.shown_reasons.insert(WaitingFor::EarlierJob);
        let lines =
            self.read_tasks().with_context(|| format!("cannot take tasks from {}", self.tasks.display()))?;
        // Report a missing `--secret-env` variable before anything is created.
        self.options.read_secrets()?;
        let (folder, _lock) = Folder::lock(&self.out)?;
        let mut plan = self.load_or_create_plan(api, &folder).await?;
        let numbers: Vec<_> =
            tasks::register(&mut plan.tasks, &lines).iter().map(|index| index + 1).collect();
        folder.write_plan(&plan)?;
        let already_done =
            numbers.iter().filter(|number| folder.task_folder(**number).has(STATUS_FILE)).count();
        if already_done > 0 {
            note(&format!(
                "Skipping the tasks that are already done ({already_done} in all). To run one again, remove its folder."
            ));
        }

        let runner = Runner { api, command: &self, folder, plan };
        match on_signal()?.run_until_cancelled(runner.run_all(&numbers)).await {
            None => {
                note(&format!("berm: interrupted. The Runs that have begun go on. {HOW_TO_RESUME}"));
                Ok(runs::EXIT_CANCELLED.into())
            }
            Some(Err(error)) if error.is::<NoResponse>() => {
                bail!("berm at {} stopped answering. {HOW_TO_RESUME}", api.url)
            }
            Some(outcomes) => self.report(printer, &outcomes?),
        }
    }

    fn read_tasks(&self) -> Result<Vec<String>> {
        // A `#` starts a comment only where the lines are Bash scripts.
        let has_comments = self.command.is_none() && !self.options.prompt;
        if self.tasks.as_os_str() == "-" {
            tasks::read(std::io::stdin(), has_comments)
        } else {
            tasks::read(File::open(&self.tasks)?, has_comments)
        }
    }

    async fn load_or_create_plan(&self, api: &Api, folder: &Folder) -> Result<Plan> {
        let settings = RunSettings {
            command: self.command.clone(),
            prompt: self.options.prompt,
            env: self.options.env.iter().cloned().collect(),
            cwd: self.options.cwd.clone(),
        };
        if let Some(plan) = folder.read_plan()? {
            // Compare names first. The base may have been deleted, and its Runs can still be collected.
            let has_same_base = plan.base == self.base
                || plan.environment_id == ENVIRONMENT.resolve_id(api, &self.base).await?;
            let out = self.out.display();
            ensure!(has_same_base, "{out} has a batch of {}; choose another --out", plan.base);
            ensure!(
                plan.settings == settings,
                "{out} has a batch with another --command, --prompt, --env or --cwd; choose another --out"
            );
            return Ok(plan);
        }
        let id = random_text(12);
        let environment_id = ENVIRONMENT.resolve_id(api, &self.base).await?;
        let path = format!("{}/{environment_id}/checkpoints", ENVIRONMENT.root);
        // A named checkpoint never expires.
        let request = NewCheckpoint { name: Some(format!("batch-{id}")), memory: None };
        let checkpoint: Checkpoint = with_spinner("Saving the base", api.post(&path, &request)).await?;
        Ok(Plan {
            version: folder::VERSION,
            id,
            base: self.base.clone(),
            environment_id,
            snapshot_id: checkpoint.id.into(),
            settings,
            tasks: Vec::new(),
        })
    }

    /// A resumed batch sends this request again under the same idempotency key, possibly from a newer
    /// client. So its JSON must keep the same fields, and the same nulls, in every release.
    fn run_request(&self, task: &str) -> Result<NewRun> {
        let Some(command) = &self.command else { return self.options.request(task) };
        let mut request = self.options.request(command)?;
        request.env.get_or_insert_default().insert("TASK".into(), task.into());
        Ok(request)
    }

    /// Prints the outcomes, and returns the batch's exit code.
    fn report(&self, printer: &Printer, outcomes: &[TaskOutcome]) -> Result<ExitCode> {
        let total = outcomes.len();
        let succeeded = outcomes.iter().filter(|outcome| outcome.exit_code() == Some(0)).count();
        let incomplete = outcomes.iter().filter(|outcome| !outcome.has_complete_results()).count();
        printer.table(outcomes, COLUMNS)?;
        note(&format!(
            "{succeeded} of {total} tasks exited with 0. The results are in {}.",
            self.out.display()
        ));
        ensure!(
            incomplete == 0,
            "the results of {incomplete} of them are missing or not whole; their errors say why"
        );
        Ok(if succeeded == total { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tasks_request_has_the_fields_that_the_released_client_sent() {
        let request_with = |flags: &[&str]| {
            let words = [&["batch", "base", "tasks", "--out", "results"], flags].concat();
            let matches = Command::augment_args(clap::Command::new("batch")).get_matches_from(words);
            let request = Command::from_arg_matches(&matches).unwrap().run_request("line").unwrap();
            serde_json::to_value(request).unwrap()
        };
        assert_eq!(
            request_with(&[]),
            json!({ "command": "line", "env": {}, "secretEnv": {}, "cwd": null, "timeoutSeconds": 600 })
        );
        assert_eq!(
            request_with(&["--prompt", "--cwd", "src"]),
            json!({ "prompt": "line", "env": {}, "secretEnv": {}, "cwd": "src", "timeoutSeconds": 600 })
        );
        assert_eq!(
            request_with(&["--command", "make"]),
            json!({ "command": "make", "env": { "TASK": "line" }, "secretEnv": {}, "cwd": null, "timeoutSeconds": 600 })
        );
    }
}
