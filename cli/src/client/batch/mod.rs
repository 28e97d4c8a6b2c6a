//! `berm batch`: a fork and a Run for each line of a file.

mod folder;
mod tasks;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berm_types::id::{EnvironmentId, random_text};
use clap::{Args, value_parser};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reqwest::Method;
use serde_json::{Value, json};

use self::folder::{Folder, Plan, Recipe};
use super::api::{Api, Refusal, Unanswered, with_query};
use super::printing::{Columns, note, progress, working};
use super::sandboxes::ENVIRONMENT;
use super::{Client, copying, object, runs, text};
use crate::on_signal;

const COLUMNS: Columns = &[
    ("TASK", "/number"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("FILES", "/changedFiles"),
    ("LINE", "/task"),
    ("ERROR", "/error/message"),
];
const STATUS: &str = "status.json";
const FORK: &str = "environment.json";
/// The error of a Run whose patch or output could not be kept.
const RESULTS_LOST: &str = "diff_failed";
const AGAIN: &str = "The same command goes on with the batch, and repeats nothing.";

#[derive(Args)]
pub struct Command {
    /// The name or id of the Environment to fork
    base: String,
    /// A task on each line, which is a script for Bash unless --command or --prompt is given. `-` is standard input
    tasks: PathBuf,
    /// The folder for each task's status, output and patch. With the same one, a batch goes on where it was
    #[arg(long, short, value_name = "FOLDER")]
    out: PathBuf,
    /// How many tasks run at once
    #[arg(long, short = 'j', default_value_t = 4, value_parser = value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Run this for each task, with its line in $TASK
    #[arg(long, conflicts_with = "prompt")]
    command: Option<String>,
    /// Keep each fork once its results are written
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    options: runs::Options,
}

struct Batch<'a> {
    api: &'a Api,
    command: &'a Command,
    folder: Folder,
    plan: Plan,
}

impl Command {
    async fn plan(&self, api: &Api, folder: &Folder) -> Result<Plan> {
        let runs::Options { prompt, env, cwd, .. } = &self.options;
        let recipe =
            Recipe { command: self.command.clone(), prompt: *prompt, env: object(env), cwd: cwd.clone() };
        if let Some(plan) = folder.plan()? {
            // The base may be gone by now, and the Runs that had begun can still be collected.
            let is_same =
                plan.base == self.base || plan.environment_id == ENVIRONMENT.id(api, &self.base).await?;
            let out = self.out.display();
            ensure!(is_same, "{out} has a batch of {}; choose another --out", plan.base);
            ensure!(
                plan.recipe == recipe,
                "{out} has a batch with another --command, --prompt, --env or --cwd; choose another --out"
            );
            return Ok(plan);
        }
        let (id, environment_id) = (random_text(12), ENVIRONMENT.id(api, &self.base).await?);
        let path = format!("{}/{environment_id}/checkpoints", ENVIRONMENT.root);
        // With a name, it does not expire.
        let saved =
            working("Saving the base", api.post(&path, json!({ "name": format!("batch-{id}") }))).await?;
        let (base, snapshot_id) = (self.base.clone(), text(&saved["id"]).into());
        Ok(Plan {
            version: folder::VERSION,
            id,
            base,
            environment_id,
            snapshot_id,
            recipe,
            tasks: Vec::new(),
        })
    }

    pub async fn run(self, Client { api, printer }: &Client) -> Result<ExitCode> {
        ensure!(
            !api.is_key_given,
            "a batch takes no --key, because its folder keeps it from repeating anything"
        );
        let has_comments = self.command.is_none() && !self.options.prompt;
        let lines = match self.tasks.as_os_str() == "-" {
            true => tasks::read(std::io::stdin(), has_comments),
            false => {
                File::open(&self.tasks).map_err(Into::into).and_then(|file| tasks::read(file, has_comments))
            }
        };
        let lines = lines.with_context(|| format!("cannot take tasks from {}", self.tasks.display()))?;
        self.options.body("")?;
        let (folder, _lock) = Folder::claim(&self.out)?;
        let mut plan = self.plan(api, &folder).await?;
        let positions = tasks::number(&mut plan.tasks, &lines);
        folder.save(&plan)?;
        let earlier = positions.iter().filter(|position| folder.of_task(*position + 1).has(STATUS)).count();
        if earlier > 0 {
            note(&format!(
                "Tasks that an earlier start has done: {earlier}. To run one again, remove its folder."
            ));
        }

        let batch = Batch { api, command: &self, folder, plan };
        let statuses = match on_signal()?.run_until_cancelled(batch.run_all(&positions)).await {
            None => {
                note(&format!("berm: interrupted. The Runs that have begun go on. {AGAIN}"));
                return Ok(runs::CANCELLED.into());
            }
            Some(Err(error)) if error.is::<Unanswered>() => {
                anyhow::bail!("berm at {} stopped answering. {AGAIN}", api.url)
            }
            Some(statuses) => statuses?,
        };
        let (all, good) = (statuses.len(), statuses.iter().filter(|status| status["exitCode"] == 0).count());

        let unknown = statuses.iter().filter(|status| !has_whole_results(status)).count();
        printer.table(statuses, COLUMNS)?;
        note(&format!("{good} of {all} tasks exited with 0. The results are in {}.", self.out.display()));
        ensure!(
            unknown == 0,
            "the results of {unknown} of them are missing or not whole; their errors say why"
        );
        Ok(u8::from(good < all).into())
    }
}

/// False if it is berm that failed the task, and not its own command.
fn has_whole_results(status: &Value) -> bool {
    ["completed", "timed_out", "cancelled"].contains(&text(&status["status"]))
        && status["error"]["code"] != RESULTS_LOST
}

impl Batch<'_> {
    async fn run_all(&self, positions: &[usize]) -> Result<Vec<Value>> {
        let bar =
            progress("{spinner} {pos}/{len} tasks {wide_bar} {msg} ({elapsed})", "", positions.len() as u64);
        let (each, mut statuses, mut failed) =
            (stream::iter(positions).map(|position| self.status(position + 1)), Vec::new(), 0);
        let mut each = each.buffer_unordered(self.command.parallel.into());
        while let Some(status) = each.try_next().await? {
            failed += u32::from(status["exitCode"] != 0 || !has_whole_results(&status));
            bar.inc(1);
            bar.set_message(format!("{failed} failed"));
            if bar.is_hidden() {
                let code =
                    status["exitCode"].as_i64().map(|code| format!(" with {code}")).unwrap_or_default();
                note(&format!(
                    "{}/{}: task {} {}{code}",
                    bar.position(),
                    positions.len(),
                    status["number"],
                    text(&status["status"])
                ));
            }
            statuses.push(status);
        }
        self.sweep().await?;
        statuses.sort_by_key(|status| status["number"].as_u64());
        Ok(statuses)
    }

    /// A task that berm refuses is not written down as done, so the next start tries it again.
    async fn status(&self, number: usize) -> Result<Value> {
        let folder = self.folder.of_task(number);
        if let Some(status) = folder.read(STATUS)? {
            return Ok(status);
        }
        match self.perform(number, &folder).await {
            Err(error)
                if ["invalid_request", "payload_too_large", "not_found"]
                    .contains(&Refusal::code_of(&error)) =>
            {
                Ok(json!({
                    "number": number,
                    "task": self.plan.tasks[number - 1],
                    "status": "refused",
                    "error": { "code": Refusal::code_of(&error), "message": format!("{error:#}") },
                }))
            }
            result => result,
        }
    }

    async fn perform(&self, number: usize, folder: &Folder) -> Result<Value> {
        let (api, task) = (self.api, &self.plan.tasks[number - 1]);
        let fork: EnvironmentId = match folder.read(FORK)? {
            Some(fork) => fork,
            None => {
                let fork = self.fork(number).await.context("the base cannot be forked")?;
                folder.write(FORK, &fork).map(|()| fork)?
            }
        };
        let path = format!("{}/{fork}", ENVIRONMENT.root);
        // The list finds a Run whose key has expired, and the key one that is only now being accepted.
        let mut runs = api
            .list(&format!("{path}/runs"), usize::MAX)
            .await
            .context("its fork cannot be read; remove its folder to run it again")?;
        let run = match runs.pop() {
            Some(run) => run,
            None => {
                let mut body = self.command.options.body(self.command.command.as_ref().unwrap_or(task))?;
                if self.command.command.is_some() {
                    body["env"]["TASK"] = task.as_str().into();
                }
                api.json(|| {
                    api.mutation(Method::POST, &format!("{path}/runs"), &format!("batch.{fork}")).json(&body)
                })
                .await?
            }
        };
        let record = format!("/v1/runs/{}", text(&run["id"]));
        let (run, hidden) = (api.ended(&record).await?, ProgressBar::hidden());
        folder.keep("output", &mut copying::download(api, &format!("{record}/output"), &hidden).await?)?;
        let lost = self.collect_patch(&run, folder).await?;
        let is_kept = self.command.keep || lost.is_some();
        let mut status = json!({ "number": number, "task": task, "runId": run["id"], "kept": is_kept, "changedFiles": run["diff"]["files"].as_array().map(Vec::len) });
        for field in ["environmentId", "status", "exitCode", "error", "diff", "startedAt", "finishedAt"] {
            status[field] = run[field].clone();
        }
        if let Some(cause) = lost {
            let message = format!("{cause} Its files are in the fork {fork}, which is kept.");
            note(&format!("berm: task {number}: {message}"));
            status["error"] = json!({ "code": RESULTS_LOST, "message": message });
        }
        folder.write(STATUS, &status)?;
        if !is_kept {
            self.delete(fork.as_str()).await?;
        }
        Ok(status)
    }

    /// Returns the cause if the task's results are not whole, so that only its fork has what it did.
    async fn collect_patch(&self, run: &Value, folder: &Folder) -> Result<Option<String>> {
        let message = text(&run["error"]["message"]);
        if run["diff"].is_null() {
            let has_files = run["checkpoint"]["status"] == "ready";
            return Ok(has_files.then(|| format!("{message} The Run has no patch.").trim().into()));
        }
        let path = format!("/v1/runs/{}/diff", text(&run["id"]));
        match copying::download(self.api, &path, &ProgressBar::hidden()).await {
            Ok(mut patch) => folder.keep("patch", &mut patch)?,
            Err(error) if Refusal::code_of(&error) == RESULTS_LOST => {
                return Ok(Some(error.to_string().trim_end_matches(&format!(" ({RESULTS_LOST})")).into()));
            }
            Err(error) => return Err(error),
        }
        Ok((run["error"]["code"] == RESULTS_LOST).then(|| message.into()))
    }

    /// Waits while someone else has a Run on the base.
    async fn fork(&self, number: usize) -> Result<EnvironmentId> {
        let Plan { id, environment_id, snapshot_id, .. } = &self.plan;
        let body = json!({ "name": format!("batch-{id}-{number}"), "snapshotId": snapshot_id, "labels": { "batch": id, "task": number.to_string() } });
        loop {
            match self.api.post(&format!("{}/{environment_id}/forks", ENVIRONMENT.root), body.clone()).await {
                Err(error) if Refusal::code_of(&error) == "environment_busy" => {
                    tokio::time::sleep(Duration::from_secs(1)).await
                }
                fork => return Ok(text(&fork?["id"]).parse()?),
            }
        }
    }

    async fn delete(&self, fork: &str) -> Result<()> {
        match self.api.change(Method::DELETE, &format!("{}/{fork}", ENVIRONMENT.root), json!({})).await {
            Err(error) if Refusal::code_of(&error) != "not_found" => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes the forks that an interruption left: those never used, and those whose results are written.
    async fn sweep(&self) -> Result<()> {
        let own = with_query(ENVIRONMENT.root, [("label", Some(&*format!("batch={}", self.plan.id)))]);
        for fork in self.api.list(&own, usize::MAX).await? {
            let Ok(number) = text(&fork["labels"]["task"]).parse() else { continue };
            let (folder, id) = (self.folder.of_task(number), text(&fork["id"]));
            let has_run = !self.api.list(&format!("{}/{id}/runs", ENVIRONMENT.root), 1).await?.is_empty();
            let is_spent = folder
                .read::<Value>(STATUS)?
                .is_some_and(|status| status["environmentId"] == id && status["kept"] == false);
            if !has_run && folder.read::<Value>(FORK)?.is_some_and(|own| own == id) {
                folder.write(FORK, &Value::Null)?;
            }
            if !has_run || is_spent {
                self.delete(id).await?;
            }
        }
        Ok(())
    }
}
