use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use berm_core::environments::sessions;
use berm_types::envelopes::{Data, List, OptionalName};
use berm_types::id::{EnvironmentId, SessionId};
use berm_types::runs::Session;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::idempotency::Mutation;
use crate::http::input::{Id, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_session, list_sessions))
}

/// Create a Session
#[utoipa::path(
    post, path = "/v1/environments/{id}/sessions", tag = "Runs", request_body = OptionalName,
    responses((status = 201, body = Data<Session>))
)]
async fn create_session(
    Id(environment): Id<EnvironmentId>,
    request: Mutation<OptionalName>,
) -> Result<Response> {
    let id = SessionId::random();
    let name = request.body.name.as_deref();
    let receipt = request
        .change(environment.as_str(), &id, async |db, _| sessions::create(db, &environment, &id, name).await)
        .await?;
    let read = async {
        let session =
            sessions::get(&mut *request.caller.db().await?, &environment, receipt.resource_id()).await?;
        Ok((StatusCode::CREATED, reply::data(session)))
    };
    Ok(request.respond(&receipt, read).await)
}

/// List an Environment's Sessions
#[utoipa::path(get, path = "/v1/environments/{id}/sessions", tag = "Runs", params(Paging), responses((status = 200, body = List<Session>)))]
async fn list_sessions(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Session>>> {
    caller.sandbox(id.as_str()).await?;
    Ok(reply::list(sessions::list(&caller.api.pool, &id, paging.window()).await?))
}
