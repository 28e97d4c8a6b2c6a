use axum::Json;
use berm_core::engine::events::{self, EventKind, Reason};
use berm_core::id::{AppId, EnvironmentId, EventId};
use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::input::{Id, Paging, Query};
use crate::http::reply::{self, List, Result, Results};
use crate::router::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_app_events)).routes(routes!(list_environment_events))
}

/// The same event, spelled for one surface.
macro_rules! event_view {
    ($name:ident, $spelling:tt) => {
        #[derive(Serialize, ToSchema)]
        #[serde(rename_all = $spelling)]
        struct $name {
            id: EventId,
            kind: EventKind,
            reason: Reason,
            message: Option<String>,
            created_at: DateTime<Utc>,
        }

        impl From<events::Event> for $name {
            fn from(events::Event { id, kind, reason, message, created_at, .. }: events::Event) -> Self {
                Self { id, kind, reason, message, created_at }
            }
        }
    };
}

event_view!(AppEvent, "snake_case");
event_view!(EnvironmentEvent, "camelCase");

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
    Ok(reply::results(events::list(&caller.api.pool, &sandbox, paging.window()).await?.map(AppEvent::from)))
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
    Ok(reply::list(
        events::list(&caller.api.pool, &sandbox, paging.window()).await?.map(EnvironmentEvent::from),
    ))
}
