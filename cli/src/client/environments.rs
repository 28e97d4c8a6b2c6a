//! `berm env`.

use std::io::stdout;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use berm_types::checkpoints::{Checkpoint, NewCheckpoint, NewRollback};
use berm_types::environments::{Environment, NewFork};
use berm_types::id::{CheckpointId, RunId};
use berm_types::runs::Run;
use clap::{Args, Subcommand};

use super::api::{Api, with_query};
use super::environment_connections::{CredentialCommand, McpCommand};
use super::environment_creation::{CreateOptions, START_CHECKPOINT};
use super::environment_settings::SetOptions;
use super::printing::{Columns, note, spinner, with_spinner};
use super::reply::{Identified, Untyped, WithJson};
use super::sandboxes::{self, ENVIRONMENT, Limit, Target};
use super::{Client, copying, parse_key_value, ports, processes, runs};

const COLUMNS: Columns = &[
    ("NAME", "/name"),
    ("ID", "/id"),
    ("STATUS", "/status"),
    ("STATE", "/runtime/state"),
    ("CREATED", "/createdAt"),
    ("LABELS", "/labels"),
];
const RUN_COLUMNS: Columns = &[
    ("ID", "/id"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("CREATED", "/createdAt"),
    ("CHECKPOINT", "/checkpoint/snapshotId"),
    ("COMMAND OR PROMPT", "/command /prompt"),
];
const CHECKPOINT_COLUMNS: Columns = &[
    ("ID", "/id"),
    ("KIND", "/kind"),
    ("NAME", "/name"),
    ("MEMORY", "/memory"),
    ("CREATED", "/createdAt"),
    ("RUN", "/runId"),
];

#[derive(Subcommand)]
pub enum Command {
    /// Create an Environment, either empty or from a folder or a repository, and print its id
    Create(Box<CreateOptions>),
    /// List Environments
    #[command(visible_alias = "ls")]
    List {
        /// List only the Environments that have this label
        #[arg(long, value_name = "KEY=VALUE")]
        label: Vec<String>,
        #[command(flatten)]
        limit: Limit,
    },
    #[command(flatten)]
    Shared(sandboxes::Command),
    /// Change an Environment's variables, user, lifetime, network policy, harness, labels or name
    Set(Box<SetOptions>),
    /// Manage the headers that berm adds to an Environment's HTTPS requests, which the Environment never sees
    #[command(subcommand)]
    Credential(CredentialCommand),
    /// Manage the MCP servers of an Environment's agent
    #[command(subcommand)]
    Mcp(McpCommand),
    #[command(flatten)]
    Processes(processes::Command),
    #[command(flatten)]
    Ports(ports::Command),
    /// List an Environment's Runs
    Runs {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
    /// Print a Run's output until the Run ends, and exit with its exit code. Ctrl-C does not cancel the Run
    Output(RunTarget),
    /// Print what a Run changed in /workspace, as a patch for `git apply`
    Diff {
        #[command(flatten)]
        target: RunTarget,
        /// Print one patch of all changes since this checkpoint. `start` is the Environment as it was created
        #[arg(long, value_name = "CHECKPOINT", conflicts_with = "run")]
        from: Option<String>,
    },
    /// Save an Environment's files, and optionally its memory, as a checkpoint, and print the checkpoint's id
    Checkpoint {
        #[command(flatten)]
        target: Target,
        /// A name for the checkpoint. A named checkpoint never expires
        checkpoint: Option<String>,
        /// Also save the memory, with the running processes. Needs a MicroVM
        #[arg(long)]
        memory: bool,
    },
    /// List an Environment's checkpoints
    Checkpoints {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
    /// Delete one of an Environment's checkpoints
    DeleteCheckpoint {
        #[command(flatten)]
        target: Target,
        /// The checkpoint's name or id. If several checkpoints share the name, the newest is deleted
        checkpoint: String,
    },
    /// Create a new Environment from an Environment's files, and optionally its memory, and print the new Environment's id
    Fork {
        #[command(flatten)]
        target: Target,
        /// The name of the new Environment
        child: String,
        /// The name or id of the checkpoint to fork from [default: the current files]
        #[arg(long)]
        checkpoint: Option<String>,
        #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
        label: Vec<(String, String)>,
        /// Also copy the memory, so that the running processes go on in the fork. Needs a MicroVM
        #[arg(long)]
        memory: bool,
    },
    /// Save an Environment's current files, end its current processes, and roll back to a checkpoint
    Rollback {
        #[command(flatten)]
        target: Target,
        /// The checkpoint's name or id. If several checkpoints share the name, the newest is used
        checkpoint: String,
        /// Also restore the memory of a checkpoint that was taken with --memory, so that its processes go on
        #[arg(long)]
        memory: bool,
    },
}

#[derive(Args)]
pub struct RunTarget {
    #[command(flatten)]
    target: Target,
    /// The Run's id [default: the Environment's newest Run]
    run: Option<RunId>,
}

impl RunTarget {
    async fn resolve_id(self, api: &Api) -> Result<RunId> {
        let environment_id = ENVIRONMENT.resolve_id(api, &self.target.name).await?;
        let run: Run = match self.run {
            Some(id) => api.get(&format!("/v1/runs/{id}")).await?,
            None => {
                let mut newest = api.list(&format!("{}/{environment_id}/runs", ENVIRONMENT.root), 1).await?;
                newest.pop().context("it has had no Run yet")?
            }
        };
        ensure!(run.environment_id.as_str() == environment_id, "that Run is of {}", run.environment_id);
        Ok(run.id)
    }
}

/// Turns a checkpoint's id or name into the id. The newest checkpoint with the name is chosen.
pub async fn resolve_checkpoint(api: &Api, environment_path: &str, name: &str) -> Result<CheckpointId> {
    require_checkpoint(find_checkpoint(api, environment_path, name).await?, name)
}

async fn find_checkpoint(api: &Api, environment_path: &str, name: &str) -> Result<Option<CheckpointId>> {
    if let Ok(id) = name.parse() {
        return Ok(Some(id));
    }
    let checkpoints: Vec<Checkpoint> =
        api.list(&format!("{environment_path}/checkpoints"), usize::MAX).await?;
    Ok(checkpoints
        .into_iter()
        .find(|checkpoint| checkpoint.name.as_deref() == Some(name))
        .map(|found| found.id))
}

fn require_checkpoint(found: Option<CheckpointId>, name: &str) -> Result<CheckpointId> {
    found.with_context(|| format!("it has no checkpoint named {name:?}; see `berm env checkpoints`"))
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        let path_of = async |target: &Target| ENVIRONMENT.resolve_path(api, &target.name).await;
        match self {
            Self::Create(options) => {
                let environment = options.create(api).await?;
                printer.summary(&environment, &environment.id)?;
            }
            Self::List { label, limit } => {
                let filters = label.iter().map(|label| ("label", Some(label.as_str())));
                limit.print_table(client, &with_query(ENVIRONMENT.root, filters), COLUMNS).await?;
            }
            Self::Shared(command) => command.run(client, &ENVIRONMENT).await?,
            Self::Set(options) => options.run(client).await?,
            Self::Credential(command) => command.run(client).await?,
            Self::Mcp(command) => command.run(client).await?,
            Self::Processes(command) => return command.run(client).await,
            Self::Ports(command) => command.run(client).await?,
            Self::Runs { target, limit } => {
                let path = path_of(&target).await? + "/runs";
                limit.print_table(client, &path, RUN_COLUMNS).await?;
            }
            Self::Output(target) => {
                let run: Run = api.get(&format!("/v1/runs/{}", target.resolve_id(api).await?)).await?;
                return runs::exit_code_of_run(&*runs::watch(client, &run).await?);
            }
            Self::Diff { target, from: Some(checkpoint) } => {
                print_diff_from(api, &target.target, &checkpoint).await?
            }
            Self::Diff { target, from: None } => print_diff(client, &target.resolve_id(api).await?).await?,
            Self::Checkpoint { target, checkpoint, memory } => {
                let path = path_of(&target).await? + "/checkpoints";
                let request = NewCheckpoint { name: checkpoint, memory: memory.then_some(true) };
                let saved: WithJson<Checkpoint> = with_spinner("Saving", api.post(&path, &request)).await?;
                printer.summary(&saved, saved.id.as_str())?;
            }
            Self::Checkpoints { target, limit } => {
                let path = path_of(&target).await? + "/checkpoints";
                limit.print_table(client, &path, CHECKPOINT_COLUMNS).await?;
            }
            Self::DeleteCheckpoint { target, checkpoint } => {
                let path = path_of(&target).await?;
                let id = resolve_checkpoint(api, &path, &checkpoint).await?;
                printer.confirm(
                    &api.delete::<Untyped>(&format!("{path}/checkpoints/{id}")).await?,
                    "Deleted.",
                )?;
            }
            Self::Fork { target, child, checkpoint, label, memory } => {
                let source_path = path_of(&target).await?;
                ENVIRONMENT.require_unused_name(api, &child).await?;
                let snapshot_id = match checkpoint {
                    Some(name) => Some(resolve_checkpoint(api, &source_path, &name).await?.into()),
                    None => None,
                };
                let labels = Some(label.into_iter().collect());
                let request = NewFork { name: child, snapshot_id, labels, memory: memory.then_some(true) };
                let path = source_path + "/forks";
                let fork: WithJson<Identified> = with_spinner("Forking", api.post(&path, &request)).await?;
                printer.summary(&fork, &fork.id)?;
            }
            Self::Rollback { target, checkpoint, memory } => {
                let environment_path = path_of(&target).await?;
                let snapshot_id = resolve_checkpoint(api, &environment_path, &checkpoint).await?.into();
                let request =
                    NewRollback { snapshot_id, expected_revision: None, memory: memory.then_some(true) };
                let path = environment_path + "/rollbacks";
                let environment: Untyped = with_spinner("Rolling back", api.post(&path, &request)).await?;
                printer
                    .confirm(&environment, "Rolled back. What it held before is its newest checkpoint.")?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Prints one patch across all Runs since a checkpoint.
async fn print_diff_from(api: &Api, target: &Target, checkpoint: &str) -> Result<()> {
    let path = ENVIRONMENT.resolve_path(api, &target.name).await?;
    let from = match find_checkpoint(api, &path, checkpoint).await? {
        None if checkpoint == START_CHECKPOINT => {
            let environment: Environment = api.get(&path).await?;
            environment.platform.initial_checkpoint_snapshot_id.context("it is not initialized yet")?
        }
        found => require_checkpoint(found, checkpoint)?,
    };
    if let Some(newest) = api.list::<Run>(&format!("{path}/runs"), 1).await?.pop() {
        with_spinner("Waiting for the Run", api.wait_for_run(&newest.id)).await?;
    }
    let mut patch =
        copying::download(api, &format!("{path}/diff?from={from}"), &spinner("Comparing")).await?;
    std::io::copy(&mut patch, &mut stdout())?;
    Ok(())
}

/// Waits for the Run, then prints its patch, or with `--json` the list of changed files.
async fn print_diff(Client { api, printer }: &Client, id: &RunId) -> Result<()> {
    let run = with_spinner("Waiting for the Run", api.wait_for_run(id)).await?;
    let mut patch = copying::download(api, &format!("/v1/runs/{id}/diff"), &spinner("Reading")).await?;
    printer.json_or(run.raw_field("diff"), || {
        std::io::copy(&mut patch, &mut stdout())?;
        Ok(())
    })?;
    if printer.json && run.diff.as_ref().is_some_and(|diff| diff.truncated) {
        note("berm: more files changed than --json lists; the patch has them all");
    }
    Ok(())
}
