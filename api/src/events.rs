//! A sandbox's lifecycle events, for both `/api` and `/v1`.

use axum::Json;
use berm_core::engine::events::{self, Event};
use berm_types::envelopes::{List, Results};
use berm_types::events::{AppEvent, EnvironmentEvent};
use berm_types::id::{AppId, EnvironmentId};
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::input::{Id, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_app_events)).routes(routes!(list_environment_events))
}

fn for_app(Event { id, kind, reason, message, created_at, .. }: Event) -> AppEvent {
    AppEvent { id, kind, reason, message, created_at }
}

fn for_environment(Event { id, kind, reason, message, created_at, .. }: Event) -> EnvironmentEvent {
    EnvironmentEvent { id, kind, reason, message, created_at }
}

/// List an App's lifecycle events
#[utoipa::path(
    get, path = "/api/apps/{id}/events", tag = "Apps", params(Paging),
    responses((status = 200, body = Results<AppEvent>))
)]
async fn list_app_events(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(paging): Query<Paging>,
) -> Result<Json<Results<AppEvent>>> {
    let sandbox = caller.sandbox(id.as_str()).await?.id;
    Ok(reply::results(events::list(&caller.api.pool, &sandbox, paging.window()).await?.map(for_app)))
}

/// List an Environment's lifecycle events
#[utoipa::path(
    get, path = "/v1/environments/{id}/events", tag = "Environments", params(Paging),
    responses((status = 200, body = List<EnvironmentEvent>))
)]
async fn list_environment_events(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<EnvironmentEvent>>> {
    let sandbox = caller.sandbox(id.as_str()).await?.id;
    Ok(reply::list(events::list(&caller.api.pool, &sandbox, paging.window()).await?.map(for_environment)))
}
