use axum::Json;
use axum::response::Response;
use berm_core::engine::checkpoints;
use berm_core::environments::rollbacks::Rollback;
use berm_core::workflows::work::Work;
use berm_types::checkpoints::{Checkpoint, NewCheckpoint, NewRollback};
use berm_types::envelopes::{Data, Deleted, List};
use berm_types::environments::Environment;
use berm_types::id::EnvironmentId;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, ItemId, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_checkpoint, list_checkpoints))
        .routes(routes!(delete_checkpoint))
        .routes(routes!(roll_back))
}

impl Check for NewCheckpoint {
    fn check(&self) -> Checked {
        self.name.as_deref().map_or(Ok(()), check::name)
    }
}

/// Checkpoint an Environment's files, and optionally its memory
#[utoipa::path(
    post, path = "/v1/environments/{id}/checkpoints", tag = "Environments", request_body = NewCheckpoint,
    responses((status = 201, body = Data<Checkpoint>))
)]
async fn create_checkpoint(Id(id): Id<EnvironmentId>, request: Mutation<NewCheckpoint>) -> Result<Response> {
    let NewCheckpoint { name, memory } = request.body.clone();
    request.submit(id.as_str(), Work::Checkpoint { name, memory: memory.unwrap_or(false) }).await
}

/// List an Environment's checkpoints
#[utoipa::path(
    get, path = "/v1/environments/{id}/checkpoints", tag = "Environments", params(Paging),
    responses((status = 200, body = List<Checkpoint>))
)]
async fn list_checkpoints(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Checkpoint>>> {
    let sandbox = caller.sandbox(id.as_str()).await?.id;
    Ok(reply::list(checkpoints::list(&caller.api.pool, &sandbox, paging.window()).await?))
}

/// Delete a checkpoint, other than the initial checkpoint or the current checkpoint
#[utoipa::path(
    delete, path = "/v1/environments/{id}/checkpoints/{snapshotId}", tag = "Environments",
    responses((status = 200, body = Data<Deleted>))
)]
async fn delete_checkpoint(
    Id(id): Id<EnvironmentId>,
    ItemId(checkpoint): ItemId,
    request: Mutation,
) -> Result<Response> {
    let receipt = request
        .change(id.as_str(), &checkpoint, async |db, sandbox| {
            checkpoints::delete(db, sandbox, &checkpoint).await
        })
        .await?;
    Ok(request.respond_deleted(&receipt).await)
}

impl Check for NewRollback {
    fn check(&self) -> Checked {
        check::length("snapshotId", &self.snapshot_id, 1..=200)
    }
}

/// Checkpoint the current files, end all processes, and restore an earlier checkpoint
#[utoipa::path(
    post, path = "/v1/environments/{id}/rollbacks", tag = "Environments", request_body = NewRollback,
    responses((status = 200, body = Data<Environment>))
)]
async fn roll_back(Id(id): Id<EnvironmentId>, request: Mutation<NewRollback>) -> Result<Response> {
    let rollback = Rollback {
        snapshot_id: request.body.snapshot_id.clone(),
        expected_revision: request.body.expected_revision,
        memory: request.body.memory.unwrap_or(false),
    };
    request.submit(id.as_str(), Work::Rollback(rollback)).await
}
