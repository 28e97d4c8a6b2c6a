use axum::response::Response;
use berm_core::id::AppId;
use berm_core::jobs::Work;
use berm_core::servers::{Serve, Stage};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::apps::host_of;
use crate::check::Check;
use crate::gateway::Preview;
use crate::input::Id;
use crate::mutation::Mutation;
use crate::reply::Result;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(open_preview))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewPreview {
    /// Starts the dev server again, even if it runs.
    restart: Option<bool>,
}

impl Check for NewPreview {}

/// Start the dev server if need be, and get a signed URL for it
#[utoipa::path(post, path = "/api/apps/{id}/preview", tag = "Apps", request_body = NewPreview, responses((status = 200, body = Preview)))]
async fn open_preview(Id(id): Id<AppId>, request: Mutation<NewPreview>) -> Result<Response> {
    let serve = Serve {
        host: host_of(&request.caller, &id, Stage::Preview).await?,
        restart: request.body.restart.unwrap_or_default(),
        for_visitor: false,
    };
    request.submit(id.as_str(), Work::Serve(serve)).await
}
