//! A file for each resource.

mod apps;
mod checkpoints;
mod commands;
mod commits;
mod connections;
mod deployments;
mod environment_settings;
mod environments;
mod events;
mod files;
mod forks;
mod git;
mod images;
pub mod jobs;
mod logs;
mod previews;
mod projects;
mod run_output;
mod runs;
mod secrets;
mod service;
mod sessions;
mod specs;
mod terminal;
mod tokens;
mod usage;
mod workers;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::routing::{any, get};
use axum::{Router, middleware};
use berm_core::failure::{Code, Failure};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;

use crate::check::{self, Check, Checked};
use crate::reply::{self, Error};
use crate::{Api, console, mcp, openapi, revocation};

type Routes = OpenApiRouter<Api>;

#[derive(Serialize, ToSchema)]
pub struct Deleted {
    id: String,
    deleted: bool,
}

impl Deleted {
    pub fn of(id: &str) -> Self {
        Self { id: id.into(), deleted: true }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct OptionalName {
    #[schema(min_length = 1, max_length = 100)]
    name: Option<String>,
}

impl Check for OptionalName {
    fn check(&self) -> Checked {
        self.name.as_deref().map_or(Ok(()), check::name)
    }
}

pub fn router(api: Api) -> anyhow::Result<Router> {
    let resources = [
        apps::routes(),
        checkpoints::routes(),
        commands::routes(),
        commits::routes(),
        connections::routes(),
        deployments::routes(),
        environment_settings::routes(),
        environments::routes(),
        events::routes(),
        files::routes(),
        forks::routes(),
        git::routes(),
        images::routes(),
        jobs::routes(),
        logs::routes(),
        previews::routes(),
        projects::routes(),
        run_output::routes(),
        runs::routes(),
        secrets::routes(),
        service::routes(),
        sessions::routes(),
        terminal::routes(),
        tokens::routes(),
        usage::routes(),
        workers::routes(),
    ];
    let all = resources.into_iter().fold(Routes::with_openapi(openapi::Base::openapi()), Routes::merge);
    let (router, document) = all.split_for_parts();
    let document = serde_json::to_value(openapi::complete(document))?;
    let mcp = mcp::route(finish(router.clone(), api.clone()), &document)?;
    let document = ([(CONTENT_TYPE, "application/json")], Bytes::from(document.to_string()));
    let router = router
        .route("/openapi.json", get(document))
        .route("/mcp", mcp)
        .route("/api/apps/{id}/files/", any(files::refuse_empty_path))
        .route("/v1/environments/{id}/files/", any(files::refuse_empty_path));
    Ok(finish(router.merge(console::routes()), api))
}

fn finish(router: Router<Api>, api: Api) -> Router {
    router
        .fallback(async |uri: Uri| {
            Error::from(Failure::new(Code::NotFound, format!("No such route: {}", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method| {
            Error::from(Failure::new(Code::MethodNotAllowed, format!("This route does not take {method}.")))
        })
        .layer(middleware::from_fn(revocation::enforce))
        .layer(middleware::from_fn(reply::observe))
        .with_state(api)
}
