//! `berm batches`: the batches that are on the server, whoever has started them.

use std::process::ExitCode;

use anyhow::Result;
use berm_types::batches::{BatchOptions, TaskSelection};
use berm_types::id::BatchId;
use clap::{Args, Subcommand};
use reqwest::Method;

use super::Client;
use super::api::{Api, with_query};
use super::printing::Columns;
use super::reply::Untyped;
use super::sandboxes::Limit;

const COLUMNS: Columns = &[
    ("ID", "/id"),
    ("NAME", "/name"),
    ("STATUS", "/status"),
    ("CREATED", "/createdAt"),
    ("TASKS", "/tasks"),
    ("ERROR", "/error/message"),
];
const TASK_COLUMNS: Columns = &[
    ("TASK", "/number"),
    ("ID", "/id"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("CHECK", "/checkExitCode"),
    ("RUN", "/runId"),
    ("TITLE", "/title"),
    ("ERROR", "/error/message"),
];

#[derive(Subcommand)]
pub enum Command {
    /// List batches
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        limit: Limit,
    },
    /// Show a batch, with the number of its tasks in each status
    Show { id: BatchId },
    /// List a batch's tasks
    Tasks {
        id: BatchId,
        #[arg(long, value_parser = ["queued", "running", "passed", "failed", "cancelled", "interrupted", "error"])]
        status: Option<String>,
    },
    /// Start no further tasks of a batch. Those that have started go on
    Pause { id: BatchId },
    /// Go on with a paused batch
    Resume { id: BatchId },
    /// Cancel the tasks with these numbers, or else all queued and running tasks
    Cancel(Selection),
    /// Run the tasks with these numbers again, or else all tasks that did not pass
    Retry(Selection),
    /// Delete a batch with its results and its checkpoint. Running tasks are ended, and kept forks stay
    #[command(visible_alias = "rm")]
    Delete { id: BatchId },
}

#[derive(Args)]
pub struct Selection {
    id: BatchId,
    tasks: Vec<i32>,
}

impl Selection {
    async fn post(self, api: &Api, action: &str) -> Result<Untyped> {
        let tasks = Some(self.tasks).filter(|tasks| !tasks.is_empty());
        api.post(&format!("{}/{action}", path_of(&self.id)), &TaskSelection { tasks }).await
    }
}

pub fn path_of(id: &BatchId) -> String {
    format!("/v1/batches/{id}")
}

pub async fn set_paused(api: &Api, id: &BatchId, paused: bool) -> Result<Untyped> {
    let options = BatchOptions { paused: Some(paused), ..BatchOptions::default() };
    api.mutate(Method::PATCH, &path_of(id), &options).await
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        match self {
            Self::List { limit } => limit.print_table(client, "/v1/batches", COLUMNS).await?,
            Self::Show { id } => printer.record(&api.get::<Untyped>(&path_of(&id)).await?)?,
            Self::Tasks { id, status } => {
                let path = with_query(&format!("{}/tasks", path_of(&id)), [("status", status.as_deref())]);
                printer.table(&api.list::<Untyped>(&path, usize::MAX).await?, TASK_COLUMNS)?
            }
            Self::Pause { id } => printer.confirm(&set_paused(api, &id, true).await?, "Paused.")?,
            Self::Resume { id } => printer.confirm(&set_paused(api, &id, false).await?, "Resumed.")?,
            Self::Cancel(tasks) => printer.confirm(&tasks.post(api, "cancel").await?, "Cancelled.")?,
            Self::Retry(tasks) => printer.confirm(&tasks.post(api, "retry").await?, "Queued again.")?,
            Self::Delete { id } => {
                printer.confirm(&api.delete::<Untyped>(&path_of(&id)).await?, "Deleted.")?
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
