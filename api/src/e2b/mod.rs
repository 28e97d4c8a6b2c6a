//! E2B's protocol, as a translation onto Environments, processes, files and jobs.
//!
//! E2B has two kinds of routes, and both are served on the API's own address:
//!
//! - The *control* routes create, list, pause and kill sandboxes. They take an API token as `X-API-KEY`.
//! - The *agent* routes run processes and handle files. E2B serves them from inside each sandbox. They name
//!   their sandbox in a header, and take that sandbox's access token.
//!
//! The gateway serves the other ports of a sandbox.

mod agent_caller;
mod creation;
mod downloads;
mod filesystem;
mod forks;
pub mod lifecycle;
mod listing;
mod multipart;
mod network;
mod process_events;
mod processes;
pub mod sandbox_tokens;
pub mod signatures;
mod starting;
mod templates;
mod unsupported;
mod uploads;
pub mod views;

use axum::Router;
use axum::extract::Request;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post, put};
use berm_core::environments::e2b::{self, E2bSandbox};

use crate::http::auth::Caller;
use crate::http::idempotency::KEY_HEADER;
use crate::http::reply::Result;
use crate::state::Api;

/// The header in which a request to an agent route or a port names its sandbox.
pub const ID_HEADER: &str = "e2b-sandbox-id";

pub fn routes() -> Router<Api> {
    control_routes().merge(templates::routes()).merge(agent_routes()).merge(unsupported::routes())
}

fn control_routes() -> Router<Api> {
    let no_blind_retry = || middleware::from_fn(forbid_retry_without_key);
    Router::new()
        .route("/sandboxes", post(creation::create).layer(no_blind_retry()))
        .route("/v2/sandboxes", post(creation::create).layer(no_blind_retry()).get(listing::list))
        .route("/sandboxes/{id}", get(listing::describe).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/network", put(network::replace))
        .route("/sandboxes/{id}/metrics", get(listing::metrics))
        .route("/sandboxes/{id}/fork", post(forks::fork).layer(no_blind_retry()))
        .route("/sandboxes/{id}/snapshots", post(forks::create_snapshot).layer(no_blind_retry()))
        .route("/snapshots", get(forks::list_snapshots))
}

fn agent_routes() -> Router<Api> {
    let files = get(downloads::download).post(uploads::upload).options(StatusCode::NO_CONTENT);
    Router::new()
        .route("/health", get(agent_caller::health))
        .route("/files", files.layer(middleware::map_response(allow_any_origin)))
        .route("/process.Process/Start", post(processes::start))
        .route("/process.Process/Connect", post(processes::connect))
        .route("/process.Process/List", post(processes::list))
        .route("/process.Process/SendInput", post(processes::send_input))
        .route("/process.Process/StreamInput", post(processes::stream_input))
        .route("/process.Process/CloseStdin", post(processes::close_stdin))
        .route("/process.Process/Update", post(processes::resize))
        .route("/process.Process/SendSignal", post(processes::send_signal))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_folder))
        .route("/filesystem.Filesystem/Move", post(filesystem::move_path))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(filesystem::watch))
        .route("/filesystem.Filesystem/CreateWatcher", post(filesystem::create_watcher))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(filesystem::take_events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(filesystem::remove_watcher))
}

/// E2B's SDKs repeat a request after a server error. Without a key, that could make a second sandbox.
async fn forbid_retry_without_key(request: Request, next: Next) -> Response {
    let has_key = request.headers().contains_key(KEY_HEADER);
    let mut response = next.run(request).await;
    if !has_key && response.status().is_server_error() {
        response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
    }
    response
}

/// Signed URLs are meant for browsers. `/files` takes no cookie, so any page may call it.
async fn allow_any_origin(mut response: Response) -> Response {
    for name in [ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_HEADERS] {
        response.headers_mut().insert(name, HeaderValue::from_static("*"));
    }
    response
}

/// Finds a sandbox within the token's scope.
async fn find(caller: &Caller, id: &str) -> Result<E2bSandbox> {
    Ok(e2b::find(&mut *caller.db().await?, caller.scope(), id).await?)
}
