use std::time::Duration;

use axum::Json;
use axum::response::Response;
use berm_core::db::page::Page;
use berm_core::engine::idempotency::Receipt;
use berm_core::workflows::cancel;
use berm_core::workflows::reports::{self, Filter};
use berm_types::envelopes::{Data, List};
use berm_types::id::{AppId, EnvironmentId, JobId};
use berm_types::jobs::{Job, JobKind, JobStatus};
use serde::Deserialize;
use sqlx::PgConnection;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query, Wait};
use crate::http::reply::{self, Result};
use crate::jobs::{render, waiting};
use crate::state::Routes;

/// How long a cancel waits for the job to end, so that the response usually shows the final status.
const CANCEL_WAIT: Duration = Duration::from_secs(5);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_jobs)).routes(routes!(get_job)).routes(routes!(cancel_job))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct JobQuery {
    status: Option<JobStatus>,
    kind: Option<JobKind>,
    app_id: Option<AppId>,
    environment_id: Option<EnvironmentId>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl JobQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for JobQuery {
    fn check(&self) -> Checked {
        check::require(
            self.app_id.is_none() || self.environment_id.is_none(),
            "appId",
            "excludes `environmentId`",
        )?;
        self.paging().check()
    }
}

/// List jobs
#[utoipa::path(get, path = "/v1/jobs", tag = "Jobs", params(JobQuery), responses((status = 200, body = List<Job>)))]
async fn list_jobs(caller: Caller, Query(query): Query<JobQuery>) -> Result<Json<List<Job>>> {
    let owner_id =
        query.app_id.as_ref().map(AppId::as_str).or(query.environment_id.as_ref().map(EnvironmentId::as_str));
    let filter = Filter { status: query.status, kind: query.kind, owner_id };
    let page = reports::list(&caller.api.pool, caller.scope(), filter, query.paging().window()).await?;
    Ok(reply::list(Page { items: render::jobs(&caller, page.items).await?, next: page.next }))
}

async fn read(caller: &Caller, id: &JobId, wait: Duration) -> Result<Json<Data<Job>>> {
    Ok(reply::data(render::job(caller, waiting::until_ended(caller, id, wait).await?).await?))
}

/// Read a job, or wait for it to end
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "Jobs", params(Wait), responses((status = 200, body = Data<Job>)))]
async fn get_job(caller: Caller, Id(id): Id<JobId>, Query(wait): Query<Wait>) -> Result<Json<Data<Job>>> {
    read(&caller, &id, wait.limit()).await
}

pub async fn cancel(request: &Mutation, job: &JobId) -> Result<Receipt> {
    let record = async |db: &mut PgConnection| Ok(cancel::cancel(db, request.caller.scope(), job).await?);
    let receipt = request.record_once(Receipt::of(job, None), record).await?;
    waiting::until_ended(&request.caller, job, CANCEL_WAIT).await?;
    Ok(receipt)
}

/// Cancel a queued job, or a running command, Run, preview, deployment, build, image pull or image import
#[utoipa::path(post, path = "/v1/jobs/{id}/cancel", tag = "Jobs", responses((status = 200, body = Data<Job>)))]
async fn cancel_job(Id(id): Id<JobId>, request: Mutation) -> Result<Response> {
    let receipt = cancel(&request, &id).await?;
    Ok(request.respond(&receipt, read(&request.caller, &id, Duration::ZERO)).await)
}
