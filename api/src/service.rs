//! Health checks, and the identity of the caller.

use axum::Json;
use axum::extract::State;
use berm_types::accounts::Me;
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::input::{NoFields, Query};
use crate::http::reply::Result;
use crate::state::{Api, Routes};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(health)).routes(routes!(readiness)).routes(routes!(me))
}

/// Check that this API process is alive
#[utoipa::path(get, path = "/healthz", tag = "Service", responses((status = 200, body = String)))]
async fn health() -> &'static str {
    "ok\n"
}

/// Check that this API process can reach Postgres
#[utoipa::path(get, path = "/readyz", tag = "Service", responses((status = 200, body = String), (status = 503)))]
async fn readiness(State(api): State<Api>) -> Result<&'static str> {
    berm_core::db::now(&api.pool).await?;
    Ok("ok\n")
}

/// Read the caller's account and token
#[utoipa::path(get, path = "/api/me", tag = "Service", responses((status = 200, body = Me)))]
async fn me(Caller { token, .. }: Caller, _: Query<NoFields>) -> Json<Me> {
    let account_id = token.scope.account_id.clone();
    Json(Me {
        account_id,
        account_name: token.account_name,
        token_id: token.id,
        token_name: token.name,
        operator: token.operator,
        project_id: token.scope.narrowed_to(),
        app_id: token.scope.narrowed_to(),
    })
}
