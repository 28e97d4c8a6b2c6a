use axum::response::Response;
use berm_core::environments::forks::Fork;
use berm_core::workflows::work::Work;
use berm_types::envelopes::Data;
use berm_types::environments::{Environment, NewFork};
use berm_types::id::EnvironmentId;
use utoipa_axum::routes;

use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::Id;
use crate::http::reply::Result;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(fork_environment))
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
    responses((status = 201, description = "The new Environment, once its initial files are recorded.", body = Data<Environment>))
)]
async fn fork_environment(Id(id): Id<EnvironmentId>, request: Mutation<NewFork>) -> Result<Response> {
    request.require_key()?;
    let fork = Fork {
        child: EnvironmentId::random(),
        name: request.body.name.clone(),
        labels: request.body.labels.clone().unwrap_or_default(),
        snapshot_id: request.body.snapshot_id.clone(),
        memory: request.body.memory.unwrap_or(false),
        e2b: None,
    };
    request.submit(id.as_str(), Work::Fork(fork)).await
}
