use axum::Json;
use berm_core::apps::logs;
use berm_types::apps::{LogLine, Stage};
use berm_types::envelopes::Results;
use berm_types::id::AppId;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::{Check, Checked};
use crate::http::input::{Id, Paging, Query};
use crate::http::reply::{self, Result};
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_logs))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct LogQuery {
    #[param(inline)]
    source: Option<Stage>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<i64>,
    cursor: Option<String>,
}

impl LogQuery {
    fn paging(&self) -> Paging {
        Paging { limit: self.limit, cursor: self.cursor.clone() }
    }
}

impl Check for LogQuery {
    fn check(&self) -> Checked {
        self.paging().check()
    }
}

/// List log lines from the App's installs, builds and servers
#[utoipa::path(get, path = "/api/apps/{id}/logs", tag = "Apps", params(LogQuery), responses((status = 200, body = Results<LogLine>)))]
async fn list_logs(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(query): Query<LogQuery>,
) -> Result<Json<Results<LogLine>>> {
    caller.sandbox(id.as_str()).await?;
    Ok(reply::results(logs::list(&caller.api.pool, &id, query.source, query.paging().window()).await?))
}
