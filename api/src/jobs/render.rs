//! Turns a job's stored outcome into the HTTP status and body that `/v1` and `/api` return.

use std::collections::HashMap;

use anyhow::{Context, Result};
use axum::http::StatusCode;
use berm_core::environments::{processes, runs};
use berm_core::workflows::outcome::Outcome;
use berm_core::workflows::reports::{self, JobReport};
use berm_types::envelopes::Data;
use berm_types::id::{EnvironmentId, JobId};
use berm_types::jobs::{Job, JobKind, JobStatus, WaitingFor};
use berm_types::processes::Process;
use berm_types::runs::Run;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::http::auth::Caller;
use crate::link_tokens;

pub async fn job(caller: &Caller, report: JobReport) -> Result<Job> {
    jobs(caller, vec![report]).await?.pop().context("the job was not rendered")
}

pub async fn jobs(caller: &Caller, reports: Vec<JobReport>) -> Result<Vec<Job>> {
    let records = Records::of(caller, &reports).await?;
    reports.into_iter().map(|report| render(caller, report, &records)).collect()
}

/// What the rows of some jobs do not hold: their Runs, their processes, and why they wait.
#[derive(Default)]
struct Records {
    runs: Vec<Run>,
    processes: Vec<Process>,
    waiting_for: HashMap<JobId, WaitingFor>,
}

impl Records {
    async fn of(caller: &Caller, reports: &[JobReport]) -> Result<Self> {
        let mut run_ids = Vec::new();
        let mut process_ids = Vec::new();
        let mut queued_ids = Vec::new();
        for report in reports {
            match &report.outcome {
                Some(Outcome::Run(id)) => run_ids.push(id.to_string()),
                Some(Outcome::Process(id)) => process_ids.push(id.to_string()),
                None if report.status == JobStatus::Queued => queued_ids.push(report.id.to_string()),
                _ => {}
            }
        }
        let mut records = Self::default();
        if !run_ids.is_empty() {
            records.runs = runs::with_ids(&caller.api.pool, &run_ids).await?;
        }
        if !process_ids.is_empty() {
            records.processes = processes::with_ids(&caller.api.pool, &process_ids).await?;
        }
        if !queued_ids.is_empty() {
            let builds_at_once = caller.api.settings.builds_per_account;
            records.waiting_for =
                reports::reasons_for_waiting(&caller.api.pool, &queued_ids, builds_at_once).await?;
        }
        Ok(records)
    }
}

fn render(caller: &Caller, report: JobReport, records: &Records) -> Result<Job> {
    // An image's name can look like an id.
    let is_of_sandbox = report.kind.has_sandbox();
    Ok(Job {
        http_status: http_status(&report).map(i32::from),
        result: body(caller, &report, records)?,
        app_id: report.owner_id.parse().ok().filter(|_| is_of_sandbox),
        environment_id: report.owner_id.parse().ok().filter(|_| is_of_sandbox),
        waiting_for: records.waiting_for.get(&report.id).copied(),
        id: report.id,
        run_id: report.run_id,
        kind: report.kind,
        status: report.status,
        worker_id: report.worker_id,
        attempts: report.attempts,
        error: report.error,
        created_at: report.created_at,
        started_at: report.started_at,
        finished_at: report.finished_at,
    })
}

fn http_status(report: &JobReport) -> Option<u16> {
    let status = match (&report.outcome, report.kind) {
        (None, _) => return report.error.as_ref().map(|failure| failure.code.http_status()),
        (Some(_), JobKind::Run) => StatusCode::ACCEPTED,
        (
            Some(_),
            JobKind::Initialize
            | JobKind::Fork
            | JobKind::Checkpoint
            | JobKind::Spawn
            | JobKind::Build
            | JobKind::PullImage
            | JobKind::ImportImage,
        ) => StatusCode::CREATED,
        (Some(_), _) => StatusCode::OK,
    };
    Some(status.as_u16())
}

fn body(caller: &Caller, report: &JobReport, records: &Records) -> Result<Option<Box<RawValue>>> {
    let Some(outcome) = &report.outcome else { return Ok(None) };
    let body = match outcome {
        Outcome::App(app) => to_raw_value(&caller.api.with_url(*app.clone())),
        Outcome::Deployment(deployment) => to_raw_value(deployment),
        Outcome::Command(command) => to_raw_value(command),
        Outcome::Commit(commit) => to_raw_value(commit),
        Outcome::Preview { host } => {
            let issued_at = report.finished_at.context("a job with an outcome has not finished")?;
            to_raw_value(&link_tokens::preview(
                &caller.api,
                &report.owner_id.parse()?,
                &caller.token.id,
                host,
                issued_at,
            ))
        }
        Outcome::Environment(environment) => to_raw_value(&Data { data: environment }),
        Outcome::Checkpoint(checkpoint) => to_raw_value(&Data { data: checkpoint }),
        Outcome::Image(image) => to_raw_value(&Data { data: image }),
        Outcome::Layer(_) | Outcome::Upload => return Ok(None),
        Outcome::File(edited) => in_owners_envelope(report, edited),
        Outcome::Import(imported) => in_owners_envelope(report, imported),
        Outcome::Entries(entries) => to_raw_value(&Data { data: entries }),
        Outcome::Deleted(deleted) => in_owners_envelope(report, deleted),
        Outcome::Run(id) => match records.runs.iter().find(|run| run.id == *id) {
            Some(run) => to_raw_value(run),
            // The Run was deleted with its Environment.
            None => return Ok(None),
        },
        Outcome::Process(id) => match records.processes.iter().find(|process| process.id == *id) {
            Some(process) => to_raw_value(&Data { data: process }),
            None => return Ok(None),
        },
    };
    Ok(Some(body?))
}

/// Serializes an outcome that both Apps and Environments have. `/v1` wraps the body in `data`, and `/api`
/// does not.
fn in_owners_envelope(report: &JobReport, body: &impl Serialize) -> serde_json::Result<Box<RawValue>> {
    let is_environment = report.owner_id.parse::<EnvironmentId>().is_ok();
    if is_environment { to_raw_value(&Data { data: body }) } else { to_raw_value(body) }
}
