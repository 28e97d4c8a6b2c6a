use std::time::Duration;

use axum::Json;
use axum::response::Response;
use berm_core::apps::servers::Stage;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::jobs::{self, Filter, Job, JobKind, JobStatus};
use berm_core::failure::Failure;
use berm_core::id::{AppId, EnvironmentId, JobId, WorkerId};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use sqlx::PgConnection;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::gateway::Preview;
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query, Wait};
use crate::http::reply::{self, Data, List, Result};
use crate::jobs::waiting;
use crate::router::Routes;

/// How long a cancel waits for the job to end, so that its answer usually shows that.
const CANCEL_WAIT: Duration = Duration::from_secs(5);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_jobs)).routes(routes!(get_job)).routes(routes!(cancel_job))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Job)]
pub struct JobView {
    id: JobId,
    kind: JobKind,
    status: JobStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    app_id: Option<AppId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    environment_id: Option<EnvironmentId>,
    worker_id: Option<WorkerId>,
    /// How often a worker has begun it. Never more than 1 for a command or a Run.
    attempts: i32,
    http_status: Option<i32>,
    /// The body that waiting would have given, or the settled Run.
    #[schema(value_type = Option<Object>)]
    result: Option<Box<RawValue>>,
    error: Option<Failure>,
    created_at: DateTime<Utc>,
    started_at: Option<DateTime<Utc>>,
    finished_at: Option<DateTime<Utc>>,
}

impl JobView {
    pub fn of(caller: &Caller, mut job: Job) -> Result<Self> {
        Ok(Self {
            result: take_result(caller, &mut job)?,
            app_id: job.owner_id.parse().ok(),
            environment_id: job.owner_id.parse().ok(),
            id: job.id,
            kind: job.kind,
            status: job.status,
            worker_id: job.worker_id,
            attempts: job.attempts,
            http_status: job.http_status,
            error: job.error,
            created_at: job.created_at,
            started_at: job.started_at,
            finished_at: job.finished_at,
        })
    }
}

/// The stored result, with the URLs that only the API can make.
pub fn take_result(caller: &Caller, job: &mut Job) -> Result<Option<Box<RawValue>>> {
    let (api, Some(stored)) = (&caller.api, job.result.take()) else { return Ok(None) };
    // A Run has no URL, and may list so many files that parsing it would take many times its size.
    if job.kind == JobKind::Run {
        return Ok(Some(RawValue::from_string(stored)?));
    }
    let mut result: Value = serde_json::from_str(&stored)?;
    if let Some(slug) = result["slug"].as_str() {
        result["url"] = api.origin_of(&api.host_of(slug, Stage::Production)).into();
    } else if let Some((host, at)) = result["host"].as_str().zip(job.finished_at) {
        result = serde_json::to_value(Preview::issued(caller, &job.owner_id.parse()?, host, at))?;
    }
    Ok(Some(to_raw_value(&result)?))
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
#[utoipa::path(get, path = "/v1/jobs", tag = "Jobs", params(JobQuery), responses((status = 200, body = List<JobView>)))]
async fn list_jobs(caller: Caller, Query(query): Query<JobQuery>) -> Result<Json<List<JobView>>> {
    let owner_id =
        query.app_id.as_ref().map(AppId::as_str).or(query.environment_id.as_ref().map(EnvironmentId::as_str));
    let filter = Filter { status: query.status, kind: query.kind, owner_id };
    let page = jobs::list(&caller.api.pool, caller.scope(), filter, query.paging().window()).await?;
    Ok(reply::list(page.try_map(|job| JobView::of(&caller, job))?))
}

async fn read(caller: &Caller, id: &JobId, wait: Duration) -> Result<Json<Data<JobView>>> {
    JobView::of(caller, waiting::until_ended(caller, id, wait).await?).map(reply::data)
}

/// Read a job, or wait for it to end
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "Jobs", params(Wait), responses((status = 200, body = Data<JobView>)))]
async fn get_job(caller: Caller, Id(id): Id<JobId>, Query(wait): Query<Wait>) -> Result<Json<Data<JobView>>> {
    read(&caller, &id, wait.limit()).await
}

pub async fn cancel(request: &Mutation, job: &JobId) -> Result<Receipt> {
    let record = async |db: &mut PgConnection| Ok(jobs::cancel(db, request.caller.scope(), job).await?);
    let receipt = request.once(Receipt::of(job, None), record).await?;
    waiting::until_ended(&request.caller, job, CANCEL_WAIT).await?;
    Ok(receipt)
}

/// Cancel a job that waits, or a command, Run, preview or deployment that has started
#[utoipa::path(post, path = "/v1/jobs/{id}/cancel", tag = "Jobs", responses((status = 200, body = Data<JobView>)))]
async fn cancel_job(Id(id): Id<JobId>, request: Mutation) -> Result<Response> {
    let receipt = cancel(&request, &id).await?;
    Ok(request.answer(&receipt, read(&request.caller, &id, Duration::ZERO)).await)
}
