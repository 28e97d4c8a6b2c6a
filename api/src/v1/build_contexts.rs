//! The files that a Dockerfile copies from. They are named by their hash, so a client uploads them only once.

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use berm_core::builds::scratch_files;
use berm_types::builds::BuildContext;
use berm_types::envelopes::Data;
use berm_types::failure::{Code, Failure};
use utoipa_axum::routes;

use crate::http::auth::Caller;
use crate::http::body::BodyReader;
use crate::http::check::{self, Checked};
use crate::http::input::{Id, NoFields, Query};
use crate::http::reply::{self, Result};
use crate::openapi::Binary;
use crate::scratch;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(upload_build_context, get_build_context))
}

pub fn check_sha256(field: &str, text: &str) -> Checked {
    let is_hash = text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    check::require(is_hash, field, "must be a SHA-256, as 64 hex digits in lower case")
}

/// Upload a build's context as a tar archive, plain or compressed
#[utoipa::path(
    put, path = "/v1/build-contexts/{sha256}", tag = "Builds",
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 201, body = Data<BuildContext>))
)]
async fn upload_build_context(
    caller: Caller,
    Id(sha256): Id<String>,
    _: Query<NoFields>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Data<BuildContext>>)> {
    let account = caller.require_account_scope("builds images")?;
    check_sha256("sha256", &sha256)?;
    let mut body =
        BodyReader::new(&headers, body, caller.api.settings.build_context_mib << 20, Code::PayloadTooLarge)?;
    caller.action.record_alone(&caller.api.pool).await?;
    let file = scratch::store(&caller.api, account, &sha256, &mut body, Some(&sha256)).await?;
    Ok((StatusCode::CREATED, reply::data(BuildContext { sha256, bytes: file.bytes })))
}

/// Check whether a context has been uploaded, and keep it for another day
#[utoipa::path(get, path = "/v1/build-contexts/{sha256}", tag = "Builds", responses((status = 200, body = Data<BuildContext>)))]
async fn get_build_context(
    caller: Caller,
    Id(sha256): Id<String>,
    _: Query<NoFields>,
) -> Result<Json<Data<BuildContext>>> {
    let account = caller.require_account_scope("builds images")?;
    check_sha256("sha256", &sha256)?;
    let file = scratch_files::take_into_use(&mut *caller.db().await?, account, &sha256).await?;
    Ok(reply::data(BuildContext { sha256, bytes: file.ok_or(Failure::not_found("build context"))?.bytes }))
}
