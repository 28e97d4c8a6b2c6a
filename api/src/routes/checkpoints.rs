use axum::Json;
use axum::response::Response;
use berm_core::checkpoints::{self, Checkpoint};
use berm_core::environments;
use berm_core::id::EnvironmentId;
use berm_core::jobs::Work;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::auth::Caller;
use crate::check::{self, Check, Checked};
use crate::input::{Id, Paging, Query};
use crate::mutation::{Mutation, Owner};
use crate::reply::{self, Data, List, Result};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_checkpoint, list_checkpoints))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewCheckpoint {
    #[schema(min_length = 1, max_length = 100)]
    name: Option<String>,
}

impl Check for NewCheckpoint {
    fn check(&self) -> Checked {
        self.name.as_deref().map_or(Ok(()), check::name)
    }
}

/// Checkpoint an Environment's files
#[utoipa::path(
    post, path = "/v1/environments/{id}/checkpoints", tag = "Environments", request_body = NewCheckpoint,
    responses((status = 201, body = Data<Checkpoint>))
)]
async fn create_checkpoint(Id(id): Id<EnvironmentId>, request: Mutation<NewCheckpoint>) -> Result<Response> {
    request.submit(Owner::Environment(id), Work::Checkpoint { name: request.body.name.clone() }).await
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
    let sandbox = environments::sandbox_id(&mut *caller.db().await?, caller.account(), &id).await?;
    Ok(reply::list(checkpoints::list(&caller.api.pool, &sandbox, paging.window()).await?))
}
