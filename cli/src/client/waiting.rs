//! Tells the user why a job has not started.

use std::time::Duration;

use berm_types::id::JobId;
use berm_types::jobs::{JobStatus, WaitingFor};
use serde::Deserialize;

use super::api::Api;
use super::printing::note;
use super::reply::{JobProgress, WithJson};

const CHECK_EVERY: Duration = Duration::from_secs(3);

/// Prints the reason each time that it changes. Never returns.
pub async fn explain<T>(api: &Api, job: &JobId) -> T {
    let mut shown = None;
    loop {
        tokio::time::sleep(CHECK_EVERY).await;
        let reason = match api.get::<WithJson<JobProgress>>(&format!("/v1/jobs/{job}")).await {
            Ok(job) if job.status == JobStatus::Queued => {
                WaitingFor::deserialize(job.raw_field("waitingFor")).ok()
            }
            // Whoever waits for the job reports any error.
            _ => return std::future::pending().await,
        };
        if let Some(reason) = reason.filter(|reason| shown != Some(*reason)) {
            note(&format!("berm: waiting, because {}", describe(reason)));
            shown = Some(reason);
        }
    }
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
