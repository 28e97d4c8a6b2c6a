//! Assembles all routes into one router.

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::routing::{any, get};
use axum::{Router, middleware};
use berm_types::failure::{Code, Failure};
use utoipa::OpenApi;

use crate::http::reply::{self, Error};
use crate::http::revocation;
use crate::state::{Api, Routes};
use crate::{apps, console, e2b, events, fairness, files, mcp, openapi, service, v1};

pub fn router(api: Api) -> anyhow::Result<Router> {
    let resources = [
        apps::resource::routes(),
        v1::account_events::routes(),
        v1::audit::routes(),
        v1::batches::routes(),
        v1::build_contexts::routes(),
        v1::builds::routes(),
        v1::checkpoints::routes(),
        apps::commands::routes(),
        apps::commits::routes(),
        v1::connections::routes(),
        apps::deployments::routes(),
        v1::diffs::routes(),
        v1::environment_settings::routes(),
        v1::environments::routes(),
        events::routes(),
        apps::files::routes(),
        v1::files::routes(),
        v1::forks::routes(),
        apps::git::routes(),
        v1::images::routes(),
        v1::jobs::routes(),
        apps::logs::routes(),
        apps::previews::routes(),
        v1::ports::routes(),
        v1::process_io::routes(),
        v1::processes::routes(),
        v1::projects::routes(),
        v1::run_output::routes(),
        v1::runs::routes(),
        apps::secrets::routes(),
        service::routes(),
        v1::sessions::routes(),
        v1::terminal::routes(),
        v1::tokens::routes(),
        v1::usage::routes(),
        v1::webhooks::routes(),
        v1::workers::routes(),
    ];
    let all =
        resources.into_iter().fold(Routes::with_openapi(openapi::BaseDocument::openapi()), Routes::merge);
    let (router, document) = all.split_for_parts();
    let document = serde_json::to_value(openapi::complete(document))?;
    let mcp = mcp::route(with_middleware(router.clone(), api.clone()), &document)?;
    let document = ([(CONTENT_TYPE, "application/json")], Bytes::from(document.to_string()));
    let router = router
        .route("/openapi.json", get(document))
        .route("/mcp", mcp)
        .route("/api/apps/{id}/files/", any(files::refuse_empty_path))
        .route("/v1/environments/{id}/files/", any(files::refuse_empty_path));
    Ok(with_middleware(router.merge(console::routes()).merge(e2b::routes()), api))
}

/// Adds the 404 and 405 fallbacks, the middleware and the state.
fn with_middleware(router: Router<Api>, api: Api) -> Router {
    router
        .fallback(async |uri: Uri| {
            Error::from(Failure::new(Code::NotFound, format!("No such route: {}", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method| {
            Error::from(Failure::new(Code::MethodNotAllowed, format!("This route does not take {method}.")))
        })
        .layer(middleware::from_fn(fairness::hold_slot))
        .layer(middleware::from_fn(revocation::enforce))
        .layer(middleware::from_fn(reply::observe))
        .with_state(api)
}
