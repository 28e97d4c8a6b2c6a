use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::environments;
use berm_core::id::{EnvironmentId, JobId, RunId};
use berm_core::jobs::{self, Script, Work};
use berm_core::keys::Receipt;
use berm_core::runs::{self, Run};
use serde::Deserialize;
use sqlx::PgConnection;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::jobs::cancel;
use crate::auth::Caller;
use crate::check::{self, Check, Checked};
use crate::input::{Id, Paging, Query, Wait};
use crate::mutation::Mutation;
use crate::reply::{self, Data, List, Result};
use crate::waiting;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_run, list_runs)).routes(routes!(get_run)).routes(routes!(cancel_run))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NewRun {
    /// Run by Bash, as root.
    #[schema(min_length = 1, max_length = 32_000)]
    command: String,
    env: Option<BTreeMap<String, String>>,
    /// Absolute, or relative to `/workspace`.
    cwd: Option<String>,
    #[schema(minimum = 1, maximum = 86_400, default = 600)]
    timeout_seconds: Option<i64>,
}

impl Check for NewRun {
    fn check(&self) -> Checked {
        check::length("command", &self.command, 1..=32_000)?;
        self.env.iter().try_for_each(check::variables)?;
        self.cwd.iter().try_for_each(|cwd| check::length("cwd", cwd, 1..=1024))?;
        check::within("timeoutSeconds", self.timeout_seconds, 1..=86_400)
    }
}

async fn read(caller: &Caller, id: &RunId) -> Result<Run> {
    Ok(runs::get(&mut *caller.db().await?, caller.account(), id).await?)
}

/// Queue a Run
#[utoipa::path(
    post, path = "/v1/environments/{id}/runs", tag = "Runs", request_body = NewRun,
    responses((status = 202, body = Data<Run>))
)]
async fn create_run(Id(environment): Id<EnvironmentId>, request: Mutation<NewRun>) -> Result<Response> {
    request.require_key()?;
    let (caller, body, id, job) = (&request.caller, &request.body, RunId::random(), JobId::random());
    let script = Script {
        command: body.command.clone(),
        env: body.env.clone().unwrap_or_default(),
        cwd: body.cwd.clone(),
        timeout_seconds: body.timeout_seconds.unwrap_or(600).try_into()?,
    };
    let record = async |db: &mut PgConnection| {
        let sandbox = environments::lock(db, caller.account(), &environment).await?;
        environments::require_usable(db, &sandbox).await?;
        runs::create(db, &id, &environment, &job, &body.command).await?;
        jobs::submit(db, &sandbox, &job, &Work::Run { id: id.clone(), script }).await?;
        Ok(())
    };
    let receipt = request.once(Receipt::of(&id, Some(&job)), record).await?;
    let queued = async { Ok((StatusCode::ACCEPTED, reply::data(read(caller, &receipt.resource()?).await?))) };
    Ok(request.answer(&receipt, queued).await)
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
    environments::sandbox_id(&mut *caller.db().await?, caller.account(), &id).await?;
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

/// Cancel a Run. One that has started is killed, then checkpointed
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", tag = "Runs", responses((status = 200, body = Data<Run>)))]
async fn cancel_run(Id(id): Id<RunId>, request: Mutation) -> Result<Response> {
    let receipt = cancel(&request, &read(&request.caller, &id).await?.job_id).await?;
    Ok(request.answer(&receipt, async { read(&request.caller, &id).await.map(reply::data) }).await)
}
