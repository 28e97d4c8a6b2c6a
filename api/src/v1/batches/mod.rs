//! Batches. [`tasks`] has the routes of their tasks.

pub mod checks;
mod tasks;

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::batches::{self, LockedBatch, reading};
use berm_core::engine::idempotency::Receipt;
use berm_core::workflows::batches::requests;
use berm_types::batches::{Batch, BatchOptions, NewBatch, TaskSelection};
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::id::BatchId;
use sqlx::PgConnection;
use tokio::time::Instant;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, NameSearch, Query, Wait};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_batch, list_batches))
        .routes(routes!(get_batch, change_batch, delete_batch))
        .routes(routes!(cancel_batch))
        .routes(routes!(retry_batch))
        .merge(tasks::routes())
}

async fn read(caller: &Caller, id: &BatchId) -> Result<Json<Data<Batch>>> {
    Ok(reply::data(reading::get(&caller.api.pool, caller.scope(), id).await?))
}

/// Records a change to the locked batch, has the batch advanced, and responds with the batch.
async fn change<T>(
    request: &Mutation<T>,
    id: &BatchId,
    record: impl AsyncFnOnce(&mut PgConnection, &LockedBatch) -> anyhow::Result<()>,
) -> Result<Response> {
    let record_and_advance = async |db: &mut PgConnection| {
        let batch = batches::find_and_lock(db, request.caller.scope(), id).await?;
        record(db, &batch).await?;
        Ok(batches::begin_round(db, &batch).await?)
    };
    let receipt = request.record_once(Receipt::of(id, None), record_and_advance).await?;
    request.caller.api.batch_round_queued.notify_one();
    Ok(request.respond(&receipt, read(&request.caller, id)).await)
}

/// Waits until `has_news` is true, the batch can end no further task by itself, or `limit` has passed.
async fn wait_for_news<F: Future<Output = Result<bool>>>(
    caller: &Caller,
    id: &BatchId,
    limit: Duration,
    has_news: impl Fn() -> F,
) -> Result<()> {
    let api = &caller.api;
    let deadline = Instant::now() + limit;
    let mut waiter = api.waiters.subscribe(id.as_str());
    while reading::is_under_way(&api.pool, caller.scope(), id).await? {
        if Instant::now() >= deadline || api.shutdown.is_cancelled() || has_news().await? {
            break;
        }
        waiter.wait(deadline - Instant::now()).await;
    }
    Ok(())
}

/// Create a batch, which runs each of its tasks in a fork
#[utoipa::path(
    post, path = "/v1/batches", tag = "Batches", request_body = NewBatch, responses((status = 201, body = Data<Batch>))
)]
async fn create_batch(request: Mutation<NewBatch>) -> Result<Response> {
    let caller = &request.caller;
    let id = BatchId::random();
    let record = async |db: &mut PgConnection| {
        let batch = requests::create(db, &caller.api.key, caller.scope(), &id, &request.body).await?;
        Ok(batches::begin_round(db, &batch).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    caller.api.batch_round_queued.notify_one();
    let created = async { Ok((StatusCode::CREATED, read(caller, &receipt.resource()?).await?)) };
    Ok(request.respond(&receipt, created).await)
}

/// List batches
#[utoipa::path(get, path = "/v1/batches", tag = "Batches", params(NameSearch), responses((status = 200, body = List<Batch>)))]
async fn list_batches(caller: Caller, Query(query): Query<NameSearch>) -> Result<Json<List<Batch>>> {
    let window = query.paging().window();
    Ok(reply::list(reading::list(&caller.api.pool, caller.scope(), query.search.as_deref(), window).await?))
}

/// Read a batch, or wait until it has finished or has come to a halt
#[utoipa::path(get, path = "/v1/batches/{id}", tag = "Batches", params(Wait), responses((status = 200, body = Data<Batch>)))]
async fn get_batch(
    caller: Caller,
    Id(id): Id<BatchId>,
    Query(wait): Query<Wait>,
) -> Result<Json<Data<Batch>>> {
    wait_for_news(&caller, &id, wait.limit(), || async { Ok(false) }).await?;
    read(&caller, &id).await
}

/// Change a batch's options, which also pauses or resumes it
#[utoipa::path(
    patch, path = "/v1/batches/{id}", tag = "Batches", request_body = BatchOptions,
    responses((status = 200, body = Data<Batch>))
)]
async fn change_batch(Id(id): Id<BatchId>, request: Mutation<BatchOptions>) -> Result<Response> {
    let key = &request.caller.api.key;
    change(&request, &id, async |db, batch| batches::set_options(db, key, batch, &request.body).await).await
}

/// Cancel a batch's queued and running tasks
#[utoipa::path(
    post, path = "/v1/batches/{id}/cancel", tag = "Batches", request_body = TaskSelection,
    responses((status = 200, body = Data<Batch>))
)]
async fn cancel_batch(Id(id): Id<BatchId>, request: Mutation<TaskSelection>) -> Result<Response> {
    change(&request, &id, async |db, batch| requests::cancel(db, batch, request.body.tasks.as_deref()).await)
        .await
}

/// Run a batch's ended tasks again, each in a new fork, and drop their results
#[utoipa::path(
    post, path = "/v1/batches/{id}/retry", tag = "Batches", request_body = TaskSelection,
    responses((status = 200, body = Data<Batch>))
)]
async fn retry_batch(Id(id): Id<BatchId>, request: Mutation<TaskSelection>) -> Result<Response> {
    change(&request, &id, async |db, batch| requests::retry(db, batch, request.body.tasks.as_deref()).await)
        .await
}

/// Delete a batch with its results, its checkpoint and its running tasks. Kept forks stay
#[utoipa::path(delete, path = "/v1/batches/{id}", tag = "Batches", responses((status = 200, body = Data<Deleted>)))]
async fn delete_batch(Id(id): Id<BatchId>, request: Mutation) -> Result<Response> {
    let record = async |db: &mut PgConnection| {
        let batch = batches::find_and_lock(db, request.caller.scope(), &id).await?;
        Ok(requests::delete(db, &batch).await?)
    };
    let receipt = request.record_once(Receipt::of(&id, None), record).await?;
    Ok(request.respond_deleted(&receipt).await)
}
