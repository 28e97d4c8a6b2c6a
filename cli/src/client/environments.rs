//! `berm env`.

use std::io::stdout;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use berm_types::id::{CheckpointId, RunId};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::api::{Api, described, with_query};
use super::printing::{Columns, note, spinner, working};
use super::sandboxes::{self, ENVIRONMENT, Limit, Target};
use super::{Client, copying, object, packing, pair, runs, text};

const COLUMNS: Columns = &[
    ("NAME", "/name"),
    ("ID", "/id"),
    ("STATUS", "/status"),
    ("STATE", "/runtime/state"),
    ("CREATED", "/createdAt"),
    ("LABELS", "/labels"),
];
const RUNS: Columns = &[
    ("ID", "/id"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("CREATED", "/createdAt"),
    ("CHECKPOINT", "/checkpoint/snapshotId"),
    ("COMMAND OR PROMPT", "/command /prompt"),
];
const CHECKPOINTS: Columns =
    &[("ID", "/id"), ("KIND", "/kind"), ("NAME", "/name"), ("CREATED", "/createdAt"), ("RUN", "/runId")];

#[derive(Subcommand)]
pub enum Command {
    /// Make one, empty or from a folder or a repository, and print its id
    Create(Box<New>),
    /// List Environments
    #[command(visible_alias = "ls")]
    List {
        /// Only those with this label
        #[arg(long, value_name = "KEY=VALUE")]
        label: Vec<String>,
        #[command(flatten)]
        limit: Limit,
    },
    #[command(flatten)]
    Shared(sandboxes::Command),
    /// List its Runs
    Runs {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print a Run's output, follow it to its end, and exit with its code. Ctrl-C leaves it running
    Output(OfRun),
    /// Print what a Run changed in /workspace, as a patch for `git apply`
    Diff(OfRun),
    /// Save its files now, and print the checkpoint's id
    Checkpoint {
        #[command(flatten)]
        target: Target,
        /// A checkpoint with a name never expires
        checkpoint: Option<String>,
    },
    /// List its checkpoints
    Checkpoints {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
    /// Make a new Environment with its files, and print the id of that
    Fork {
        #[command(flatten)]
        target: Target,
        /// The new one's name
        child: String,
        /// A checkpoint's name or id [default: the present files]
        #[arg(long)]
        checkpoint: Option<String>,
        #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
        label: Vec<(String, String)>,
    },
    /// Save its files, end its processes, and go back to a checkpoint
    Rollback {
        #[command(flatten)]
        target: Target,
        /// Its name or id. Of several with one name, the newest
        checkpoint: String,
    },
}

#[derive(Args)]
pub struct New {
    name: String,
    /// A local folder to copy into /workspace, with its history, less what Git ignores
    #[arg(long, value_name = "FOLDER", conflicts_with = "repository")]
    from: Option<PathBuf>,
    #[command(flatten)]
    choice: packing::Choice,
    /// A public HTTPS repository to clone into /workspace
    #[arg(long, value_name = "URL")]
    repository: Option<String>,
    /// Its branch or tag
    #[arg(long = "ref", requires = "repository")]
    reference: Option<String>,
    /// One that `berm image list` shows
    #[arg(long)]
    image: Option<String>,
    /// [default: 1]
    #[arg(long)]
    cpus: Option<u32>,
    /// [default: 2048]
    #[arg(long)]
    memory_mib: Option<u32>,
    /// [default: 10240]
    #[arg(long)]
    disk_mib: Option<u32>,
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// The agent's command line, which gets each prompt on its standard input
    #[arg(long, value_name = "COMMAND")]
    harness: Option<String>,
    /// Let no connection out, but to the names given with --allow
    #[arg(long)]
    block_all: bool,
    /// Such as `example.com` or `*.example.com`
    #[arg(long, value_name = "DOMAIN", requires = "block_all")]
    allow: Vec<String>,
}

#[derive(Args)]
pub struct OfRun {
    #[command(flatten)]
    target: Target,
    /// [default: its newest]
    run: Option<RunId>,
}

impl OfRun {
    async fn id(self, api: &Api) -> Result<String> {
        let environment = ENVIRONMENT.id(api, &self.target.name).await?;
        let run = match self.run {
            Some(id) => api.get(&format!("/v1/runs/{id}")).await?,
            None => api
                .list(&format!("{}/{environment}/runs", ENVIRONMENT.root), 1)
                .await?
                .pop()
                .context("it has had no Run yet")?,
        };
        ensure!(run["environmentId"] == environment, "that Run is of {}", text(&run["environmentId"]));
        Ok(text(&run["id"]).into())
    }
}

async fn checkpoint_id(api: &Api, environment: &str, name: &str) -> Result<String> {
    if name.parse::<CheckpointId>().is_ok() {
        return Ok(name.into());
    }
    let all = api.list(&format!("{environment}/checkpoints"), usize::MAX).await?;
    let found = all.iter().find(|checkpoint| checkpoint["name"] == name);
    Ok(
        text(
            &found.with_context(|| {
                format!("it has no checkpoint named {name:?}; see `berm env checkpoints`")
            })?["id"],
        )
        .into(),
    )
}

impl New {
    async fn create(self, api: &Api) -> Result<Value> {
        ENVIRONMENT.require_free(api, &self.name).await?;
        let files = self.from.map(|from| packing::project(&ENVIRONMENT, &from, &self.choice)).transpose()?;
        let body = json!({
            "name": self.name,
            "image": self.image,
            "resources": { "cpus": self.cpus, "memoryMiB": self.memory_mib, "diskMiB": self.disk_mib },
            "labels": object(&self.label),
            "repository": self.repository.map(|url| json!({ "url": url, "ref": self.reference })),
            "harness": self.harness.map(|command| json!({ "command": command })),
            "networkPolicy": self.block_all.then(|| json!({ "mode": "block-all", "domainExceptions": self.allow })),
        });
        let job = api.queue(ENVIRONMENT.root, body).await?;
        let path = format!("{}/{}", ENVIRONMENT.root, text(&job["environmentId"]));
        let filled = async {
            let job = working("Creating", api.ended(&format!("/v1/jobs/{}", text(&job["id"])))).await?;
            ensure!(job["status"] == "succeeded", "{}", described(&job["error"]));
            if let Some(files) = files {
                copying::upload(api, &format!("{path}/archive"), files).await?;
                working("Saving", api.post(&format!("{path}/checkpoints"), json!({}))).await?;
            }
            anyhow::Ok(())
        };
        sandboxes::delete_unless(api, &path, filled).await?;
        api.get(&path).await
    }
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        let path = async |target: &Target| ENVIRONMENT.path(api, &target.name).await;
        match self {
            Self::Create(new) => printer.field(&new.create(api).await?, "/id")?,
            Self::List { label, limit } => {
                let labels = label.iter().map(|label| ("label", Some(&**label)));
                limit.table(client, &with_query(ENVIRONMENT.root, labels), COLUMNS).await?;
            }
            Self::Shared(command) => command.run(client, &ENVIRONMENT).await?,
            Self::Runs { target, limit } => {
                limit.table(client, &(path(&target).await? + "/runs"), RUNS).await?
            }
            Self::Output(run) => {
                let run = runs::watch(client, &run.id(api).await?).await?;
                return runs::exit_code(&run, &run["exitCode"]);
            }
            Self::Diff(run) => {
                let path = format!("/v1/runs/{}", run.id(api).await?);
                let run = working("Waiting for the Run", api.ended(&path)).await?;
                let mut patch = copying::download(api, &format!("{path}/diff"), &spinner("Reading")).await?;
                printer.either(&run["diff"], || Ok(std::io::copy(&mut patch, &mut stdout()).map(drop)?))?;
                if printer.json && run["diff"]["truncated"] == true {
                    note("berm: more files changed than --json lists; the patch has them all");
                }
            }
            Self::Checkpoint { target, checkpoint } => {
                let path = path(&target).await? + "/checkpoints";
                printer.field(
                    &working("Saving", api.post(&path, json!({ "name": checkpoint }))).await?,
                    "/id",
                )?;
            }
            Self::Checkpoints { target, limit } => {
                limit.table(client, &(path(&target).await? + "/checkpoints"), CHECKPOINTS).await?
            }
            Self::Fork { target, child, mut checkpoint, label } => {
                let path = path(&target).await?;
                ENVIRONMENT.require_free(api, &child).await?;
                if let Some(name) = &mut checkpoint {
                    *name = checkpoint_id(api, &path, name).await?;
                }
                let body = json!({ "name": child, "snapshotId": checkpoint, "labels": object(&label) });
                printer.field(&working("Forking", api.post(&(path + "/forks"), body)).await?, "/id")?;
            }
            Self::Rollback { target, checkpoint } => {
                let path = path(&target).await?;
                let body = json!({ "snapshotId": checkpoint_id(api, &path, &checkpoint).await? });
                let environment = working("Rolling back", api.post(&(path + "/rollbacks"), body)).await?;
                printer.done(&environment, "Rolled back. What it held before is its newest checkpoint.")?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
