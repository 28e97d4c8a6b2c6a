use axum::response::Response;
use berm_core::engine::jobs::Work;
use berm_core::environments::forks::Fork;
use berm_core::environments::{Environment, Labels};
use berm_core::id::EnvironmentId;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::Id;
use crate::http::reply::{Data, Result};
use crate::router::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(fork_environment))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NewFork {
    #[schema(min_length = 1, max_length = 100)]
    name: String,
    /// A checkpoint of the source. Without one, the fork has the source's current files.
    #[schema(min_length = 1, max_length = 200)]
    snapshot_id: Option<String>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    labels: Option<Labels>,
}

impl Check for NewFork {
    fn check(&self) -> Checked {
        check::name(&self.name)?;
        self.snapshot_id.iter().try_for_each(|id| check::length("snapshotId", id, 1..=200))?;
        self.labels.iter().try_for_each(check::labels)
    }
}

/// Fork an Environment that has no Run or checkpoint pending
#[utoipa::path(
    post, path = "/v1/environments/{id}/forks", tag = "Environments", request_body = NewFork,
    responses((status = 201, description = "The child, once its files are fixed.", body = Data<Environment>))
)]
async fn fork_environment(Id(id): Id<EnvironmentId>, request: Mutation<NewFork>) -> Result<Response> {
    request.require_key()?;
    let fork = Fork {
        child: EnvironmentId::random(),
        name: request.body.name.clone(),
        labels: request.body.labels.clone().unwrap_or_default(),
        snapshot_id: request.body.snapshot_id.clone(),
    };
    request.submit(id.as_str(), Work::Fork(fork)).await
}
