//! The parts of E2B that berm lacks. Each is refused with 400, because the SDKs take a 404 to mean that one
//! resource is missing.

use axum::Router;
use axum::routing::{MethodRouter, any};
use berm_types::failure::{Code, Failure};
use serde_json::Value;

use crate::http::check::{self, Checked};
use crate::http::reply::Error;
use crate::state::Api;

pub fn routes() -> Router<Api> {
    let with_all_below = |path: &str, handler: MethodRouter<Api>| {
        Router::new().route(path, handler.clone()).route(&format!("{path}/{{*rest}}"), handler)
    };
    Router::new()
        .merge(with_all_below("/volumes", any(volumes)))
        .merge(with_all_below("/volumecontent", any(volumes)))
        .merge(with_all_below("/secrets", any(secrets)))
        .route("/process.Process/{method}", any(method))
        .route("/filesystem.Filesystem/{method}", any(method))
}

async fn volumes() -> Error {
    Failure::invalid("berm has no volumes. To share files between sandboxes, start them from a snapshot.")
        .into()
}

async fn secrets() -> Error {
    Failure::invalid("berm has no store for E2B's secrets. Put a secret in `envVars`, or in `network.rules`.")
        .into()
}

async fn method() -> Error {
    Failure::new(Code::MethodNotAllowed, "berm does not have this method.").into()
}

/// Refuses a field that asks for something. Null, an empty list and an empty object ask for nothing.
pub fn field(name: &str, value: &Value) -> Checked {
    let is_empty = match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    };
    check::require(is_empty, name, "is not supported by berm")
}
