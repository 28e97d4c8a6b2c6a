//! `berm batch`: gives the tasks of a file to a batch on the server, and copies their results into a folder.

mod collecting;
mod folder;
mod status;
mod submitting;
mod summary;
mod tasks;
mod upgrading;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berm_types::batches::{BatchOptions, Recipe, TaskSelection};
use berm_types::id::{BatchId, random_text};
use berm_types::jobs::WaitingFor;
use clap::{Args, value_parser};
use tokio::signal::unix::SignalKind;
use tokio::time::timeout;

use self::folder::{Folder, Plan, RunSettings};
use self::submitting::{Restart, Submitter, create_once};
use self::tasks::{Format, Line};
use super::api::Api;
use super::environments::resolve_checkpoint;
use super::errors::NoResponse;
use super::printing::note;
use super::reply::Untyped;
use super::sandboxes::ENVIRONMENT;
use super::{Client, batches, runs};
use crate::signals::on_only;

const HOW_TO_RESUME: &str = "The same command goes on with the batch, and repeats nothing.";
/// How long the request may take that a signal causes.
const STOP_LIMIT: Duration = Duration::from_secs(10);

/// The lines of the task file, by the numbers of their tasks.
type Lines = BTreeMap<i32, Line>;

#[derive(Args)]
pub struct Command {
    /// The name or id of the Environment to fork
    base: String,
    /// A file with one task per line, or `-` for standard input. Each line is a Bash script, unless you pass
    /// --command, --prompt or --jsonl
    tasks: PathBuf,
    /// The folder for each task's status, output and patch. Pass the same folder again to resume a batch
    #[arg(long, short, value_name = "FOLDER")]
    out: PathBuf,
    /// How many tasks run at once
    #[arg(long, short = 'j', default_value_t = 4, value_parser = value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Run this script for each task, with the task's line in $TASK. With --jsonl, for the tasks that have no
    /// command or prompt
    #[arg(long, conflicts_with = "prompt")]
    command: Option<String>,
    /// Each line is a JSON object: `command` or `prompt`, and optionally `id`, `env`, `base` and `timeoutSeconds`
    #[arg(long, conflicts_with = "prompt")]
    jsonl: bool,
    /// Run this script after each task. The task passes only if both exit with 0. What the script changes is not
    /// in the patch
    #[arg(long, value_name = "COMMAND")]
    check: Option<String>,
    /// Copy the matching files and folders out after each task and its check, even if Git ignores them
    #[arg(long, value_name = "GLOB")]
    collect: Vec<String>,
    /// Leave the matching files and folders out of the patch and of the collected files
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// The name or id of the base's checkpoint to fork [default: a new one, of the base's current files]
    #[arg(long)]
    checkpoint: Option<String>,
    /// Keep each task's fork, instead of deleting the fork after its results are stored
    #[arg(long)]
    keep: bool,
    /// Run the tasks again that did not pass at an earlier start
    #[arg(long)]
    retry_failed: bool,
    /// If berm itself interrupts a task, run the task again in a new fork, up to twice
    #[arg(long)]
    retry_interrupted: bool,
    /// Let each fork use its base's egress credentials while its task runs
    #[arg(long)]
    lend_credentials: bool,
    /// Print the batch's id and exit. The same command without this flag collects the results
    #[arg(long, short)]
    detach: bool,
    /// Start no task, and only copy the results out. Use this after a batch was cancelled
    #[arg(long, conflicts_with_all = ["detach", "retry_failed"])]
    results_only: bool,
    #[command(flatten)]
    options: runs::Options,
}

impl Command {
    pub async fn run(self, client @ Client { api, .. }: &Client) -> Result<ExitCode> {
        ensure!(
            !api.is_key_given,
            "a batch takes no --key, because its folder keeps it from repeating anything"
        );
        // A check always waits for its task.
        api.shown_reasons.insert(WaitingFor::EarlierJob);
        let lines =
            self.read_tasks().with_context(|| format!("cannot take tasks from {}", self.tasks.display()))?;
        berm_api::check_recipe(&self.recipe())?;
        let options = self.batch_options()?;
        let (folder, _lock) = Folder::lock(&self.out)?;

        let interrupted = on_only(SignalKind::interrupt())?;
        let terminated = on_only(SignalKind::terminate())?;
        let hung_up = on_only(SignalKind::hangup())?;
        let stop = tokio::select! {
            result = self.submit_and_collect(client, &folder, lines, options) => {
                return match result {
                    Err(error) if error.is::<NoResponse>() && folder.read_plan()?.is_some() => {
                        bail!("berm at {} stopped answering. {HOW_TO_RESUME}", api.url)
                    }
                    other => other,
                };
            }
            () = interrupted.cancelled() => Stop::Pause,
            () = terminated.cancelled() => Stop::Cancel,
            () = hung_up.cancelled() => Stop::Leave,
        };
        if let Some(mut plan) = folder.read_plan()?.filter(|_| !self.results_only) {
            // The request that creates the batch may have been on its way, so it is repeated.
            let stopping =
                async { stop.apply(api, &create_once(api, &folder, &mut plan, self.recipe()).await?).await };
            let stopped = timeout(STOP_LIMIT, stopping).await;
            let effect =
                stopped.ok().and_then(Result::ok).unwrap_or("berm did not answer, so the batch may go on.");
            note(&format!("berm: interrupted. {effect} {HOW_TO_RESUME}"));
        }
        Ok(runs::EXIT_CANCELLED.into())
    }

    async fn submit_and_collect(
        &self,
        Client { api, printer }: &Client,
        folder: &Folder,
        lines: Vec<Line>,
        options: BatchOptions,
    ) -> Result<ExitCode> {
        let mut plan = self.load_or_create_plan(api, folder).await?;
        if plan.version < folder::VERSION {
            upgrading::collect_begun_tasks(api, folder, &plan, self.keep).await?;
            plan.version = folder::VERSION;
        }
        let lines = number_lines(&mut plan, lines)?;
        let restart = match (self.retry_failed, self.results_only) {
            (true, _) => Restart::AlsoFailed,
            (_, true) => Restart::Nothing,
            _ => Restart::Missing,
        };
        let submitter = Submitter { api, folder, recipe: self.recipe(), options, restart };
        let work = submitter.submit(&mut plan, &lines).await?;
        if self.detach {
            let id = plan.batch_id.context("every task is done already")?;
            printer.summary(&api.get::<Untyped>(&batches::path_of(&id)).await?, id.as_str())?;
            return Ok(ExitCode::SUCCESS);
        }
        let outcomes = collecting::follow(api, folder, &mut plan, &lines, work).await?;
        summary::write(folder, &plan.base, &outcomes)?;
        summary::print(printer, folder, &outcomes)
    }

    fn read_tasks(&self) -> Result<Vec<Line>> {
        let format = match &self.command {
            _ if self.jsonl => Format::Json { has_command: self.command.is_some() },
            Some(_) => Format::Argument,
            None if self.options.prompt => Format::Prompt,
            None => Format::Script,
        };
        if self.tasks.as_os_str() == "-" {
            tasks::read(std::io::stdin(), format)
        } else {
            tasks::read(File::open(&self.tasks)?, format)
        }
    }

    fn recipe(&self) -> Recipe {
        Recipe {
            command: self.command.clone(),
            env: self.options.env.iter().cloned().collect(),
            cwd: self.options.cwd.clone(),
            check: self.check.clone(),
            collect: self.collect.clone(),
            exclude: self.exclude.clone(),
        }
    }

    fn batch_options(&self) -> Result<BatchOptions> {
        Ok(BatchOptions {
            parallel: Some(self.parallel.into()),
            keep: Some(self.keep),
            timeout_seconds: Some(self.options.timeout.try_into()?),
            lend_credentials: Some(self.lend_credentials),
            retry_interrupted: Some(self.retry_interrupted),
            secret_env: Some(self.options.read_secrets()?).filter(|secrets| !secrets.is_empty()),
            paused: Some(false),
        })
    }

    async fn load_or_create_plan(&self, api: &Api, folder: &Folder) -> Result<Plan> {
        let Recipe { command, env, cwd, check, collect, exclude } = self.recipe();
        let (prompt, jsonl) = (self.options.prompt, self.jsonl);
        let settings = RunSettings { command, prompt, env, cwd, jsonl, check, collect, exclude };
        let Some(plan) = folder.read_plan()? else {
            let environment_id = ENVIRONMENT.resolve_id(api, &self.base).await?;
            return Ok(Plan {
                version: folder::VERSION,
                id: random_text(12),
                batch_id: None,
                base: self.base.clone(),
                snapshot_id: self.given_checkpoint(api, &environment_id).await?,
                environment_id,
                settings,
                tasks: Vec::new(),
                retries: BTreeMap::new(),
            });
        };
        // Compare names first. The base may have been deleted, and its results can still be collected.
        let has_same_base =
            plan.base == self.base || plan.environment_id == ENVIRONMENT.resolve_id(api, &self.base).await?;
        let out = self.out.display();
        ensure!(has_same_base, "{out} has a batch of {}; choose another --out", plan.base);
        let flags = "--command, --prompt, --jsonl, --env, --cwd, --check, --collect or --exclude";
        ensure!(plan.settings == settings, "{out} has a batch with another {flags}; choose another --out");
        let given = self.given_checkpoint(api, &plan.environment_id).await?;
        ensure!(
            given.is_none() || given == plan.snapshot_id,
            "{out} has a batch of another checkpoint; choose another --out"
        );
        Ok(plan)
    }

    async fn given_checkpoint(&self, api: &Api, environment_id: &str) -> Result<Option<String>> {
        let Some(name) = &self.checkpoint else { return Ok(None) };
        Ok(Some(
            resolve_checkpoint(api, &format!("{}/{environment_id}", ENVIRONMENT.root), name).await?.into(),
        ))
    }
}

/// Adds the new lines to the plan.
fn number_lines(plan: &mut Plan, lines: Vec<Line>) -> Result<Lines> {
    tasks::require_unchanged_ids(&plan.tasks, &lines)?;
    let texts: Vec<_> = lines.iter().map(|line| line.text.clone()).collect();
    let indexes = tasks::register(&mut plan.tasks, &texts);
    indexes.into_iter().zip(lines).map(|(index, line)| Ok((i32::try_from(index + 1)?, line))).collect()
}

/// What a signal to the client does to the batch.
enum Stop {
    Pause,
    Cancel,
    Leave,
}

impl Stop {
    /// Returns a sentence for the user.
    async fn apply(self, api: &Api, id: &BatchId) -> Result<&'static str> {
        match self {
            Self::Pause => {
                batches::set_paused(api, id, true).await?;
                Ok("The tasks that have begun go on, and no others start.")
            }
            Self::Cancel => {
                api.post::<Untyped>(&format!("{}/cancel", batches::path_of(id)), &TaskSelection::default())
                    .await?;
                Ok("The batch is cancelled.")
            }
            Self::Leave => Ok("The batch goes on."),
        }
    }
}
