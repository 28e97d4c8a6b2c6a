//! `berm app`.

use std::io::{Read, Write, stdin, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use berm_types::apps::{
    self, App, Commit, GitOutput, LogLine, NewApp, NewCommand, NewCommit, NewDeployment, NewPreview, Preview,
    Restore, SecretValue,
};
use berm_types::id::CommitId;
use clap::{Subcommand, value_parser};
use serde::Serialize;

use super::api::{Api, EmptyBody, url_encode, with_query};
use super::jobs::run_as_job;
use super::packing::{self, FileFilter};
use super::printing::{Columns, escape_controls, note, with_spinner};
use super::reply::{Untyped, WithJson};
use super::runs::{self, Script};
use super::sandboxes::{self, APP, Limit, Target};
use super::{Client, copying};

const MIN_SHA_PREFIX: usize = 4;
/// More than the API accepts, so that the API rejects a value that is too long.
const MAX_SECRET_INPUT_BYTES: u64 = 1 << 20;

const COLUMNS: Columns = &[
    ("NAME", "/name"),
    ("ID", "/id"),
    ("STATUS", "/sandbox_status"),
    ("CREATED", "/created_at"),
    ("URL", "/url"),
];
const COMMIT_COLUMNS: Columns =
    &[("ID", "/id"), ("SHA", "/commit_sha"), ("CREATED", "/created_at"), ("MESSAGE", "/message")];
const SECRET_COLUMNS: Columns = &[("NAME", "/name"), ("UPDATED", "/updated_at")];

#[derive(Subcommand)]
pub enum Command {
    /// Create an App, and print its id
    Create {
        name: String,
        /// The App's part of its host name [default: derived from the name]
        #[arg(long)]
        slug: Option<String>,
        /// The template that the App starts from [default: `web`, or `blank` with --from]
        #[arg(long)]
        template: Option<String>,
        /// The name of the image that the App and its deployments run on. It must have Bash and Git
        #[arg(long)]
        image: Option<String>,
        /// A local folder to copy into /app, except for the files that Git ignores
        #[arg(long, value_name = "FOLDER")]
        from: Option<PathBuf>,
        #[command(flatten)]
        filter: FileFilter,
    },
    /// List Apps
    #[command(visible_alias = "ls")]
    List(Limit),
    #[command(flatten)]
    Shared(sandboxes::Command),
    /// Run a command in an App, print the output when the command ends, and exit with its exit code
    Run {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        script: Script,
        /// Kill the command after this many seconds
        #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..=120))]
        timeout: u32,
    },
    /// Print an App's uncommitted changes
    Diff(Target),
    /// Commit all changes, back them up, and print the commit's id
    Commit {
        #[command(flatten)]
        target: Target,
        #[arg(long, short)]
        message: String,
    },
    /// List an App's commits
    Commits {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
    /// Commit any unsaved work, then restore the App's files to a commit
    Restore {
        #[command(flatten)]
        target: Target,
        /// The commit's id, or the start of its SHA
        commit: String,
    },
    /// Start an App's dev server, and print a link to the preview
    Preview {
        #[command(flatten)]
        target: Target,
        /// Restart the dev server if it is already running
        #[arg(long)]
        restart: bool,
    },
    /// Build a commit, deploy it to production, and print the production URL
    Deploy {
        #[command(flatten)]
        target: Target,
        /// The commit's id, or the start of its SHA [default: a new commit of all changes]
        commit: Option<String>,
    },
    /// Take an App out of production
    Unpublish(Target),
    /// Print the latest output of an App's installs, builds and servers
    Logs {
        #[command(flatten)]
        target: Target,
        #[arg(long, value_parser = ["preview", "production"])]
        source: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// List the names of an App's Secrets
    Secrets(Target),
    /// Set a Secret to the value read from standard input. One trailing line break is removed
    Secret {
        #[command(flatten)]
        target: Target,
        /// The Secret's name, such as `API_KEY`
        secret: String,
        /// Delete the Secret instead of setting it
        #[arg(long)]
        delete: bool,
    },
}

/// What `berm app deploy --json` prints.
#[derive(Serialize)]
struct DeploymentWithUrl {
    #[serde(flatten)]
    deployment: Untyped,
    url: String,
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        let path_of = async |target: &Target| APP.resolve_path(api, &target.name).await;
        match self {
            Self::Create { name, slug, template, image, from, filter } => {
                let template_id = template.or(from.as_ref().map(|_| "blank".into()));
                let app = create(api, NewApp { name, slug, template_id, image }, from, &filter).await?;
                printer.summary(&app, app.id.as_str())?;
            }
            Self::List(limit) => limit.print_table(client, APP.root, COLUMNS).await?,
            Self::Shared(command) => command.run(client, &APP).await?,
            Self::Run { target, script, timeout } => {
                let request = NewCommand { command: script.text()?, timeout_seconds: Some(timeout.into()) };
                let path = path_of(&target).await? + "/commands";
                let command: WithJson<apps::Command> = run_as_job(api, "Running", &path, &request).await?;
                printer.json_or(&command, || print_output(&command.output, command.truncated))?;
                runs::warn_if_input_is_unread("`push` it as a file first");
                return runs::exit_code(command.status, command.exit_code, command.error.as_ref());
            }
            Self::Diff(target) => {
                let path = path_of(&target).await? + "/git?mode=diff";
                let diff: WithJson<GitOutput> = with_spinner("Comparing", api.get(&path)).await?;
                printer.json_or(&diff, || print_output(&diff.output, diff.truncated))?;
            }
            Self::Commit { target, message } => {
                let commit = commit(api, &path_of(&target).await?, message).await?;
                printer.summary(&commit, commit.id.as_str())?;
            }
            Self::Commits { target, limit } => {
                let path = path_of(&target).await? + "/commits";
                limit.print_table(client, &path, COMMIT_COLUMNS).await?;
            }
            Self::Restore { target, commit } => {
                let app_path = path_of(&target).await?;
                let request = Restore { commit_id: resolve_commit(api, &app_path, &commit).await?.into() };
                let path = app_path + "/restore";
                let app: Untyped = with_spinner("Restoring", api.post(&path, &request)).await?;
                printer.confirm(&app, "Restored.")?;
            }
            Self::Preview { target, restart } => {
                let path = path_of(&target).await? + "/preview";
                let request = NewPreview { restart: Some(restart) };
                let preview: WithJson<Preview> =
                    run_as_job(api, "Starting the server", &path, &request).await?;
                printer.summary(&preview, &preview.url)?;
            }
            Self::Deploy { target, commit } => {
                let deployed = deploy(api, &path_of(&target).await?, commit).await?;
                printer.summary(&deployed, &deployed.url)?;
            }
            Self::Unpublish(target) => {
                let path = path_of(&target).await? + "/unpublish";
                let app: Untyped = api.post(&path, &EmptyBody {}).await?;
                printer.confirm(&app, "Unpublished.")?;
            }
            Self::Logs { target, source, limit } => {
                let path = with_query(&(path_of(&target).await? + "/logs"), [("source", source.as_deref())]);
                let newest_first: Vec<WithJson<LogLine>> = limit.list(api, &path).await?;
                printer.json_or(&newest_first, || {
                    for line in newest_first.iter().rev() {
                        writeln!(stdout(), "{}", escape_controls(&line.text))?;
                    }
                    Ok(())
                })?;
            }
            Self::Secrets(target) => {
                let path = path_of(&target).await? + "/secrets";
                let secrets: Vec<Untyped> = api.list(&path, usize::MAX).await?;
                printer.table(&secrets, SECRET_COLUMNS)?;
            }
            Self::Secret { target, secret, delete } => {
                let path = format!("{}/secrets/{}", path_of(&target).await?, url_encode(&secret));
                if delete {
                    let reply: Untyped = api.delete(&path).await?;
                    printer.confirm(&reply, "Deleted.")?;
                } else {
                    let reply: Untyped = api.put(&path, &read_secret_value()?).await?;
                    printer.confirm(&reply, "Set.")?;
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Creates an App. With `from`, also uploads that folder and commits its files.
async fn create(
    api: &Api,
    request: NewApp,
    from: Option<PathBuf>,
    filter: &FileFilter,
) -> Result<WithJson<App>> {
    APP.require_unused_name(api, &request.name).await?;
    let archive = from.map(|folder| packing::pack_project(&APP, &folder, filter)).transpose()?;
    let app: WithJson<App> = api.post(APP.root, &request).await?;
    if let Some(archive) = archive {
        let app_path = format!("{}/{}", APP.root, app.id);
        let setup = async {
            copying::upload::<Untyped>(api, &format!("{app_path}/archive"), archive).await?;
            commit(api, &app_path, "Add the first files".into()).await?;
            Ok(())
        };
        sandboxes::delete_on_failure(api, &app_path, setup).await?;
    }
    Ok(app)
}

async fn commit(api: &Api, app_path: &str, message: String) -> Result<WithJson<Commit>> {
    with_spinner("Committing", api.post(&format!("{app_path}/commits"), &NewCommit { message })).await
}

async fn deploy(api: &Api, app_path: &str, commit: Option<String>) -> Result<DeploymentWithUrl> {
    let commit_id = match commit {
        Some(given) => Some(resolve_commit(api, app_path, &given).await?.into()),
        None => None,
    };
    let path = format!("{app_path}/deployments");
    let deployment = run_as_job(api, "Deploying", &path, &NewDeployment { commit_id }).await?;
    let app: App = api.get(app_path).await?;
    Ok(DeploymentWithUrl { deployment, url: app.url })
}

/// Turns a commit's id, or a prefix of its SHA, into the id.
async fn resolve_commit(api: &Api, app_path: &str, given: &str) -> Result<CommitId> {
    if let Ok(id) = given.parse() {
        return Ok(id);
    }
    let prefix = given.to_ascii_lowercase();
    let mut commits: Vec<Commit> = api.list(&format!("{app_path}/commits"), usize::MAX).await?;
    commits.retain(|commit| commit.commit_sha.starts_with(&prefix));
    match commits.as_slice() {
        [commit] if prefix.len() >= MIN_SHA_PREFIX => Ok(commit.id.clone()),
        _ => bail!(
            "{given:?} is not the start, in 4 digits or more, of exactly one commit; see `berm app commits`"
        ),
    }
}

/// Reads standard input, without one trailing line break.
fn read_secret_value() -> Result<SecretValue> {
    let input =
        std::io::read_to_string(stdin().take(MAX_SECRET_INPUT_BYTES)).context("cannot read the value")?;
    let value = input.strip_suffix("\r\n").or(input.strip_suffix('\n')).unwrap_or(&input);
    Ok(SecretValue { value: value.into() })
}

fn print_output(output: &str, is_truncated: bool) -> Result<()> {
    stdout().write_all(output.as_bytes())?;
    stdout().flush()?;
    if is_truncated {
        note("berm: the rest of the output was not kept");
    }
    Ok(())
}
