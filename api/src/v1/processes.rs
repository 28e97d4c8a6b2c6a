//! Starting, listing and waiting for an Environment's processes.

use axum::Json;
use axum::response::Response;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::sandboxes;
use berm_core::environments::processes::{self, Spec};
use berm_core::workflows::work::Work;
use berm_types::envelopes::{Data, List};
use berm_types::id::{EnvironmentId, JobId, ProcessId};
use berm_types::processes::{NewProcess, Process, ProcessStatus};
use serde::Deserialize;
use sqlx::PgConnection;
use tokio::time::Instant;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, ItemId, Paging, Query, Wait};
use crate::http::reply::{self, Result};
use crate::jobs::admission;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(spawn_process, list_processes)).routes(routes!(get_process))
}

impl Check for NewProcess {
    fn check(&self) -> Checked {
        check::length("command", &self.command, 1..=32_000)?;
        self.name.as_deref().map_or(Ok(()), check::name)?;
        self.env.iter().try_for_each(|env| check::variables("env", env))?;
        self.secret_env.iter().try_for_each(|env| check::variables("secretEnv", env))?;
        self.cwd.iter().try_for_each(|cwd| check::length("cwd", cwd, 1..=1024))?;
        self.user.as_deref().map_or(Ok(()), check::user)?;
        check::within("timeoutSeconds", self.timeout_seconds, 1..=2_592_000)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ProcessQuery {
    /// An exact name. Processes that have ended can share a name.
    name: Option<String>,
    #[param(inline)]
    status: Option<ProcessStatus>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl ProcessQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for ProcessQuery {
    fn check(&self) -> Checked {
        self.paging().check()
    }
}

/// Fails unless the caller may see the Environment.
pub async fn read(caller: &Caller, environment: &EnvironmentId, id: &str) -> Result<Process> {
    caller.sandbox(environment.as_str()).await?;
    Ok(processes::get(&mut *caller.db().await?, environment, id).await?)
}

fn spec_of(request: &NewProcess) -> Result<Spec> {
    Ok(Spec {
        command: request.command.clone(),
        env: request.env.clone().unwrap_or_default(),
        cwd: request.cwd.clone(),
        user: request.user.clone(),
        stdin: request.stdin.unwrap_or(false),
        pty: request.pty.unwrap_or(false),
        timeout_seconds: request.timeout_seconds.map(u32::try_from).transpose()?,
        start_command: None,
    })
}

/// Start a process, without waiting for a Run that is going on
#[utoipa::path(
    post, path = "/v1/environments/{id}/processes", tag = "Processes", request_body = NewProcess,
    responses((status = 201, description = "The process, once it exists.", body = Data<Process>))
)]
async fn spawn_process(
    Id(environment): Id<EnvironmentId>,
    request: Mutation<NewProcess>,
) -> Result<Response> {
    let Mutation { caller, body, .. } = &request;
    let id = ProcessId::random();
    let job = JobId::random();
    let work = Work::Spawn { id: id.clone() };
    let record = async |db: &mut PgConnection| {
        let sandbox = sandboxes::find_and_lock(db, caller.scope(), environment.as_str()).await?;
        let process = processes::NewProcess {
            id: &id,
            name: body.name.as_deref(),
            spec: spec_of(body)?,
            program: None,
            secret_env: body.secret_env.as_ref(),
            keep_awake: body.keep_awake.unwrap_or(true),
            restart: body.restart.unwrap_or(false),
        };
        processes::create(db, &caller.api.key, &sandbox, process).await?;
        Ok(admission::submit(db, &sandbox, &job, &work, request.client()).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, Some(&job)), record).await?;
    Ok(request.await_job(&receipt, &work).await)
}

/// List an Environment's processes
#[utoipa::path(
    get, path = "/v1/environments/{id}/processes", tag = "Processes", params(ProcessQuery),
    responses((status = 200, body = List<Process>))
)]
async fn list_processes(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(query): Query<ProcessQuery>,
) -> Result<Json<List<Process>>> {
    caller.sandbox(id.as_str()).await?;
    let window = query.paging().window();
    Ok(reply::list(
        processes::list(&caller.api.pool, &id, query.name.as_deref(), query.status, window).await?,
    ))
}

/// Read a process, or wait for it to end
#[utoipa::path(
    get, path = "/v1/environments/{id}/processes/{processId}", tag = "Processes", params(Wait),
    responses((status = 200, body = Data<Process>))
)]
async fn get_process(
    caller: Caller,
    Id(environment): Id<EnvironmentId>,
    ItemId(id): ItemId,
    Query(wait): Query<Wait>,
) -> Result<Json<Data<Process>>> {
    let deadline = Instant::now() + wait.limit();
    let mut waiter = caller.api.waiters.subscribe(&id);
    loop {
        let process = read(&caller, &environment, &id).await?;
        let may_wait = Instant::now() < deadline && !caller.api.shutdown.is_cancelled();
        if process.status != ProcessStatus::Running || !may_wait {
            return Ok(reply::data(process));
        }
        waiter.wait(deadline - Instant::now()).await;
    }
}
