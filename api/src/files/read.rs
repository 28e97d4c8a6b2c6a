//! Reading a file, and exporting an archive.

use axum::http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, ETAG, IF_NONE_MATCH, VARY};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_protocol::agent::Reply;
use berm_protocol::files::{self, FILE_LIMIT, Part};
use berm_protocol::rpc::Operation;
use berm_types::files::{AppFile, Lines};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Base, PathRules};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::reply::Result;
use crate::rpc;

const OCTET_STREAM: &str = "application/octet-stream";

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReadQuery {
    /// The lines to read, counted from 1: `120`, `120-180` or `120-`.
    lines: Option<String>,
    /// In an Environment, take the path from the root instead of from `/workspace`.
    #[serde(rename = "absolute")]
    _absolute: Option<bool>,
}

impl ReadQuery {
    /// Returns `None` if `lines` is malformed.
    fn part(&self) -> Option<Part> {
        let Some(lines) = &self.lines else { return Some(Part::Text) };
        let (first, last) = lines.split_once('-').unwrap_or((lines, lines));
        let first = first.trim().parse().ok()?;
        let last = if last.is_empty() { u64::MAX } else { last.trim().parse().ok()? };
        (1..=last).contains(&first).then_some(Part::Lines(first, last))
    }
}

impl Check for ReadQuery {
    fn check(&self) -> Checked {
        check::require(
            self.part().is_some(),
            "lines",
            "must be like `120`, `120-180` or `120-`, counting up from 1",
        )
    }
}

/// Whether `Accept` prefers raw bytes to JSON. The higher `q` weight wins, and the first listed wins a tie.
fn wants_bytes(headers: &HeaderMap) -> bool {
    let ranges = headers
        .get_all(ACCEPT)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','));
    let mut best_weight = 0.0f32;
    let mut prefers_bytes = false;
    for range in ranges {
        let media_type = range.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let weight =
            range.split(';').find_map(|part| part.trim().strip_prefix("q=")?.parse().ok()).unwrap_or(1.0f32);
        if weight > best_weight && [OCTET_STREAM, "application/json"].contains(&&*media_type) {
            best_weight = weight;
            prefers_bytes = media_type == OCTET_STREAM;
        }
    }
    prefers_bytes
}

/// Reads a file. `to_json` gives a JSON response the shape that the route documents.
pub async fn read<R: IntoResponse>(
    caller: &Caller,
    owner: &str,
    path: String,
    query: ReadQuery,
    headers: HeaderMap,
    to_json: fn(AppFile) -> R,
) -> Result<Response> {
    let raw = wants_bytes(&headers);
    check::require(!(raw && query.lines.is_some()), "lines", "needs a JSON answer, not raw bytes")?;
    let part = query.part().filter(|_| !raw).unwrap_or(Part::Bytes);
    let if_none_match = super::entity_tags(&headers, IF_NONE_MATCH).unwrap_or_default();
    let operation = Operation::Files(files::Query::Read {
        path: path.clone(),
        part,
        if_none_match: if_none_match.clone(),
    });
    let mut replies = rpc::call_sandbox(caller, owner, operation).await?;
    let Reply::File(info) = replies.next().await? else { return Err(rpc::protocol_violation().into()) };

    let sha256 = hex::encode(info.sha256);
    let cache_headers = [(ETAG, super::etag(&sha256)?), (VARY, ACCEPT.into())];
    if files::matches_any_tag(&if_none_match, Some(&sha256)) {
        return Ok((StatusCode::NOT_MODIFIED, cache_headers).into_response());
    } else if raw {
        let content_headers = [(CONTENT_TYPE, OCTET_STREAM.into()), (CONTENT_LENGTH, info.size.to_string())];
        return Ok((cache_headers, content_headers, replies.into_body().await?).into_response());
    }
    let (bytes, _) = replies.collect(FILE_LIMIT as usize).await?;
    let text = String::from_utf8(bytes).map_err(|_| rpc::protocol_violation())?;
    let lines = match (part, info.line_count) {
        (Part::Lines(start, end), Some(count)) => Some(Lines { start, end: end.min(count) }),
        _ => None,
    };
    let file = AppFile {
        binary: info.line_count.is_none(),
        path,
        size: info.size,
        content: info.line_count.map(|_| text),
        line_count: info.line_count,
        lines,
    };
    Ok((cache_headers, to_json(file)).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    /// Export only this file or folder. Paths in the archive stay relative to the working folder.
    path: Option<String>,
    /// In an Environment, take `path` and the archive's paths from the root instead of from `/workspace`.
    absolute: Option<bool>,
}

impl Check for ExportQuery {}

pub async fn export(caller: &Caller, owner: &str, rules: PathRules, query: ExportQuery) -> Result<Response> {
    let base = Base::of(query.absolute, rules)?;
    let path = super::path_in_query(query.path.as_deref(), base, rules)?;
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    let start = if base == Base::Root { "/" } else { "" };
    let operation = Operation::Files(files::Query::Export { path: format!("{start}{}", names.join("/")) });
    let body = rpc::call_sandbox(caller, owner, operation).await?.into_body().await?;
    Ok(([(CONTENT_TYPE, "application/zstd")], body).into_response())
}
