//! A file for each resource.

mod apps;
mod checkpoints;
mod commands;
mod commits;
mod environments;
mod events;
mod forks;
mod images;
pub mod jobs;
mod runs;
mod service;
mod specs;

use axum::http::{Method, Uri};
use axum::routing::get;
use axum::{Json, Router, middleware};
use berm_core::failure::{Code, Failure};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;

use crate::reply::{self, Error};
use crate::{Api, openapi};

type Routes = OpenApiRouter<Api>;

#[derive(Serialize, ToSchema)]
struct Deleted {
    id: String,
    deleted: bool,
}

pub fn router(api: Api) -> Router {
    let resources = [
        apps::routes(),
        checkpoints::routes(),
        commands::routes(),
        commits::routes(),
        environments::routes(),
        events::routes(),
        forks::routes(),
        images::routes(),
        jobs::routes(),
        runs::routes(),
        service::routes(),
    ];
    let all = resources.into_iter().fold(Routes::with_openapi(openapi::Base::openapi()), Routes::merge);
    let (router, document) = all.split_for_parts();
    router
        .route("/openapi.json", get(Json(openapi::complete(document))))
        .fallback(async |uri: Uri| {
            Error::from(Failure::new(Code::NotFound, format!("No such route: {}", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method| {
            Error::from(Failure::new(Code::MethodNotAllowed, format!("This route does not take {method}.")))
        })
        .layer(middleware::from_fn(reply::observe))
        .with_state(api)
}
