//! Connecting to a sandbox, pausing it, killing it, and setting its deadlines.

use anyhow::{Context, ensure};
use axum::Json;
use axum::http::StatusCode;
use berm_core::accounts::credit;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes::{self, RequestedState, Sandbox};
use berm_core::engine::scope::Scope;
use berm_core::environments::e2b::E2bSandbox;
use berm_core::environments::e2b::deadlines::{self, Timeout};
use berm_core::workflows::e2b::{self as workflow, Memory};
use berm_core::workflows::work::Work;
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use berm_types::sandboxes::Resources;
use serde::Deserialize;
use serde_json::Value;
use sqlx::PgConnection;

use super::find;
use super::starting::{self, DEFAULT_TIMEOUT_SECONDS};
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::Id;
use crate::http::reply::{Error, Result};
use crate::jobs::waiting;
use crate::rpc;
use crate::state::Api;

const TIMEOUT_LIMIT_SECONDS: i64 = 30 * 86_400;
/// How much longer than other jobs a pause may take, because it saves the sandbox.
const PAUSE_TIME: std::time::Duration = std::time::Duration::from_secs(600);

pub fn check_timeout(seconds: Option<i64>) -> Checked {
    let seconds = seconds.unwrap_or(0);
    check::require(seconds >= 0, "timeout", "must not be negative")?;
    if seconds > TIMEOUT_LIMIT_SECONDS {
        // These are E2B's words, which its clients search for.
        return Err(Failure::invalid("Timeout cannot be greater than 720 hours."));
    }
    Ok(())
}

/// From an hour to a hundred years.
pub fn check_retention(seconds: Option<i64>) -> Checked {
    check::within("pausedRetentionSeconds", seconds, 3600..=3_155_760_000)
}

pub fn check_same_size(present: Resources, cpus: Option<i32>, memory_mib: Option<i32>) -> Checked {
    let rule = |value| format!("must stay {value}, because berm cannot resize a sandbox or a snapshot");
    check::require(cpus.is_none_or(|cpus| cpus == present.cpus), "cpuCount", rule(present.cpus))?;
    check::require(
        memory_mib.is_none_or(|mib| mib == present.memory_mib),
        "memoryMB",
        rule(present.memory_mib),
    )
}

fn memory_mode(keeps_memory: Option<bool>) -> Memory {
    if keeps_memory == Some(false) { Memory::Discard } else { Memory::Keep }
}

pub async fn kill(Id(id): Id<String>, request: Mutation) -> Result<StatusCode> {
    let sandbox = find(&request.caller, &id).await?;
    request.perform(sandbox.environment_id.as_str(), Work::Delete).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Connect {
    timeout: Option<i64>,
    memory: Option<bool>,
    cpu_count: Option<i32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<i32>,
}

impl Check for Connect {
    fn check(&self) -> Checked {
        check_timeout(self.timeout)
    }
}

/// Resumes a paused sandbox, or extends the deadline of a running one.
pub async fn connect(Id(id): Id<String>, request: Mutation<Connect>) -> Result<(StatusCode, Json<Value>)> {
    let Mutation { caller, body, .. } = &request;
    let sandbox = find(caller, &id).await?;
    let timeout = starting::timeout(&caller.api, body.timeout)?;
    let mut start_job = None;
    let resume = async |db: &mut PgConnection, locked: &Sandbox| {
        check_same_size(locked.spec.resources, body.cpu_count, body.memory_mib)?;
        start_job = workflow::resume(db, locked, timeout, memory_mode(body.memory)).await?;
        Ok(())
    };
    request.change(sandbox.environment_id.as_str(), &id, resume).await?;

    let starting = async {
        if let Some(job) = &start_job {
            waiting::until_succeeded(&caller.api, caller.scope(), job, Default::default()).await?;
        }
        starting::wait_and_issue_tokens(caller, &sandbox).await
    };
    match starting.await {
        Ok(view) => Ok((if start_job.is_some() { StatusCode::CREATED } else { StatusCode::OK }, Json(view))),
        Err(error) => {
            // The client takes the sandbox for paused, so its deadline must not kill it.
            if start_job.is_some() {
                let pause_again = async |db: &mut PgConnection, locked: &Sandbox| {
                    workflow::pause(db, locked, &JobId::random(), Memory::Keep).await
                };
                with_lock(&caller.api, &sandbox, pause_again).await?;
            }
            Err(error)
        }
    }
}

/// Resumes a paused sandbox whose agent routes or ports are requested. Fails unless the sandbox has `autoResume`.
pub async fn resume_on_demand(api: &Api, sandbox: &E2bSandbox) -> Result<()> {
    if !sandbox.is_paused() {
        return Ok(());
    } else if !sandbox.auto_resume {
        return Err(rpc::not_running().into());
    }
    let timeout = Timeout { seconds: sandbox.timeout_seconds.max(DEFAULT_TIMEOUT_SECONDS), start_seconds: 0 };
    let resume = async |db: &mut PgConnection, locked: &Sandbox| {
        workflow::resume(db, locked, timeout, Memory::Keep).await?;
        deadlines::mark_started(db, locked).await
    };
    with_lock(api, sandbox, resume).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
    /// A pause always fails if the guest does not answer.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: Option<bool>,
}

impl Check for Pause {}

/// Responds once the sandbox's files are saved. The SDKs take any 409 to mean "already paused".
pub async fn pause(Id(id): Id<String>, request: Mutation<Pause>) -> Result<StatusCode> {
    let caller = &request.caller;
    let sandbox = find(caller, &id).await?;
    let job = JobId::random();
    let record = async |db: &mut PgConnection| {
        let locked = sandboxes::find_and_lock(db, caller.scope(), sandbox.environment_id.as_str()).await?;
        if locked.requested_state == Some(RequestedState::Paused) {
            return Err(Failure::new(Code::EnvironmentBusy, "The sandbox is already paused.").into());
        }
        Ok(workflow::pause(db, &locked, &job, memory_mode(request.body.memory)).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, Some(&job)), record).await?;

    let job = receipt.job_id.context("the key has no job")?;
    let report = waiting::until_ended(caller, &job, caller.api.settings.wait() + PAUSE_TIME).await?;
    match (report.finished_at, report.error) {
        (None, _) => Err(waiting::still_running(&job).into()),
        (Some(_), None) => Ok(StatusCode::NO_CONTENT),
        (Some(_), Some(failure)) => {
            let undo = async |db: &mut PgConnection, locked: &Sandbox| {
                deadlines::undo_pause(db, locked, sandbox.ends_at).await
            };
            with_lock(&caller.api, &sandbox, undo).await?;
            let message = format!("The sandbox was not paused. {}", failure.message);
            Err(Error::from(Failure::new(Code::CheckpointFailed, message)))
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewTimeout {
    timeout: i64,
}

impl Check for NewTimeout {
    fn check(&self) -> Checked {
        check_timeout(Some(self.timeout))
    }
}

pub async fn set_timeout(Id(id): Id<String>, request: Mutation<NewTimeout>) -> Result<StatusCode> {
    let sandbox = find(&request.caller, &id).await?;
    let set = async |db: &mut PgConnection, locked: &Sandbox| {
        let paused =
            Failure::new(Code::NotFound, format!("The sandbox {id} is paused. Connect to it first."));
        ensure!(locked.requested_state == Some(RequestedState::Awake), paused);
        credit::require(db, &locked.account_id, locked.spec.profile).await?;
        deadlines::set(db, locked, request.body.timeout.try_into()?).await
    };
    request.change(sandbox.environment_id.as_str(), &id, set).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewRetention {
    paused_retention_seconds: Option<i64>,
}

impl Check for NewRetention {
    fn check(&self) -> Checked {
        check_retention(self.paused_retention_seconds)
    }
}

pub async fn set_retention(Id(id): Id<String>, request: Mutation<NewRetention>) -> Result<StatusCode> {
    let sandbox = find(&request.caller, &id).await?;
    let set = async |db: &mut PgConnection, locked: &Sandbox| {
        deadlines::set_retention(db, locked, request.body.paused_retention_seconds).await
    };
    request.change(sandbox.environment_id.as_str(), &id, set).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Makes a change that has no idempotency key, in a transaction that holds the sandbox's lock.
async fn with_lock(
    api: &Api,
    sandbox: &E2bSandbox,
    change: impl AsyncFnOnce(&mut PgConnection, &Sandbox) -> anyhow::Result<()>,
) -> Result<()> {
    let mut db = api.pool.begin().await?;
    let scope = Scope::of(&sandbox.account_id);
    let locked = sandboxes::find_and_lock(&mut db, &scope, sandbox.environment_id.as_str()).await?;
    change(&mut db, &locked).await?;
    Ok(db.commit().await?)
}
