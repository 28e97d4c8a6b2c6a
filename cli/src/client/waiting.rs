//! Tells the user why a job has not started.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use berm_types::id::{AppId, EnvironmentId, JobId};
use berm_types::jobs::WaitingFor;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::api::Api;
use super::printing::note;

const CHECK_EVERY: Duration = Duration::from_secs(3);

/// What a request may have to wait for.
pub enum Subject {
    Job(JobId),
    JobsOfApp(AppId),
    JobsOfEnvironment(EnvironmentId),
    AnyRun,
}

impl Subject {
    pub fn of_path(path: &str) -> Option<Self> {
        match path.split(['/', '?']).collect::<Vec<_>>()[..] {
            ["", "v1", "jobs", id, ..] => id.parse().ok().map(Self::Job),
            ["", "api", "apps", id, ..] => id.parse().ok().map(Self::JobsOfApp),
            ["", "v1", "environments", id, ..] => id.parse().ok().map(Self::JobsOfEnvironment),
            _ => None,
        }
    }
}

/// A command prints each reason only once.
#[derive(Default)]
pub struct ShownReasons(Mutex<Vec<WaitingFor>>);

impl ShownReasons {
    /// Returns whether the reason is new.
    pub fn insert(&self, reason: WaitingFor) -> bool {
        let mut shown = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = !shown.contains(&reason);
        if is_new {
            shown.push(reason);
        }
        is_new
    }
}

/// Prints each new reason. Never returns.
pub async fn explain<T>(api: &Api, subject: Subject) -> T {
    loop {
        tokio::time::sleep(CHECK_EVERY).await;
        // Whoever waits for the job reports any error.
        let Ok(Some(job)) = find_queued_job(api, &subject).await else { continue };
        if let Ok(reason) = WaitingFor::deserialize(&job["waitingFor"])
            && api.shown_reasons.insert(reason)
        {
            note(&format!("berm: waiting, because {}", describe(reason)));
        }
    }
}

async fn find_queued_job(api: &Api, subject: &Subject) -> Result<Option<Value>> {
    let filter = match subject {
        Subject::JobsOfApp(id) => format!("appId={id}"),
        Subject::JobsOfEnvironment(id) => format!("environmentId={id}"),
        Subject::AnyRun => "kind=run".into(),
        Subject::Job(id) => {
            let job = read(api, &format!("/v1/jobs/{id}")).await?;
            if job["status"] == "queued" {
                return Ok(Some(job));
            }
            if job["kind"] != "build" {
                return Ok(None);
            }
            // A running build waits in the jobs of its steps.
            "kind=build_step".into()
        }
    };
    // The list has the newest job first. The last is at the front of the queue.
    let mut jobs = read(api, &format!("/v1/jobs?status=queued&{filter}")).await?;
    Ok(jobs.as_array_mut().and_then(Vec::pop))
}

/// Unlike [`Api::get`], this neither retries nor explains its own wait.
async fn read(api: &Api, path: &str) -> Result<Value> {
    let mut body: Value = api.request(Method::GET, path).send().await?.error_for_status()?.json().await?;
    Ok(body.get_mut("data").map(Value::take).unwrap_or_default())
}

fn describe(reason: WaitingFor) -> &'static str {
    match reason {
        WaitingFor::AccountMemory => {
            "the account's sandboxes hold all the memory of its limit; see `berm limits`"
        }
        WaitingFor::AccountCpus => {
            "the account's sandboxes hold all the CPUs of its limit; see `berm limits`"
        }
        WaitingFor::AccountBuilds => "the account runs as many builds, pulls and imports as it may at once",
        WaitingFor::FairShare => {
            "the account holds all of the fleet's memory but the part for other accounts"
        }
        WaitingFor::WorkerMemory => "no worker has enough free memory",
        WaitingFor::Worker => "no worker that can run the sandbox is up and has spare disk",
        WaitingFor::EarlierJob => "an earlier job of the sandbox has not ended",
    }
}
