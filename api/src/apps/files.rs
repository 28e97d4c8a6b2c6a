//! The routes for an App's files. [`crate::files`] implements them.

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use berm_types::envelopes::Results;
use berm_types::files::{AppFile, Edited, Imported, ListedAppFile, NewContent, Replacement};
use berm_types::id::AppId;
use utoipa_axum::routes;

use crate::files::list::{self, FileQuery};
use crate::files::read::{self, ExportQuery, ReadQuery};
use crate::files::write::{self, EditQuery, ImportQuery};
use crate::files::{FilePath, PathRules, replace};
use crate::http::auth::Caller;
use crate::http::idempotency::Upload;
use crate::http::input::{Id, Query};
use crate::http::reply::{self, Result};
use crate::openapi::Binary;
use crate::state::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_app_files))
        .routes(routes!(read_app_file, write_app_file, edit_app_file, delete_app_file))
        .routes(routes!(export_app_files, import_app_files))
}

/// List or search files, except those that Git ignores
#[utoipa::path(get, path = "/api/apps/{id}/files", tag = "Apps", params(FileQuery), responses((status = 200, body = Results<ListedAppFile>)))]
async fn list_app_files(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(query): Query<FileQuery>,
) -> Result<Json<Results<ListedAppFile>>> {
    Ok(reply::results(list::list(&caller, id.as_str(), PathRules::App, query).await?))
}

/// Read a file, as JSON or as raw bytes
#[utoipa::path(
    get, path = "/api/apps/{id}/files/{*path}", tag = "Apps", params(ReadQuery, ("If-None-Match" = Option<String>, Header)),
    responses((status = 200, content((AppFile = "application/json"), (Binary = "application/octet-stream"))), (status = 304))
)]
async fn read_app_file(
    caller: Caller,
    Id(id): Id<AppId>,
    FilePath(path): FilePath,
    Query(query): Query<ReadQuery>,
    headers: HeaderMap,
) -> Result<Response> {
    read::read(&caller, id.as_str(), path, query, headers, Json).await
}

/// Create or replace a file
#[utoipa::path(
    put, path = "/api/apps/{id}/files/{*path}", tag = "Apps",
    params(EditQuery, ("If-Match" = Option<String>, Header), ("If-None-Match" = Option<String>, Header)),
    request_body(content((NewContent = "application/json"), (Binary = "application/octet-stream"))),
    responses((status = 200, body = Edited))
)]
async fn write_app_file(
    upload: Upload,
    Id(id): Id<AppId>,
    FilePath(path): FilePath,
    Query(query): Query<EditQuery>,
    body: Body,
) -> Result<Response> {
    write::write(upload, id.as_str(), path, query, body).await
}

/// Replace one exact piece of a text file
#[utoipa::path(
    patch, path = "/api/apps/{id}/files/{*path}", tag = "Apps", params(EditQuery, ("If-Match" = Option<String>, Header)),
    request_body = Replacement, responses((status = 200, body = Edited))
)]
async fn edit_app_file(
    upload: Upload,
    Id(id): Id<AppId>,
    FilePath(path): FilePath,
    Query(query): Query<EditQuery>,
    body: Body,
) -> Result<Response> {
    replace::replace(upload, id.as_str(), path, query, body).await
}

/// Delete a file, and any folders left empty
#[utoipa::path(
    delete, path = "/api/apps/{id}/files/{*path}", tag = "Apps", params(EditQuery, ("If-Match" = Option<String>, Header)),
    responses((status = 200, body = Edited))
)]
async fn delete_app_file(
    upload: Upload,
    Id(id): Id<AppId>,
    FilePath(path): FilePath,
    Query(query): Query<EditQuery>,
) -> Result<Response> {
    write::delete(upload, id.as_str(), path, query).await
}

/// Export the working folder, or a part of it, as a tar.zst
#[utoipa::path(get, path = "/api/apps/{id}/archive", tag = "Apps", params(ExportQuery), responses((status = 200, body = Binary, content_type = "application/zstd")))]
async fn export_app_files(
    caller: Caller,
    Id(id): Id<AppId>,
    Query(query): Query<ExportQuery>,
) -> Result<Response> {
    read::export(&caller, id.as_str(), PathRules::App, query).await
}

/// Import a tar archive (plain, gzip or zstd) into the working folder
#[utoipa::path(
    put, path = "/api/apps/{id}/archive", tag = "Apps", params(ImportQuery),
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 200, body = Imported))
)]
async fn import_app_files(
    upload: Upload,
    Id(id): Id<AppId>,
    Query(query): Query<ImportQuery>,
    body: Body,
) -> Result<Response> {
    write::import(upload, id.as_str(), PathRules::App, query, body).await
}
