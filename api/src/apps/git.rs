use axum::Json;
use berm_protocol::agent::Reply;
use berm_protocol::rpc::Operation;
use berm_types::apps::{GitMode, GitOutput};
use berm_types::id::AppId;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::check::Check;
use crate::http::input::{Id, Query};
use crate::http::reply::Result;
use crate::rpc;
use crate::state::Routes;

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
