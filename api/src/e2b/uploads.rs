//! `POST /files`: writes one file or several, as one job. The contents go to the store first, one after the
//! other, so a request that breaks off writes nothing.

use std::io;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use berm_protocol::filesystem::{Entry, FileMetadata, PathChange, UploadedFile};
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_storage::{Object, Writer};
use berm_types::failure::{Code, Failure};
use berm_types::id::JobId;
use futures::TryStreamExt;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader};

use super::agent_caller::{FileCaller, check_path};
use super::multipart::Parts;
use crate::fairness;
use crate::files::write::store_failure;
use crate::http::body::{BodyReader, has_media_type};
use crate::http::check;
use crate::http::reply::Result;

/// The most files in one request, and the most bytes in all their paths.
const FILE_LIMIT: usize = 5000;
const PATH_BYTES_LIMIT: usize = 768 << 10;
const METADATA_HEADER_PREFIX: &str = "x-metadata-";
/// A file's extended attributes must fit in one block of 4 KiB, with some overhead for each.
const METADATA_BYTES_LIMIT: usize = 3 << 10;
const METADATA_ENTRY_LIMIT: usize = 32;

pub async fn upload(
    FileCaller { caller, path }: FileCaller,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Vec<Value>>> {
    let metadata = metadata_of(&headers)?;
    let disk_bytes = u64::from(caller.sandbox.disk_mib.unsigned_abs()) << 20;
    let reader = decoded(headers.clone(), body, disk_bytes)?;

    fairness::release_slot();
    let job = JobId::random();
    let mut writer = caller.api.store.writer(&Object::upload(&caller.sandbox.account_id, &job)).await?;
    let stored = if has_media_type(&headers, "multipart/form-data") {
        let content_type =
            headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        store_parts(Parts::new(content_type, reader)?, path, &mut writer).await
    } else {
        store_whole_body(reader, path, &mut writer).await
    };
    let files = match stored {
        Ok(files) => files,
        Err(failure) => {
            writer.abort().await;
            return Err(failure.into());
        }
    };
    writer.finish().await.map_err(store_failure)?;

    let written = caller.change_paths(&job, PathChange::Write { files, metadata }).await?;
    Ok(Json(written.iter().map(describe).collect()))
}

fn describe(entry: &Entry) -> Value {
    let mut described = json!({ "name": entry.name(), "type": "file", "path": entry.path });
    if !entry.metadata.is_empty() {
        described["metadata"] = json!(entry.metadata);
    }
    described
}

/// `limit` applies to the bytes after they are decompressed.
fn decoded(mut headers: HeaderMap, mut body: Body, limit: u64) -> Result<BodyReader, Failure> {
    if headers.get(CONTENT_ENCODING).is_some_and(|coding| coding == "gzip") {
        let mut decoder =
            GzipDecoder::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
        decoder.multiple_members(true);
        body = Body::from_stream(ReaderStream::with_capacity(decoder, MAX_PAYLOAD_BYTES));
        headers.remove(CONTENT_ENCODING);
        headers.remove(CONTENT_LENGTH);
    }
    BodyReader::new(&headers, body, limit, Code::StorageFull)
}

fn metadata_of(headers: &HeaderMap) -> Result<FileMetadata, Failure> {
    let mut metadata = FileMetadata::new();
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix(METADATA_HEADER_PREFIX) else { continue };
        check::length("X-Metadata-<key>", key, 1..=200)?;
        let value = value.to_str().map_err(|_| Failure::invalid(format!("`{name}` must be ASCII.")))?;
        metadata.insert(key.into(), value.into());
    }
    let is_within_limits =
        metadata.len() <= METADATA_ENTRY_LIMIT && check::total_bytes(&metadata) <= METADATA_BYTES_LIMIT;
    check::require(is_within_limits, "metadata", "must have at most 32 entries, and take at most 3 KiB")?;
    Ok(metadata)
}

async fn store_whole_body(
    mut reader: BodyReader,
    path: Option<String>,
    writer: &mut Writer,
) -> Result<Vec<UploadedFile>, Failure> {
    let path =
        path.ok_or(Failure::invalid("`path` is required, unless the body is `multipart/form-data`."))?;
    let mut file = UploadedFile { path, size: 0 };
    while let Some(chunk) = reader.next().await? {
        file.size += chunk.len() as u64;
        writer.write(chunk).await.map_err(store_failure)?;
    }
    Ok(vec![file])
}

/// Each part is a file. Its path is the request's `path`, or else the part's own `filename`.
async fn store_parts(
    mut parts: Parts,
    path: Option<String>,
    writer: &mut Writer,
) -> Result<Vec<UploadedFile>, Failure> {
    let mut files = Vec::new();
    let mut path_bytes = 0;
    while let Some(mut part) = parts.next_part().await? {
        check::require(part.name() == Some("file"), "file", "must be the name of every part")?;
        check::require(
            path.is_none() || files.is_empty(),
            "path",
            "names one file, but the body has several",
        )?;
        let filename = part.file_name().filter(|name| !name.is_empty()).map(unescape_filename);
        let path = path
            .clone()
            .or(filename)
            .ok_or(Failure::invalid("A part needs a `filename`, or the URL a `path`."))?;
        check_path("filename", &path)?;
        path_bytes += path.len();
        if files.len() == FILE_LIMIT || path_bytes > PATH_BYTES_LIMIT {
            return Err(Failure::invalid(
                "One request takes at most 5000 files, whose paths take at most 768 KiB.",
            ));
        }

        let mut file = UploadedFile { path, size: 0 };
        while let Some(piece) = parts.next_piece(&mut part).await? {
            file.size += piece.len() as u64;
            writer.write(piece).await.map_err(store_failure)?;
        }
        files.push(file);
    }
    check::require(!files.is_empty(), "file", "is required: the body has no part")?;
    Ok(files)
}

/// Browsers and the SDKs percent-encode these three characters in a `filename`. The Python SDK also doubles each
/// backslash.
fn unescape_filename(name: &str) -> String {
    name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r").replace(r"\\", r"\")
}
