//! `berm job`, and running a request as a job.

use std::process::ExitCode;

use anyhow::{Result, bail};
use berm_types::id::JobId;
use berm_types::jobs::JobStatus;
use clap::Subcommand;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Client;
use super::api::{Api, EmptyBody, with_query};
use super::errors::describe;
use super::interrupt::InterruptHandler;
use super::printing::{Columns, with_spinner};
use super::reply::{JobProgress, Untyped, WithJson};
use super::sandboxes::{APP, ENVIRONMENT, Limit};

const COLUMNS: Columns = &[
    ("ID", "/id"),
    ("KIND", "/kind"),
    ("STATUS", "/status"),
    ("WAITING FOR", "/waitingFor"),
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
        /// List only the jobs of this kind, such as `run`, `command` or `fork`
        #[arg(long)]
        kind: Option<String>,
        /// List only the jobs of the App with this name or id
        #[arg(long, conflicts_with = "env")]
        app: Option<String>,
        /// List only the jobs of the Environment with this name or id
        #[arg(long)]
        env: Option<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Show a job, with its result or error
    Show { id: JobId },
    /// Wait for a job to end, and show the job. Exits with an error unless the job succeeded
    Wait { id: JobId },
    /// Cancel a queued job, or a running command, Run, preview, deployment, build, image pull or image import
    Cancel { id: JobId },
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        match self {
            Self::List { status, kind, app, env, limit } => {
                let app_id = match app {
                    Some(name) => Some(APP.resolve_id(api, &name).await?),
                    None => None,
                };
                let environment_id = match env {
                    Some(name) => Some(ENVIRONMENT.resolve_id(api, &name).await?),
                    None => None,
                };
                let filters = [
                    ("status", status.as_deref()),
                    ("kind", kind.as_deref()),
                    ("appId", app_id.as_deref()),
                    ("environmentId", environment_id.as_deref()),
                ];
                limit.print_table(client, &with_query("/v1/jobs", filters), COLUMNS).await?;
            }
            Self::Show { id } => {
                let job: Untyped = api.get(&format!("/v1/jobs/{id}")).await?;
                printer.record(&job)?;
            }
            Self::Wait { id } => {
                let job = with_spinner("Waiting", api.wait_for_job(&id)).await?;
                printer.record(&job)?;
                if job.status != JobStatus::Succeeded {
                    return Ok(ExitCode::FAILURE);
                }
            }
            Self::Cancel { id } => {
                let job = with_spinner("Cancelling", cancel(api, &id)).await?;
                printer.confirm(&job, &format!("Its status is now {}.", job.status))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub async fn cancel(api: &Api, job: &JobId) -> Result<WithJson<JobProgress>> {
    api.post(&format!("/v1/jobs/{job}/cancel"), &EmptyBody {}).await
}

/// Posts `request` as a job, shows `message` while the job runs, and returns the job's result. Ctrl-C
/// cancels the job.
pub async fn run_as_job<T: DeserializeOwned>(
    api: &Api,
    message: &str,
    path: &str,
    request: &impl Serialize,
) -> Result<T> {
    let interrupts = InterruptHandler::install()?;
    let queued = interrupts.submit(api.submit_job(path, request)).await?;
    let completion = with_spinner(message, api.wait_for_job(&queued.id));
    let finished = interrupts.wait_or_cancel(api, &queued.id, completion).await?;
    let result = finished.raw_field("result");
    if result.is_null() {
        bail!("{}", describe(finished.raw_field("error")));
    }
    api.decode(result.clone())
}
