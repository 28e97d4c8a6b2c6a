//! What Apps and Environments share: lookup by name, and the subcommands that both have.

use std::collections::BTreeSet;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use berm_types::files::ListedAppFile;
use berm_types::id::{AppId, EnvironmentId};
use clap::{Args, Subcommand, value_parser};
use serde::de::DeserializeOwned;

use super::Client;
use super::api::{Api, EmptyBody, with_query};
use super::copying::{self, RemotePath};
use super::errors::NoResponse;
use super::packing::FileFilter;
use super::printing::{Columns, escape_controls, note, with_spinner};
use super::reply::{Identified, Untyped, WithJson};

/// The differences between an App and an Environment that the shared subcommands must know.
pub struct Kind {
    /// The route of the collection.
    pub root: &'static str,
    /// The name in messages.
    noun: &'static str,
    /// The word after `berm`.
    command: &'static str,
    pub working_folder: &'static str,
    /// Whether the API rejects certain file names, such as `.git`.
    pub reserves_names: bool,
    /// Whether the file routes reach beyond the working folder.
    pub takes_absolute_paths: bool,
    is_id: fn(&str) -> bool,
    event_columns: Columns,
}

pub const APP: Kind = Kind {
    root: "/api/apps",
    noun: "App",
    command: "app",
    working_folder: "/app",
    reserves_names: true,
    takes_absolute_paths: false,
    is_id: |text| text.parse::<AppId>().is_ok(),
    event_columns: &[
        ("TIME", "/created_at"),
        ("EVENT", "/kind"),
        ("REASON", "/reason"),
        ("MESSAGE", "/message"),
    ],
};

pub const ENVIRONMENT: Kind = Kind {
    root: "/v1/environments",
    noun: "Environment",
    command: "env",
    working_folder: "/workspace",
    reserves_names: false,
    takes_absolute_paths: true,
    is_id: |text| text.parse::<EnvironmentId>().is_ok(),
    event_columns: &[
        ("TIME", "/createdAt"),
        ("EVENT", "/kind"),
        ("REASON", "/reason"),
        ("MESSAGE", "/message"),
    ],
};

impl Kind {
    pub async fn ids_with_name(&self, api: &Api, name: &str) -> Result<Vec<String>> {
        ensure!(!name.is_empty(), "the {}'s name is empty", self.noun);
        let found: Vec<Identified> = api.list(&with_query(self.root, [("name", Some(name))]), 10).await?;
        Ok(found.into_iter().map(|sandbox| sandbox.id).collect())
    }

    /// Turns an id, a name or an App's slug into an id.
    pub async fn resolve_id(&self, api: &Api, name: &str) -> Result<String> {
        if (self.is_id)(name) {
            return Ok(name.into());
        }
        match self.ids_with_name(api, name).await?.as_slice() {
            [id] => Ok(id.clone()),
            [] => bail!("no {} is named {name:?}; see `berm {} list`", self.noun, self.command),
            ids => bail!("several {}s are named {name:?}, so give an id: {}", self.noun, ids.join(", ")),
        }
    }

    /// Like [`Self::resolve_id`], but returns the route of the App or Environment.
    pub async fn resolve_path(&self, api: &Api, name: &str) -> Result<String> {
        Ok(format!("{}/{}", self.root, self.resolve_id(api, name).await?))
    }

    /// The API allows duplicate names, but a duplicate makes lookup by name ambiguous. With `--key` this
    /// only warns, because an earlier try of the same command may have taken the name.
    pub async fn require_unused_name(&self, api: &Api, name: &str) -> Result<()> {
        let Some(other_id) = self.ids_with_name(api, name).await?.pop() else { return Ok(()) };
        let taken = format!("the {} {other_id} already has the name {name:?}", self.noun);
        ensure!(api.is_key_given, taken);
        note(&format!("berm: {taken}; unless this key made it, there will be two"));
        Ok(())
    }
}

/// Awaits the `setup` of a new sandbox, and deletes the sandbox if that fails, to free its name for the
/// next try. Nothing is deleted in two cases:
///
/// - The API is unreachable. The user can resume the setup with `--key`.
/// - `--key` was given. The sandbox may come from an earlier try, and be in use.
pub async fn delete_on_failure(api: &Api, path: &str, setup: impl Future<Output = Result<()>>) -> Result<()> {
    let result = setup.await;
    if !api.is_key_given && result.as_ref().is_err_and(|error| !error.is::<NoResponse>()) {
        api.delete::<Untyped>(path).await.ok();
    }
    result
}

#[derive(Args)]
pub struct Target {
    /// The name or id of the sandbox
    pub name: String,
}

#[derive(Args)]
pub struct Limit {
    /// The maximum number of items to list. The newest items are chosen
    #[arg(long, short = 'n', default_value_t = 50, value_parser = value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
}

impl Limit {
    pub async fn list<T: DeserializeOwned>(&self, api: &Api, path: &str) -> Result<Vec<T>> {
        api.list(path, self.limit as usize).await
    }

    pub async fn print_table(&self, client: &Client, path: &str, columns: Columns) -> Result<()> {
        let rows: Vec<Untyped> = self.list(&client.api, path).await?;
        client.printer.table(&rows, columns)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show all the fields of a sandbox
    Show(Target),
    /// Start a sandbox. A sandbox also starts automatically when you use it
    Start(Target),
    /// End a sandbox's processes, save its files, and stop the sandbox
    Stop(Target),
    /// Delete sandboxes, with all their files and history
    #[command(visible_alias = "rm")]
    Delete {
        /// The names or ids of the sandboxes
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// List or search a sandbox's files, except those that Git ignores
    Files {
        #[command(flatten)]
        target: Target,
        /// Include only the paths that match this glob. Supports `*`, `**`, `?`, `[…]` and `{a,b}`
        #[arg(long)]
        glob: Option<String>,
        /// Print the lines that match this regular expression, up to 20 lines per file
        #[arg(long, allow_hyphen_values = true)]
        search: Option<String>,
    },
    /// Copy a file into a sandbox, or merge a folder's contents into the destination. A folder is copied
    /// without .git and the files that Git ignores
    Push {
        #[command(flatten)]
        target: Target,
        local: PathBuf,
        /// The destination, relative to the working folder, or in an Environment also absolute. If the
        /// destination ends in `/`, a file is copied into that folder and keeps its name
        #[arg(default_value = ".")]
        remote: String,
        #[command(flatten)]
        filter: FileFilter,
    },
    /// Copy a file out of a sandbox, or merge a folder's contents into a local folder. A folder is copied
    /// without .git
    Pull {
        #[command(flatten)]
        target: Target,
        /// The file or folder to copy, relative to the working folder, or in an Environment also absolute. `.`
        /// is the whole working folder
        remote: String,
        /// The local destination, or `-` to print a file [default: the same name, in the current folder]
        local: Option<PathBuf>,
    },
    /// List what happened to a sandbox, and why
    Events {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        limit: Limit,
    },
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client, kind: &Kind) -> Result<()> {
        let path_of = async |target: &Target| kind.resolve_path(api, &target.name).await;
        match self {
            Self::Show(target) => {
                let sandbox: Untyped = api.get(&path_of(&target).await?).await?;
                printer.record(&sandbox)
            }
            Self::Start(target) => {
                let path = path_of(&target).await? + "/start";
                let sandbox: Untyped = with_spinner("Starting", api.post(&path, &EmptyBody {})).await?;
                printer.confirm(&sandbox, "Started.")
            }
            Self::Stop(target) => {
                let path = path_of(&target).await? + "/stop";
                let sandbox: Untyped = with_spinner("Saving", api.post(&path, &EmptyBody {})).await?;
                printer.confirm(&sandbox, "Saved and stopped.")
            }
            Self::Delete { names } => {
                // Resolve every name first, so that one mistyped name prevents all deletions.
                let mut paths = BTreeSet::new();
                for name in &names {
                    paths.insert(kind.resolve_path(api, name).await?);
                }
                let mut replies: Vec<Untyped> = Vec::new();
                for path in &paths {
                    replies.push(with_spinner("Deleting", api.delete(path)).await?);
                }
                printer.confirm(&replies, &format!("Deleted {}.", names.join(", ")))
            }
            Self::Files { target, glob, search } => {
                let filters = [("glob", glob.as_deref()), ("pattern", search.as_deref())];
                let path = with_query(&(path_of(&target).await? + "/files"), filters);
                // An Environment's files differ from an App's only in the spelling of `match_count`.
                let files: Vec<WithJson<ListedAppFile>> =
                    with_spinner("Listing", api.list(&path, usize::MAX)).await?;
                printer.json_or(&files, || files.iter().try_for_each(|file| print_listed_file(file)))
            }
            Self::Push { target, local, remote, filter } => {
                let path = path_of(&target).await?;
                let remote = RemotePath::resolve(api, kind, &path, &remote).await?;
                copying::push(client, kind, &path, &local, remote, &filter).await
            }
            Self::Pull { target, remote, local } => {
                let path = path_of(&target).await?;
                let remote = RemotePath::resolve(api, kind, &path, &remote).await?;
                copying::pull(client, &path, &remote, local).await
            }
            Self::Events { target, limit } => {
                let path = path_of(&target).await? + "/events";
                limit.print_table(client, &path, kind.event_columns).await
            }
        }
    }
}

/// Prints the file's path, or in a search each matching line, as `grep -n` does.
fn print_listed_file(file: &ListedAppFile) -> Result<()> {
    let path = escape_controls(&file.path);
    if file.matches.is_empty() {
        writeln!(stdout(), "{path}")?;
    }
    for found in &file.matches {
        let text = escape_controls(&found.text.replace('\t', "    "));
        writeln!(stdout(), "{path}:{}:{text}", found.line)?;
    }
    Ok(())
}
