use axum::Json;
use axum::response::Response;
use berm_core::apps::deployments::{self, Deploy};
use berm_core::workflows::deploy;
use berm_core::workflows::work::Work;
use berm_types::apps::{App, Deployment, NewDeployment, Stage};
use berm_types::envelopes::Results;
use berm_types::id::{AppId, DeploymentId};
use utoipa_axum::routes;

use super::resource::{host_of, read};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_deployment, list_deployments)).routes(routes!(unpublish_app))
}

impl Check for NewDeployment {
    fn check(&self) -> Checked {
        self.commit_id.iter().try_for_each(|id| check::length("commit_id", id, 1..=200))
    }
}

/// Build and start a commit in its own sandbox, and send traffic to the new server once it responds
#[utoipa::path(post, path = "/api/apps/{id}/deployments", tag = "Apps", request_body = NewDeployment, responses((status = 200, body = Deployment)))]
async fn create_deployment(Id(id): Id<AppId>, request: Mutation<NewDeployment>) -> Result<Response> {
    let deploy = Deploy {
        id: DeploymentId::random(),
        commit_id: request.body.commit_id.clone(),
        created_by: request.caller.token.id.to_string(),
        host: host_of(&request.caller, &id, Stage::Production).await?,
    };
    request.submit(id.as_str(), Work::Deploy(deploy)).await
}

/// List deployments
#[utoipa::path(get, path = "/api/apps/{id}/deployments", tag = "Apps", params(Paging), responses((status = 200, body = Results<Deployment>)))]
async fn list_deployments(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(paging): Query<Paging>,
) -> Result<Json<Results<Deployment>>> {
    caller.sandbox(id.as_str()).await?;
    Ok(reply::results(deployments::list(&mut *caller.db().await?, &id, paging.window()).await?))
}

/// Take the live deployment out of production
#[utoipa::path(post, path = "/api/apps/{id}/unpublish", tag = "Apps", responses((status = 200, body = App)))]
async fn unpublish_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    let receipt =
        request.change(id.as_str(), &id, async |db, sandbox| deploy::unpublish(db, sandbox).await).await?;
    Ok(request.respond(&receipt, read(&request.caller, &id)).await)
}
