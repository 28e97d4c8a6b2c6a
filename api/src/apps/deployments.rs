use axum::Json;
use axum::response::Response;
use berm_core::apps::App;
use berm_core::apps::deployments::{self, Deploy, Deployment};
use berm_core::apps::servers::Stage;
use berm_core::engine::jobs::Work;
use berm_core::id::{AppId, DeploymentId};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::resource::{host_of, read};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query};
use crate::http::reply::{self, Result, Results};
use crate::router::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_deployment, list_deployments)).routes(routes!(unpublish_app))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewDeployment {
    /// Without one, all changes are committed first.
    commit_id: Option<String>,
}

impl Check for NewDeployment {
    fn check(&self) -> Checked {
        self.commit_id.iter().try_for_each(|id| check::length("commit_id", id, 1..=200))
    }
}

/// Build and start a commit in a sandbox of its own, and give it the traffic once it answers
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
    Ok(reply::results(deployments::list(&caller.api.pool, &id, paging.window()).await?))
}

/// Take the live deployment out of production
#[utoipa::path(post, path = "/api/apps/{id}/unpublish", tag = "Apps", responses((status = 200, body = App)))]
async fn unpublish_app(Id(id): Id<AppId>, request: Mutation) -> Result<Response> {
    let receipt = request
        .change(id.as_str(), &id, async |db, sandbox| deployments::unpublish(db, sandbox).await)
        .await?;
    Ok(request.answer(&receipt, read(&request.caller, &id)).await)
}
