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

/// Show the history, or uncommitted changes including new files
#[utoipa::path(get, path = "/api/apps/{id}/git", tag = "Apps", params(GitQuery), responses((status = 200, body = GitOutput)))]
async fn inspect_git(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(query): Query<GitQuery>,
) -> Result<Json<GitOutput>> {
    let mut replies =
        rpc::call_sandbox(&caller, id.as_str(), Operation::Git(query.mode.unwrap_or(GitMode::Status)))
            .await?;
    // The worker limits the size of this output, and ends with `Count(1)` if it truncated the output.
    let (output, last) = replies.collect(usize::MAX).await?;
    Ok(Json(GitOutput { output: String::from_utf8(output)?, truncated: last == Reply::Count(1) }))
}
