//! What Apps and Environments share: being found by name, and the commands that both have.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use berm_types::id::{AppId, EnvironmentId};
use clap::{Args, Subcommand, value_parser};
use reqwest::Method;
use serde_json::{Value, json};

use super::api::{Api, Unanswered, with_query};
use super::packing::Choice;
use super::printing::{Columns, harmless, note, working};
use super::{Client, copying, text};

pub struct Kind {
    pub root: &'static str,
    noun: &'static str,
    command: &'static str,
    /// The working folder.
    pub folder: &'static str,
    pub reserves_names: bool,
    is_id: fn(&str) -> bool,
    events: Columns,
}

pub const APP: Kind = Kind {
    root: "/api/apps",
    noun: "App",
    command: "app",
    folder: "/app",
    reserves_names: true,
    is_id: |text| text.parse::<AppId>().is_ok(),
    events: &[("TIME", "/created_at"), ("EVENT", "/kind"), ("REASON", "/reason"), ("MESSAGE", "/message")],
};

pub const ENVIRONMENT: Kind = Kind {
    root: "/v1/environments",
    noun: "Environment",
    command: "env",
    folder: "/workspace",
    reserves_names: false,
    is_id: |text| text.parse::<EnvironmentId>().is_ok(),
    events: &[("TIME", "/createdAt"), ("EVENT", "/kind"), ("REASON", "/reason"), ("MESSAGE", "/message")],
};

impl Kind {
    async fn named(&self, api: &Api, name: &str) -> Result<Vec<Value>> {
        ensure!(!name.is_empty(), "the {}'s name is empty", self.noun);
        api.list(&with_query(self.root, [("name", Some(name))]), 10).await
    }

    /// The id of what `name` is the id or the name of. An App's slug will do too.
    pub async fn id(&self, api: &Api, name: &str) -> Result<String> {
        if (self.is_id)(name) {
            return Ok(name.into());
        }
        let found = self.named(api, name).await?;
        match &*found.iter().map(|it| text(&it["id"])).collect::<Vec<_>>() {
            [id] => Ok(id.to_string()),
            [] => bail!("no {} is named {name:?}; see `berm {} list`", self.noun, self.command),
            ids => bail!("several {}s are named {name:?}, so give an id: {}", self.noun, ids.join(", ")),
        }
    }

    pub async fn path(&self, api: &Api, name: &str) -> Result<String> {
        Ok(format!("{}/{}", self.root, self.id(api, name).await?))
    }

    /// The API takes a name twice, but neither could then be found by it. With a key, it may be the
    /// command's own earlier try that has it.
    pub async fn require_free(&self, api: &Api, name: &str) -> Result<()> {
        let Some(other) = self.named(api, name).await?.pop() else { return Ok(()) };
        let taken = format!("the {} {} already goes by {name:?}", self.noun, text(&other["id"]));
        ensure!(api.is_key_given, taken);
        note(&format!("berm: {taken}; unless this key made it, there will be two"));
        Ok(())
    }
}

/// Deletes a new sandbox that could not be filled, as it would only keep its name from the next try. If
/// berm is out of reach, a try with `--key` goes on with it. Such a try may find it in use, and deletes nothing.
pub async fn delete_unless<T>(api: &Api, path: &str, filling: impl Future<Output = Result<T>>) -> Result<T> {
    let result = filling.await;
    if !api.is_key_given && result.as_ref().is_err_and(|error| !error.is::<Unanswered>()) {
        api.change(Method::DELETE, path, json!({})).await.ok();
    }
    result
}

#[derive(Args)]
pub struct Target {
    /// Its name or id
    pub name: String,
}

#[derive(Args)]
pub struct Limit {
    /// How many to list, newest first
    #[arg(long, short = 'n', default_value_t = 50, value_parser = value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
}

impl Limit {
    pub async fn list(&self, client: &Client, path: &str) -> Result<Vec<Value>> {
        client.api.list(path, self.limit as usize).await
    }

    pub async fn table(&self, client: &Client, path: &str, columns: Columns) -> Result<()> {
        client.printer.table(self.list(client, path).await?, columns)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show all its fields
    Show(Target),
    /// Start its sandbox, as any use of it does
    Start(Target),
    /// End its processes, save it and stop its sandbox
    Stop(Target),
    /// Delete some, with all their files and history
    #[command(visible_alias = "rm")]
    Delete {
        /// Their names or ids
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// List or search its files, less those that Git ignores
    Files {
        #[command(flatten)]
        target: Target,
        /// Only paths like this, with `*`, `**`, `?`, `[…]` and `{a,b}`
        #[arg(long)]
        glob: Option<String>,
        /// Print the lines that match this expression, up to 20 of each file
        #[arg(long, allow_hyphen_values = true)]
        search: Option<String>,
    },
    /// Copy a file in, or merge in what a folder holds, less .git and what Git ignores
    Push {
        #[command(flatten)]
        target: Target,
        local: PathBuf,
        /// Relative to the working folder. With a `/` at its end, a file goes into it under its own name
        #[arg(default_value = ".")]
        remote: String,
        #[command(flatten)]
        choice: Choice,
    },
    /// Copy a file out, or merge out what a folder holds, less .git
    Pull {
        #[command(flatten)]
        target: Target,
        /// Relative to the working folder, which is `.`
        remote: String,
        /// `-` prints a file [default: the same name, here]
        local: Option<PathBuf>,
    },
    /// List what happened to its sandbox, and why
    Events {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client, kind: &Kind) -> Result<()> {
        let below =
            async |target: &Target, rest: &str| anyhow::Ok(kind.path(api, &target.name).await? + rest);
        match self {
            Self::Show(target) => printer.record(&api.get(&below(&target, "").await?).await?),
            Self::Start(target) => printer.done(
                &working("Starting", api.post(&below(&target, "/start").await?, json!({}))).await?,
                "Started.",
            ),
            Self::Stop(target) => printer.done(
                &working("Saving", api.post(&below(&target, "/stop").await?, json!({}))).await?,
                "Saved and stopped.",
            ),
            Self::Delete { names } => {
                // All are found first, so that a mistyped one deletes nothing.
                let (mut paths, mut deleted) = (std::collections::BTreeSet::new(), Vec::new());
                for name in &names {
                    paths.insert(kind.path(api, name).await?);
                }
                for path in &paths {
                    deleted.push(working("Deleting", api.change(Method::DELETE, path, json!({}))).await?);
                }
                printer.done(&deleted.into(), &format!("Deleted {}.", names.join(", ")))
            }
            Self::Files { target, glob, search } => {
                let path = with_query(
                    &below(&target, "/files").await?,
                    [("glob", glob.as_deref()), ("pattern", search.as_deref())],
                );
                let files = working("Listing", api.list(&path, usize::MAX)).await?;
                printer.either(&files.clone().into(), || files.iter().try_for_each(print_file))
            }
            Self::Push { target, local, remote, choice } => {
                copying::push(
                    client,
                    kind,
                    &below(&target, "").await?,
                    &local,
                    copying::relative(kind, &remote)?,
                    &choice,
                )
                .await
            }
            Self::Pull { target, remote, local } => {
                copying::pull(client, &below(&target, "").await?, &copying::relative(kind, &remote)?, local)
                    .await
            }
            Self::Events { target, limit } => {
                limit.table(client, &below(&target, "/events").await?, kind.events).await
            }
        }
    }
}

fn print_file(file: &Value) -> Result<()> {
    let path = harmless(text(&file["path"]));
    let line = |found: &Value| {
        writeln!(
            stdout(),
            "{path}:{}:{}",
            found["line"],
            harmless(&text(&found["text"]).replace('\t', "    "))
        )
    };
    Ok(match file["matches"].as_array() {
        Some(matches) => matches.iter().try_for_each(line),
        None => writeln!(stdout(), "{path}"),
    }?)
}
