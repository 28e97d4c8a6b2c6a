//! `berm app`.

use std::io::{Write, stdin, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use berm_types::id::CommitId;
use clap::{Subcommand, value_parser};
use reqwest::Method;
use serde_json::{Value, json};

use super::api::{Api, encode, with_query};
use super::printing::{Columns, harmless, note, working};
use super::runs::{Script, exit_code, remark_on_input};
use super::sandboxes::{self, APP, Limit, Target};
use super::{Client, copying, jobs, packing, text};

const COLUMNS: Columns = &[
    ("NAME", "/name"),
    ("ID", "/id"),
    ("STATUS", "/sandbox_status"),
    ("CREATED", "/created_at"),
    ("URL", "/url"),
];
const COMMITS: Columns =
    &[("ID", "/id"), ("SHA", "/commit_sha"), ("CREATED", "/created_at"), ("MESSAGE", "/message")];
const SECRETS: Columns = &[("NAME", "/name"), ("UPDATED", "/updated_at")];

#[derive(Subcommand)]
pub enum Command {
    /// Make one, and print its id
    Create {
        name: String,
        /// The label of its host name [default: made from the name]
        #[arg(long)]
        slug: Option<String>,
        /// [default: `web`, or `blank` with --from]
        #[arg(long)]
        template: Option<String>,
        /// A local folder to copy into /app, less what Git ignores
        #[arg(long, value_name = "FOLDER")]
        from: Option<PathBuf>,
        #[command(flatten)]
        choice: packing::Choice,
    },
    /// List Apps
    #[command(visible_alias = "ls")]
    List(Limit),
    #[command(flatten)]
    Shared(sandboxes::Command),
    /// Run a command, print its output when it ends, and exit with its code
    Run {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        script: Script,
        /// When it is killed
        #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..=120))]
        timeout: u32,
    },
    /// Print its uncommitted changes
    Diff(Target),
    /// Commit all changes, back them up, and print the commit's id
    Commit {
        #[command(flatten)]
        target: Target,
        #[arg(long, short)]
        message: String,
    },
    /// List its commits
    Commits {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
    /// Commit any unsaved work, then go back to a commit
    Restore {
        #[command(flatten)]
        target: Target,
        /// Its id, or the start of its SHA
        commit: String,
    },
    /// Start its dev server, and print a link to it
    Preview {
        #[command(flatten)]
        target: Target,
        /// Start it again if it runs
        #[arg(long)]
        restart: bool,
    },
    /// Build a commit, put it in production, and print its address
    Deploy {
        #[command(flatten)]
        target: Target,
        /// Its id, or the start of its SHA [default: a new one, of all changes]
        commit: Option<String>,
    },
    /// Take it out of production
    Unpublish(Target),
    /// Print the last lines of its installs, builds and servers
    Logs {
        #[command(flatten)]
        target: Target,
        #[arg(long, value_parser = ["preview", "production"])]
        source: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// List the names of its Secrets
    Secrets(Target),
    /// Set a Secret to what standard input holds, less a last line break
    Secret {
        #[command(flatten)]
        target: Target,
        /// Such as `API_KEY`
        secret: String,
        /// Delete it instead
        #[arg(long)]
        delete: bool,
    },
}

async fn commit_id(api: &Api, app: &str, given: &str) -> Result<String> {
    if given.parse::<CommitId>().is_ok() {
        return Ok(given.into());
    }
    let (all, start) = (api.list(&format!("{app}/commits"), usize::MAX).await?, given.to_ascii_lowercase());
    let found: Vec<_> = all
        .iter()
        .filter(|commit| start.len() >= 4 && text(&commit["commit_sha"]).starts_with(&start))
        .collect();
    ensure!(
        found.len() == 1,
        "{given:?} is not the start, in 4 digits or more, of exactly one commit; see `berm app commits`"
    );
    Ok(text(&found[0]["id"]).into())
}

fn secret_value() -> Result<Value> {
    let given =
        std::io::read_to_string(std::io::Read::take(stdin(), 1 << 20)).context("cannot read the value")?;
    Ok(json!({ "value": given.strip_suffix("\r\n").or(given.strip_suffix('\n')).unwrap_or(&given) }))
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        let below = async |target: &Target, rest: &str| anyhow::Ok(APP.path(api, &target.name).await? + rest);
        match self {
            Self::Create { name, slug, template, from, choice } => {
                APP.require_free(api, &name).await?;
                let template = template.or(from.as_ref().map(|_| "blank".into()));
                let files = from.map(|from| packing::project(&APP, &from, &choice)).transpose()?;
                let app = api
                    .post(APP.root, json!({ "name": name, "slug": slug, "template_id": template }))
                    .await?;
                if let Some(files) = files {
                    let path = format!("{}/{}", APP.root, text(&app["id"]));
                    let fill = async {
                        copying::upload(api, &format!("{path}/archive"), files).await?;
                        working(
                            "Committing",
                            api.post(&format!("{path}/commits"), json!({ "message": "Add the first files" })),
                        )
                        .await
                    };
                    sandboxes::delete_unless(api, &path, fill).await?;
                }
                printer.field(&app, "/id")?;
            }
            Self::List(limit) => limit.table(client, APP.root, COLUMNS).await?,
            Self::Shared(command) => command.run(client, &APP).await?,
            Self::Run { target, script, timeout } => {
                let body = json!({ "command": script.text()?, "timeout_seconds": timeout });
                let command =
                    jobs::perform(api, "Running", &below(&target, "/commands").await?, body).await?;
                print_output(client, &command)?;
                remark_on_input();
                return exit_code(&command, &command["exit_code"]);
            }
            Self::Diff(target) => print_output(
                client,
                &working("Comparing", api.get(&below(&target, "/git?mode=diff").await?)).await?,
            )?,
            Self::Commit { target, message } => {
                let path = below(&target, "/commits").await?;
                printer.field(
                    &working("Committing", api.post(&path, json!({ "message": message }))).await?,
                    "/id",
                )?;
            }
            Self::Commits { target, limit } => {
                limit.table(client, &below(&target, "/commits").await?, COMMITS).await?
            }
            Self::Restore { target, commit } => {
                let path = below(&target, "").await?;
                let body = json!({ "commit_id": commit_id(api, &path, &commit).await? });
                printer
                    .done(&working("Restoring", api.post(&(path + "/restore"), body)).await?, "Restored.")?;
            }
            Self::Preview { target, restart } => {
                let path = below(&target, "/preview").await?;
                printer.field(
                    &jobs::perform(api, "Starting the server", &path, json!({ "restart": restart })).await?,
                    "/url",
                )?;
            }
            Self::Deploy { target, mut commit } => {
                let path = below(&target, "").await?;
                if let Some(given) = &mut commit {
                    *given = commit_id(api, &path, given).await?;
                }
                let mut deployment = jobs::perform(
                    api,
                    "Deploying",
                    &format!("{path}/deployments"),
                    json!({ "commit_id": commit }),
                )
                .await?;
                deployment["url"] = api.get(&path).await?["url"].clone();
                printer.field(&deployment, "/url")?;
            }
            Self::Unpublish(target) => printer
                .done(&api.post(&below(&target, "/unpublish").await?, json!({})).await?, "Unpublished.")?,
            Self::Logs { target, source, limit } => {
                let lines = limit
                    .list(
                        client,
                        &with_query(&below(&target, "/logs").await?, [("source", source.as_deref())]),
                    )
                    .await?;
                let print = |line: &Value| writeln!(stdout(), "{}", harmless(text(&line["text"])));
                printer.either(&lines.clone().into(), || Ok(lines.iter().rev().try_for_each(print)?))?;
            }
            Self::Secrets(target) => {
                printer.table(api.list(&below(&target, "/secrets").await?, usize::MAX).await?, SECRETS)?
            }
            Self::Secret { target, secret, delete } => {
                let path = below(&target, "/secrets/").await? + &encode(&secret);
                let (method, body, remark) = if delete {
                    (Method::DELETE, json!({}), "Deleted.")
                } else {
                    (Method::PUT, secret_value()?, "Set.")
                };
                printer.done(&api.change(method, &path, body).await?, remark)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print_output(Client { printer, .. }: &Client, result: &Value) -> Result<()> {
    printer.either(result, || {
        stdout().write_all(text(&result["output"]).as_bytes()).and_then(|()| stdout().flush())?;
        if result["truncated"] == true {
            note("berm: the rest of the output was not kept");
        }
        Ok(())
    })
}
