use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use berm_core::batches::reading;
use berm_core::db::page::Page;
use berm_core::environments::runs::{RecordAddress, RecordKind};
use berm_core::workflows::batches::requests;
use berm_types::batches::{Batch, NewTasks, Task, TaskStatus};
use berm_types::envelopes::{Data, List};
use berm_types::failure::{Code, Failure};
use berm_types::id::BatchId;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{change, wait_for_news};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, ItemId, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::openapi::Binary;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(add_tasks, list_tasks))
        .routes(routes!(get_task))
        .routes(routes!(get_task_files))
}

/// Add tasks to a batch, even to one that has finished
#[utoipa::path(
    post, path = "/v1/batches/{id}/tasks", tag = "Batches", request_body = NewTasks,
    responses((status = 200, body = Data<Batch>))
)]
async fn add_tasks(Id(id): Id<BatchId>, request: Mutation<NewTasks>) -> Result<Response> {
    change(&request, &id, async |db, batch| requests::add_tasks(db, batch, &request.body.tasks).await).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct TaskQuery {
    #[param(inline)]
    status: Option<TaskStatus>,
    /// Text that the id or the title has. Case does not matter.
    search: Option<String>,
    /// List the tasks that have ended after the task with this `finishSeq`, in that order. Begin with 0. This
    /// takes the place of `status`, `search` and `cursor`.
    finished_after: Option<i64>,
    /// With `finishedAfter`, wait up to this many seconds for such a task.
    #[param(minimum = 0, maximum = 60)]
    wait: Option<u32>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl TaskQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for TaskQuery {
    fn check(&self) -> Checked {
        let is_following = self.finished_after.is_some();
        let is_browsing = self.status.is_some() || self.search.is_some() || self.cursor.is_some();
        check::require(
            !(is_following && is_browsing),
            "finishedAfter",
            "excludes `status`, `search` and `cursor`",
        )?;
        check::require(is_following || self.wait.is_none(), "wait", "needs `finishedAfter`")?;
        check::within("wait", self.wait, 0..=60)?;
        self.paging().check()
    }
}

/// List a batch's tasks by number, or follow them as they end
#[utoipa::path(
    get, path = "/v1/batches/{id}/tasks", tag = "Batches", params(TaskQuery), responses((status = 200, body = List<Task>))
)]
async fn list_tasks(
    caller: Caller,
    Id(id): Id<BatchId>,
    Query(query): Query<TaskQuery>,
) -> Result<Json<List<Task>>> {
    let pool = &caller.api.pool;
    let window = query.paging().window();
    let Some(after) = query.finished_after else {
        require_access(&caller, &id).await?;
        return Ok(reply::list(
            reading::tasks(pool, &id, query.status, query.search.as_deref(), window).await?,
        ));
    };
    let any_has_ended =
        || async { Ok(!reading::tasks_finished_after(pool, &id, after, 1).await?.is_empty()) };
    wait_for_news(&caller, &id, Duration::from_secs(query.wait.unwrap_or(0).into()), any_has_ended).await?;
    let items = reading::tasks_finished_after(pool, &id, after, window.limit).await?;
    Ok(reply::list(Page { items, next: None }))
}

async fn require_access(caller: &Caller, id: &BatchId) -> Result<()> {
    reading::is_under_way(&caller.api.pool, caller.scope(), id).await?;
    Ok(())
}

async fn read(caller: &Caller, id: &BatchId, number: &str) -> Result<Task> {
    require_access(caller, id).await?;
    let number = number.parse().map_err(|_| Failure::not_found("task in this batch"))?;
    Ok(reading::task(&caller.api.pool, id, number).await?)
}

/// Read a task
#[utoipa::path(get, path = "/v1/batches/{id}/tasks/{number}", tag = "Batches", responses((status = 200, body = Data<Task>)))]
async fn get_task(
    caller: Caller,
    Id(id): Id<BatchId>,
    ItemId(number): ItemId,
    _: Query<NoFields>,
) -> Result<Json<Data<Task>>> {
    Ok(reply::data(read(&caller, &id, &number).await?))
}

/// Read the files that were collected after a task, as a tar.zst
#[utoipa::path(
    get, path = "/v1/batches/{id}/tasks/{number}/files", tag = "Batches",
    responses((status = 200, body = Binary, content_type = "application/zstd"))
)]
async fn get_task_files(
    caller: Caller,
    Id(id): Id<BatchId>,
    ItemId(number): ItemId,
    _: Query<NoFields>,
) -> Result<Response> {
    let task = read(&caller, &id, &number).await?;
    let last_run = task.check_run_id.or(task.run_id).filter(|_| task.collected_files.is_some());
    let last_run =
        last_run.ok_or(Failure::new(Code::NotFound, "No files were collected after this task."))?;
    let address = RecordAddress::find(&mut *caller.db().await?, &last_run, RecordKind::Files).await?;
    let archive = caller.api.store.read(&address.part(0), 0).await?;
    Ok(([(CONTENT_TYPE, "application/zstd")], Body::from_stream(archive)).into_response())
}
