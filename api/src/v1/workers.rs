//! Managing workers. Every route requires an operator's token.

use axum::Json;
use axum::response::Response;
use berm_core::engine::idempotency::Receipt;
use berm_core::engine::{queue_stats, workers};
use berm_core::workflows::recovery;
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::id::WorkerId;
use berm_types::workers::{Drain, QueueSample, Worker};
use sqlx::PgConnection;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NoFields, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

const ACTION: &str = "sees and manages workers";

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_workers))
        .routes(routes!(get_worker, delete_worker))
        .routes(routes!(drain_worker))
        .routes(routes!(undrain_worker))
        .routes(routes!(get_queue))
}

impl Check for Drain {
    fn check(&self) -> Checked {
        check::within("deadlineSeconds", self.deadline_seconds, 0..=86_400)
    }
}

async fn read(caller: &Caller, id: &WorkerId) -> Result<Json<Data<Worker>>> {
    Ok(reply::data(workers::get(&mut *caller.db().await?, id).await?))
}

async fn change<T>(
    request: &Mutation<T>,
    id: &WorkerId,
    record: impl AsyncFnOnce(&mut PgConnection) -> anyhow::Result<()>,
) -> Result<Receipt> {
    request.caller.require_operator(ACTION)?;
    request.record_once(Receipt::of(id, None), async |db| Ok(record(db).await?)).await
}

/// List workers
#[utoipa::path(get, path = "/v1/workers", tag = "Workers", params(Paging), responses((status = 200, body = List<Worker>)))]
async fn list_workers(caller: Caller, Query(paging): Query<Paging>) -> Result<Json<List<Worker>>> {
    caller.require_operator(ACTION)?;
    Ok(reply::list(workers::list(&caller.api.pool, paging.window()).await?))
}

/// Read a worker
#[utoipa::path(get, path = "/v1/workers/{id}", tag = "Workers", responses((status = 200, body = Data<Worker>)))]
async fn get_worker(caller: Caller, Id(id): Id<WorkerId>, _: Query<NoFields>) -> Result<Json<Data<Worker>>> {
    caller.require_operator(ACTION)?;
    read(&caller, &id).await
}

/// Drain a worker: it finishes its running jobs, then saves and releases its sandboxes
#[utoipa::path(post, path = "/v1/workers/{id}/drain", tag = "Workers", request_body = Drain, responses((status = 200, body = Data<Worker>)))]
async fn drain_worker(Id(id): Id<WorkerId>, request: Mutation<Drain>) -> Result<Response> {
    let receipt =
        change(&request, &id, async |db| workers::drain(db, &id, request.body.deadline_seconds).await)
            .await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}

/// Let a worker accept sandboxes again
#[utoipa::path(post, path = "/v1/workers/{id}/undrain", tag = "Workers", responses((status = 200, body = Data<Worker>)))]
async fn undrain_worker(Id(id): Id<WorkerId>, request: Mutation) -> Result<Response> {
    let receipt = change(&request, &id, async |db| workers::undrain(db, &id).await).await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}

/// Delete a drained or lost worker. If its process is still running, the process exits
#[utoipa::path(delete, path = "/v1/workers/{id}", tag = "Workers", responses((status = 200, body = Data<Deleted>)))]
async fn delete_worker(Id(id): Id<WorkerId>, request: Mutation) -> Result<Response> {
    let receipt = change(&request, &id, async |db| recovery::delete_worker(db, &id).await).await?;
    Ok(request.respond_deleted(&receipt).await)
}

/// Read the counts of queued and running jobs for every 10 seconds of the last hour, newest first
#[utoipa::path(get, path = "/v1/queue", tag = "Workers", responses((status = 200, body = Data<Vec<QueueSample>>)))]
async fn get_queue(caller: Caller, _: Query<NoFields>) -> Result<Json<Data<Vec<QueueSample>>>> {
    caller.require_operator(ACTION)?;
    Ok(reply::data(queue_stats::history(&caller.api.pool).await?))
}
