use axum::Json;
use berm_core::id::AppId;
use berm_core::rpc::{GitMode, Operation};
use berm_protocol::agent::Reply;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::Check;
use crate::http::input::{Id, Query};
use crate::http::reply::Result;
use crate::router::Routes;
use crate::rpc;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(inspect_git))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct GitQuery {
    #[param(inline, default = "status")]
    mode: Option<GitMode>,
}

impl Check for GitQuery {}

#[derive(Serialize, ToSchema)]
struct GitOutput {
    /// The first 1 MiB of what Git printed.
    output: String,
    truncated: bool,
}

/// Show uncommitted changes, new files among them, or the history
#[utoipa::path(get, path = "/api/apps/{id}/git", tag = "Apps", params(GitQuery), responses((status = 200, body = GitOutput)))]
async fn inspect_git(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(query): Query<GitQuery>,
) -> Result<Json<GitOutput>> {
    let mut answers =
        rpc::visit(&caller, id.as_str(), Operation::Git(query.mode.unwrap_or(GitMode::Status))).await?;
    // It is the worker that bounds this.
    let (output, last) = answers.collect(usize::MAX).await?;
    Ok(Json(GitOutput { output: String::from_utf8(output)?, truncated: last == Reply::Count(1) }))
}
