//! `berm job`, and Ctrl-C while a job is waited for.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use berm_types::id::JobId;
use clap::Subcommand;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::api::{Api, with_query};
use super::printing::{Columns, note, working};
use super::sandboxes::{APP, ENVIRONMENT, Limit};
use super::{Client, text};
use crate::on_signal;

const COLUMNS: Columns = &[
    ("ID", "/id"),
    ("KIND", "/kind"),
    ("STATUS", "/status"),
    ("APP", "/appId"),
    ("ENVIRONMENT", "/environmentId"),
    ("CREATED", "/createdAt"),
    ("ERROR", "/error/message"),
];

#[derive(Subcommand)]
pub enum Command {
    /// List jobs
    #[command(visible_alias = "ls")]
    List {
        #[arg(long, value_parser = ["queued", "running", "succeeded", "failed", "cancelled", "interrupted"])]
        status: Option<String>,
        /// Such as `run`, `command` or `fork`
        #[arg(long)]
        kind: Option<String>,
        /// An App's name or id
        #[arg(long, conflicts_with = "env")]
        app: Option<String>,
        /// An Environment's name or id
        #[arg(long)]
        env: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show a job, with its result or error
    Show { id: JobId },
    /// Wait for a job to end, show it, and fail unless it succeeded
    Wait { id: JobId },
    /// Cancel a job that waits, or a command, Run, preview or deployment that has started
    Cancel { id: JobId },
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        match self {
            Self::List { status, kind, mut app, mut env, limit } => {
                for (name, kind) in [(&mut app, APP), (&mut env, ENVIRONMENT)] {
                    if let Some(name) = name {
                        *name = kind.id(api, name).await?;
                    }
                }
                let filters =
                    [("status", &status), ("kind", &kind), ("appId", &app), ("environmentId", &env)];
                limit
                    .table(
                        client,
                        &with_query("/v1/jobs", filters.map(|(name, value)| (name, value.as_deref()))),
                        COLUMNS,
                    )
                    .await?;
            }
            Self::Show { id } => printer.record(&api.get(&format!("/v1/jobs/{id}")).await?)?,
            Self::Wait { id } => {
                let job = working("Waiting", api.ended(&format!("/v1/jobs/{id}"))).await?;
                printer.record(&job)?;
                return Ok(u8::from(job["status"] != "succeeded").into());
            }
            Self::Cancel { id } => {
                let job = working("Cancelling", cancel(api, id.as_str())).await?;
                printer.done(&job, &format!("Its status is now {}.", text(&job["status"])))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn cancel(api: &Api, job: &str) -> Result<Value> {
    api.post(&format!("/v1/jobs/{job}/cancel"), json!({})).await
}

/// Submits a job, and returns its result. Ctrl-C cancels it.
pub async fn perform(api: &Api, message: &str, path: &str, body: Value) -> Result<Value> {
    let interrupt = Interrupt::listen()?;
    let job = interrupt.outlast(api.queue(path, body)).await?;
    let path = format!("/v1/jobs/{}", text(&job["id"]));
    let mut job = interrupt.cancelling(api, text(&job["id"]), working(message, api.ended(&path))).await?;
    match job["result"].take() {
        Value::Null => bail!("{}", super::api::described(&job["error"])),
        result => Ok(result),
    }
}

/// Listened for from before a job is submitted, so that none is left running unseen.
pub struct Interrupt(CancellationToken);

impl Interrupt {
    pub fn listen() -> Result<Self> {
        on_signal().map(Self)
    }

    /// Gives a submission a while to be answered, so that its job can be cancelled.
    pub async fn outlast(&self, submission: impl Future<Output = Result<Value>>) -> Result<Value> {
        let given_up = async {
            self.0.cancelled().await;
            tokio::time::sleep(Duration::from_secs(5)).await;
        };
        tokio::select! {
            answer = submission => answer,
            () = given_up => bail!("interrupted before berm answered; `berm job list` shows whether it took the request"),
        }
    }

    /// The first signal cancels the job, and `waiting` goes on until that has settled. A second one leaves.
    pub async fn cancelling<T>(
        &self,
        api: &Api,
        job: &str,
        waiting: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let leaving = async {
            self.0.cancelled().await;
            let again = on_signal()?;
            note("berm: cancelling; press Ctrl-C again to leave without waiting");
            again.run_until_cancelled(cancel(api, job)).await.transpose()?;
            again.cancelled().await;
            bail!("left before the end of {job}; see `berm job show {job}`")
        };
        tokio::select! {
            result = waiting => result,
            result = leaving => result,
        }
    }
}
