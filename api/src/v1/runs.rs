use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes;
use berm_core::environments::runs;
use berm_core::workflows;
use berm_types::envelopes::{Data, List};
use berm_types::id::{EnvironmentId, JobId, RunId};
use berm_types::runs::{NewRun, Run};
use sqlx::PgConnection;
use utoipa_axum::routes;

use super::jobs::cancel;
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query, Wait};
use crate::http::reply::{self, Result};
use crate::jobs::{admission, waiting};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_run, list_runs)).routes(routes!(get_run)).routes(routes!(cancel_run))
}

impl Check for NewRun {
    fn check(&self) -> Checked {
        check::require(
            self.command.is_some() != self.prompt.is_some(),
            "command",
            "or `prompt` is required, and not both",
        )?;
        self.command.iter().try_for_each(|command| check::length("command", command, 1..=32_000))?;
        self.prompt.iter().try_for_each(|prompt| check::length("prompt", prompt, 1..=1_000_000))?;
        self.env.iter().try_for_each(|env| check::variables("env", env))?;
        self.secret_env.iter().try_for_each(|env| check::variables("secretEnv", env))?;
        self.cwd.iter().try_for_each(|cwd| check::length("cwd", cwd, 1..=1024))?;
        self.user.as_deref().map_or(Ok(()), check::user)?;
        self.stdin.iter().try_for_each(|stdin| check::length("stdin", stdin, 0..=1_000_000))?;
        let has_one_input = self.stdin.is_none() || self.prompt.is_none();
        check::require(has_one_input, "stdin", "excludes `prompt`, which is the harness's standard input")?;
        check::within("timeoutSeconds", self.timeout_seconds, 1..=86_400)
    }
}

pub async fn read(caller: &Caller, id: &RunId) -> Result<Run> {
    Ok(runs::get(&mut *caller.db().await?, caller.scope(), id).await?)
}

/// Queue a Run
#[utoipa::path(
    post, path = "/v1/environments/{id}/runs", tag = "Runs", request_body = NewRun,
    responses((status = 202, body = Data<Run>))
)]
async fn create_run(Id(environment): Id<EnvironmentId>, request: Mutation<NewRun>) -> Result<Response> {
    request.require_key()?;
    let caller = &request.caller;
    let id = RunId::random();
    let job = JobId::random();
    let record = async |db: &mut PgConnection| {
        let sandbox = sandboxes::find_and_lock(db, caller.scope(), environment.as_str()).await?;
        let work =
            workflows::runs::record(db, &caller.api.key, &sandbox, &id, &job, &request.body, None).await?;
        Ok(admission::submit(db, &sandbox, &job, &work, admission::Client::DoesNotWait).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, Some(&job)), record).await?;
    let queued = async { Ok((StatusCode::ACCEPTED, reply::data(read(caller, &receipt.resource()?).await?))) };
    Ok(request.respond(&receipt, queued).await)
}

/// List an Environment's Runs
#[utoipa::path(
    get, path = "/v1/environments/{id}/runs", tag = "Runs", params(Paging),
    responses((status = 200, body = List<Run>))
)]
async fn list_runs(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Run>>> {
    caller.sandbox(id.as_str()).await?;
    Ok(reply::list(runs::list(&caller.api.pool, &id, paging.window()).await?))
}

/// Read a Run, or wait for it to end
#[utoipa::path(get, path = "/v1/runs/{id}", tag = "Runs", params(Wait), responses((status = 200, body = Data<Run>)))]
async fn get_run(caller: Caller, Id(id): Id<RunId>, Query(wait): Query<Wait>) -> Result<Json<Data<Run>>> {
    let run = read(&caller, &id).await?;
    if run.finished_at.is_some() || wait.limit().is_zero() {
        return Ok(reply::data(run));
    }
    waiting::until_ended(&caller, &run.job_id, wait.limit()).await?;
    Ok(reply::data(read(&caller, &id).await?))
}

/// Cancel a Run. A Run that has started is killed, then checkpointed
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", tag = "Runs", responses((status = 200, body = Data<Run>)))]
async fn cancel_run(Id(id): Id<RunId>, request: Mutation) -> Result<Response> {
    let receipt = cancel(&request, &read(&request.caller, &id).await?.job_id).await?;
    Ok(request.respond(&receipt, async { read(&request.caller, &id).await.map(reply::data) }).await)
}
