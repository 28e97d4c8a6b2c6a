//! The routes for an Environment's files. [`crate::files`] implements them.

use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use berm_types::envelopes::{Data, List};
use berm_types::files::{Edited, EnvironmentFile, Imported, ListedEnvironmentFile, NewContent, Replacement};
use berm_types::id::EnvironmentId;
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
        .routes(routes!(list_environment_files))
        .routes(routes!(
            read_environment_file,
            write_environment_file,
            edit_environment_file,
            delete_environment_file
        ))
        .routes(routes!(export_environment_files, import_environment_files))
}

/// List or search files, except those that Git ignores
#[utoipa::path(get, path = "/v1/environments/{id}/files", tag = "Environments", params(FileQuery), responses((status = 200, body = List<ListedEnvironmentFile>)))]
async fn list_environment_files(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(query): Query<FileQuery>,
) -> Result<Json<List<ListedEnvironmentFile>>> {
    Ok(reply::list(list::list(&caller, id.as_str(), PathRules::Environment, query).await?.map(Into::into)))
}

/// Read a file, as JSON or as raw bytes
#[utoipa::path(
    get, path = "/v1/environments/{id}/files/{*path}", tag = "Environments", params(ReadQuery, ("If-None-Match" = Option<String>, Header)),
    responses((status = 200, content((Data<EnvironmentFile> = "application/json"), (Binary = "application/octet-stream"))), (status = 304))
)]
async fn read_environment_file(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    FilePath(path): FilePath,
    Query(query): Query<ReadQuery>,
    headers: HeaderMap,
) -> Result<Response> {
    read::read(&caller, id.as_str(), path, query, headers, |text| reply::data(EnvironmentFile::from(text)))
        .await
}

/// Create or replace a file
#[utoipa::path(
    put, path = "/v1/environments/{id}/files/{*path}", tag = "Environments",
    params(EditQuery, ("If-Match" = Option<String>, Header), ("If-None-Match" = Option<String>, Header)),
    request_body(content((NewContent = "application/json"), (Binary = "application/octet-stream"))),
    responses((status = 200, body = Data<Edited>))
)]
async fn write_environment_file(
    upload: Upload,
    Id(id): Id<EnvironmentId>,
    FilePath(path): FilePath,
    Query(query): Query<EditQuery>,
    body: Body,
) -> Result<Response> {
    write::write(upload, id.as_str(), path, query, body).await
}

/// Replace one exact piece of a text file
#[utoipa::path(
    patch, path = "/v1/environments/{id}/files/{*path}", tag = "Environments", params(EditQuery, ("If-Match" = Option<String>, Header)),
    request_body = Replacement, responses((status = 200, body = Data<Edited>))
)]
async fn edit_environment_file(
    upload: Upload,
    Id(id): Id<EnvironmentId>,
    FilePath(path): FilePath,
    Query(query): Query<EditQuery>,
    body: Body,
) -> Result<Response> {
    replace::replace(upload, id.as_str(), path, query, body).await
}

/// Delete a file, and any folders left empty
#[utoipa::path(
    delete, path = "/v1/environments/{id}/files/{*path}", tag = "Environments", params(EditQuery, ("If-Match" = Option<String>, Header)),
    responses((status = 200, body = Data<Edited>))
)]
async fn delete_environment_file(
    upload: Upload,
    Id(id): Id<EnvironmentId>,
    FilePath(path): FilePath,
    Query(query): Query<EditQuery>,
) -> Result<Response> {
    write::delete(upload, id.as_str(), path, query).await
}

/// Export the working folder, or a part of it, as a tar.zst
#[utoipa::path(get, path = "/v1/environments/{id}/archive", tag = "Environments", params(ExportQuery), responses((status = 200, body = Binary, content_type = "application/zstd")))]
async fn export_environment_files(
    caller: Caller,
    Id(id): Id<EnvironmentId>,
    Query(query): Query<ExportQuery>,
) -> Result<Response> {
    read::export(&caller, id.as_str(), PathRules::Environment, query).await
}

/// Import a tar archive (plain, gzip or zstd) into the working folder
#[utoipa::path(
    put, path = "/v1/environments/{id}/archive", tag = "Environments", params(ImportQuery),
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 200, body = Data<Imported>))
)]
async fn import_environment_files(
    upload: Upload,
    Id(id): Id<EnvironmentId>,
    Query(query): Query<ImportQuery>,
    body: Body,
) -> Result<Response> {
    write::import(upload, id.as_str(), PathRules::Environment, query, body).await
}
