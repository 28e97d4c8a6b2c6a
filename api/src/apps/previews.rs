use axum::response::Response;
use berm_core::apps::servers::Serve;
use berm_core::workflows::work::Work;
use berm_types::apps::{NewPreview, Preview, Stage};
use berm_types::id::AppId;
use utoipa_axum::routes;

use super::resource::host_of;
use crate::http::check::Check;
use crate::http::idempotency::Mutation;
use crate::http::input::Id;
use crate::http::reply::Result;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(open_preview))
}

impl Check for NewPreview {}

/// Start the dev server if necessary, and get a signed preview URL
#[utoipa::path(post, path = "/api/apps/{id}/preview", tag = "Apps", request_body = NewPreview, responses((status = 200, body = Preview)))]
async fn open_preview(Id(id): Id<AppId>, request: Mutation<NewPreview>) -> Result<Response> {
    let serve = Serve {
        host: host_of(&request.caller, &id, Stage::Preview).await?,
        restart: request.body.restart.unwrap_or_default(),
        for_visitor: false,
    };
    request.submit(id.as_str(), Work::Serve(serve)).await
}
