//! `berm env`.

use std::io::stdout;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use berm_types::checkpoints::{Checkpoint, NewCheckpoint, NewRollback};
use berm_types::environments::{
    GitCredentials, Harness, NewEnvironment, NewFork, Repository, WantedResources,
};
use berm_types::id::{CheckpointId, ProjectId, RunId};
use berm_types::jobs::JobStatus;
use berm_types::runs::Run;
use clap::{Args, Subcommand};

use super::api::{Api, EmptyBody, with_explicit_null, with_query};
use super::environment_connections::{CredentialCommand, McpCommand};
use super::environment_settings::{NetworkOptions, SetOptions};
use super::errors::describe;
use super::packing::{self, FileFilter};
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
    Diff(RunTarget),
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
pub struct CreateOptions {
    name: String,
    /// A local folder to copy into /workspace, with its Git history. Files that Git ignores are skipped
    #[arg(long, value_name = "FOLDER", conflicts_with = "repository")]
    from: Option<PathBuf>,
    #[command(flatten)]
    filter: FileFilter,
    #[command(flatten)]
    repository: RepositoryOptions,
    /// The name of the image to start from. `berm image list` shows the names
    #[arg(long)]
    image: Option<String>,
    /// Take the default user from the image's USER, and the workspace from its WORKDIR
    #[arg(long)]
    image_defaults: bool,
    #[command(flatten)]
    size: SizeOptions,
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    label: Vec<(String, String)>,
    /// The command line of a coding agent. The agent receives each prompt on its standard input
    #[arg(long, value_name = "COMMAND")]
    harness: Option<String>,
    #[command(flatten)]
    network: NetworkOptions,
    /// Set a variable for every Run, process and terminal. Forks inherit it, so it is no place for a secret
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    env: Vec<(String, String)>,
    /// The default user of Runs, processes and terminals, who also owns /workspace [default: root]
    #[arg(long, short)]
    user: Option<String>,
    /// Delete the Environment after this many seconds [default: never]
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u32>,
    /// The id of the Project that the Environment belongs to
    #[arg(long, value_name = "ID")]
    project: Option<ProjectId>,
}

#[derive(Args)]
struct RepositoryOptions {
    /// An HTTPS repository to clone into /workspace
    #[arg(long, value_name = "URL")]
    repository: Option<String>,
    /// The branch or tag of the repository to clone
    #[arg(long = "ref", requires = "repository")]
    reference: Option<String>,
    /// The id of the repository's commit to check out
    #[arg(long, requires = "repository", conflicts_with = "reference")]
    commit: Option<String>,
    /// Fetch only this many commits of the repository's history
    #[arg(long, requires = "repository")]
    depth: Option<u32>,
    /// Also clone the repository's submodules
    #[arg(long, requires = "repository")]
    submodules: bool,
    /// The user name for a private repository [default: git]
    #[arg(long, env = "BERM_GIT_USERNAME")]
    git_username: Option<String>,
    /// The password or access token for a private repository. The Environment never gets it
    #[arg(long, env = "BERM_GIT_PASSWORD", hide_env_values = true)]
    git_password: Option<String>,
}

impl RepositoryOptions {
    fn into_request(self) -> Option<Repository> {
        let password = self
            .git_password
            .map(|password| password.trim().to_owned())
            .filter(|password| !password.is_empty());
        Some(Repository {
            url: self.repository?,
            reference: self.reference,
            commit: self.commit,
            depth: self.depth,
            submodules: self.submodules.then_some(true),
            credentials: password.map(|password| GitCredentials { username: self.git_username, password }),
        })
    }
}

#[derive(Args)]
pub struct SizeOptions {
    /// The number of CPUs [default: 1]
    #[arg(long)]
    cpus: Option<u32>,
    /// The memory, in MiB [default: 2048]
    #[arg(long)]
    memory_mib: Option<u32>,
    /// The writable disk space, in MiB. A built image fixes the size at what its build had [default: 10240]
    #[arg(long)]
    disk_mib: Option<u32>,
}

impl SizeOptions {
    pub fn wanted(&self) -> WantedResources {
        // A number that does not fit stays too large, and the API reports the allowed range.
        let saturate = |number: u32| i32::try_from(number).unwrap_or(i32::MAX);
        WantedResources {
            cpus: self.cpus.map(saturate),
            memory_mib: self.memory_mib.map(saturate),
            disk_mib: self.disk_mib.map(saturate),
        }
    }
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
async fn resolve_checkpoint(api: &Api, environment_path: &str, name: &str) -> Result<CheckpointId> {
    if let Ok(id) = name.parse() {
        return Ok(id);
    }
    let checkpoints: Vec<Checkpoint> =
        api.list(&format!("{environment_path}/checkpoints"), usize::MAX).await?;
    let found = checkpoints.into_iter().find(|checkpoint| checkpoint.name.as_deref() == Some(name));
    let found =
        found.with_context(|| format!("it has no checkpoint named {name:?}; see `berm env checkpoints`"))?;
    Ok(found.id)
}

impl CreateOptions {
    fn into_request(self) -> NewEnvironment {
        NewEnvironment {
            name: self.name,
            image: self.image,
            use_image_defaults: self.image_defaults.then_some(true),
            resources: Some(self.size.wanted()),
            labels: Some(self.label.into_iter().collect()),
            project_id: self.project,
            repository: self.repository.into_request(),
            network_policy: self.network.into_policy(),
            env: (!self.env.is_empty()).then(|| self.env.into_iter().collect()),
            user: self.user,
            ttl_seconds: self.ttl.map(i64::from),
            harness: self.harness.map(|command| Harness { command }),
        }
    }

    async fn create(self, api: &Api) -> Result<WithJson<Identified>> {
        ENVIRONMENT.require_unused_name(api, &self.name).await?;
        let pack = |folder| packing::pack_project(&ENVIRONMENT, folder, &self.filter);
        let archive = self.from.as_deref().map(pack).transpose()?;
        let request = with_explicit_null(&self.into_request(), "/repository", "ref")?;
        let queued = api.submit_job(ENVIRONMENT.root, &request).await?;
        let environment_id = queued.environment_id.context("the job names no Environment")?;
        let path = format!("{}/{environment_id}", ENVIRONMENT.root);
        let setup = async {
            let job = with_spinner("Creating", api.wait_for_job(&queued.id)).await?;
            ensure!(job.status == JobStatus::Succeeded, "{}", describe(job.raw_field("error")));
            if let Some(archive) = archive {
                copying::upload::<Untyped>(api, &format!("{path}/archive"), archive).await?;
                let checkpoints = format!("{path}/checkpoints");
                with_spinner("Saving", api.post::<Untyped>(&checkpoints, &EmptyBody {})).await?;
            }
            Ok(())
        };
        sandboxes::delete_on_failure(api, &path, setup).await?;
        let environment: WithJson<Identified> = api.get(&path).await?;
        if let Some(notice) = environment.raw_field("repository")["notice"].as_str() {
            note(&format!("berm: {notice}"));
        }
        Ok(environment)
    }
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
            Self::Diff(target) => print_diff(client, &target.resolve_id(api).await?).await?,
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
