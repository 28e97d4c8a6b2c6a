//! Builds from Dockerfiles, and the logs of all builds.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use berm_core::builds::{self, Filter, logs};
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes::Profile;
use berm_types::builds::{Build, NewBuild, Registry};
use berm_types::envelopes::{Data, List};
use berm_types::failure::{Code, Failure};
use berm_types::id::{BuildId, JobId};
use futures::stream;
use serde::Deserialize;
use sqlx::PgConnection;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::build_contexts::check_sha256;
use crate::builds::request::{BuildRequest, Instructions};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query, Wait};
use crate::http::reply::{self, Result};
use crate::jobs::waiting;
use crate::specs;
use crate::state::Routes;

const LINES_PER_READ: i64 = 500;
const LOG_POLL_PAUSE: Duration = Duration::from_millis(200);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_build, list_builds))
        .routes(routes!(get_build))
        .routes(routes!(get_build_logs))
        .routes(routes!(cancel_build))
}

impl Check for NewBuild {
    fn check(&self) -> Checked {
        self.context.iter().try_for_each(|context| check_sha256("context", context))?;
        let argument_bytes = self.build_args.as_ref().map_or(0, check::total_bytes);
        let argument_count = self.build_args.as_ref().map_or(0, |arguments| arguments.len());
        check::require(
            argument_bytes <= 128 << 10 && argument_count <= 256,
            "buildArgs",
            "must have at most 256 entries, and take at most 128 KiB",
        )?;
        self.target.iter().try_for_each(|target| check::line("target", target, 255))?;
        self.resources.iter().try_for_each(Check::check)?;
        let registries = self.registries.as_deref().unwrap_or_default();
        check::require(registries.len() <= 20, "registries", "must have at most 20 entries")?;
        registries.iter().try_for_each(Check::check)
    }
}

impl Check for Registry {
    fn check(&self) -> Checked {
        check::line("registries.host", &self.host, 255)?;
        check::require(
            self.username.is_some() == self.password.is_some(),
            "registries.password",
            "goes together with `username`",
        )
    }
}

async fn read(caller: &Caller, id: &BuildId) -> Result<Build> {
    let account = caller.require_account_scope("sees builds")?;
    Ok(builds::get(&mut *caller.db().await?, account, id).await?.build)
}

/// Start building an image from a Dockerfile
#[utoipa::path(
    post, path = "/v1/builds", tag = "Builds", request_body = NewBuild,
    responses((status = 201, description = "The build goes on after the response.", body = Data<Build>))
)]
async fn create_build(request: Mutation<NewBuild>) -> Result<Response> {
    let Mutation { caller, body, .. } = &request;
    let account = caller.require_account_scope("builds images")?;
    let instructions = Instructions::Dockerfile {
        text: body.dockerfile.clone(),
        context: body.context.clone(),
        arguments: body.build_args.clone().unwrap_or_default(),
        target: body.target.clone(),
        uses_cache: body.no_cache != Some(true),
    };
    let build = BuildRequest { instructions, registries: body.registries.clone().unwrap_or_default() };
    tokio::task::block_in_place(|| build.recipe())?;

    let (id, job) = (BuildId::random(), JobId::random());
    let record = async |db: &mut PgConnection| {
        let resources = specs::with_defaults(Profile::Build, body.resources.unwrap_or_default());
        specs::choose_isolation(&caller.api, db, resources).await?;
        builds::create(db, account, &id, std::slice::from_ref(&body.name), resources).await?;
        Ok(build.submit(db, caller, &id, &body.name, &job).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, Some(&job)), record).await?;
    caller.api.image_job_submitted.notify_one();
    let created = async { Ok((StatusCode::CREATED, reply::data(read(caller, &receipt.resource()?).await?))) };
    Ok(request.respond(&receipt, created).await)
}

/// List builds
#[utoipa::path(get, path = "/v1/builds", tag = "Builds", params(Paging), responses((status = 200, body = List<Build>)))]
async fn list_builds(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<List<Build>>> {
    let account = caller.require_account_scope("sees builds")?;
    let page = builds::list(&caller.api.pool, account, Filter::default(), paging.window()).await?;
    Ok(reply::list(page.map(|stored| stored.build)))
}

/// Read a build, or wait for it to end
#[utoipa::path(get, path = "/v1/builds/{id}", tag = "Builds", params(Wait), responses((status = 200, body = Data<Build>)))]
async fn get_build(
    caller: Caller,
    Id(id): Id<BuildId>,
    Query(wait): Query<Wait>,
) -> Result<Json<Data<Build>>> {
    if let Build { job_id: Some(job), finished_at: None, .. } = read(&caller, &id).await? {
        waiting::until_ended(&caller, &job, wait.limit()).await?;
    }
    Ok(reply::data(read(&caller, &id).await?))
}

/// Cancel a build. The name keeps its old image
#[utoipa::path(post, path = "/v1/builds/{id}/cancel", tag = "Builds", responses((status = 200, body = Data<Build>)))]
async fn cancel_build(Id(id): Id<BuildId>, request: Mutation) -> Result<Response> {
    let caller = &request.caller;
    let receipt = match read(caller, &id).await? {
        Build { finished_at: Some(_), .. } => Receipt::of(&id, None),
        Build { job_id: Some(job), .. } => super::jobs::cancel(&request, &job).await?,
        _ => return Err(Failure::new(Code::NotCancellable, "The build has not been started.").into()),
    };
    Ok(request.respond(&receipt, async { Ok(reply::data(read(caller, &id).await?)) }).await)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct LogQuery {
    /// Keep streaming new lines until the build has ended.
    follow: Option<bool>,
    /// The number of lines to skip at the start.
    offset: Option<u32>,
}

impl Check for LogQuery {}

struct LogReader {
    caller: Caller,
    id: BuildId,
    offset: i64,
    follow: bool,
}

impl LogReader {
    async fn next(&mut self) -> Result<Option<String>> {
        let api = &self.caller.api;
        loop {
            // The status is read first, because a build that has ended gets no more lines.
            let build = read(&self.caller, &self.id).await?;
            let lines = logs::read(&api.pool, &self.id, self.offset, LINES_PER_READ).await?;
            self.offset += lines.len() as i64;
            if !lines.is_empty() {
                return Ok(Some(lines.into_iter().map(|line| line.text + "\n").collect()));
            } else if !self.follow || build.finished_at.is_some() {
                return Ok(None);
            } else if api.shutdown.is_cancelled() {
                return Err(Failure::new(Code::Interrupted, "The API is shutting down.").into());
            }
            match &build.job_id {
                Some(job) => drop(waiting::until_ended(&self.caller, job, LOG_POLL_PAUSE).await?),
                None => tokio::time::sleep(LOG_POLL_PAUSE).await,
            }
        }
    }
}

/// Read a build's log
#[utoipa::path(
    get, path = "/v1/builds/{id}/logs", tag = "Builds", params(LogQuery),
    responses((status = 200, body = String, content_type = "text/plain"))
)]
async fn get_build_logs(
    caller: Caller,
    Id(id): Id<BuildId>,
    Query(query): Query<LogQuery>,
) -> Result<Response> {
    read(&caller, &id).await?;
    let reader = LogReader {
        caller,
        id,
        offset: query.offset.unwrap_or(0).into(),
        follow: query.follow == Some(true),
    };
    let chunks = stream::try_unfold(reader, async |mut reader| {
        reader.next().await.map(|chunk| chunk.map(|chunk| (chunk, reader))).map_err(|error| error.0)
    });
    Ok(([(CONTENT_TYPE, "text/plain; charset=utf-8")], Body::from_stream(chunks)).into_response())
}
