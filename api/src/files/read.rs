//! Reading a file, and exporting all.

use axum::http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, ETAG, IF_NONE_MATCH, VARY};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_protocol::agent::Reply;
use berm_protocol::files::{self, FILE_LIMIT, Part};
use berm_protocol::rpc::Operation;
use berm_types::files::{AppFile, Lines};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::reply::Result;
use crate::rpc;

const BYTES: &str = "application/octet-stream";

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReadQuery {
    /// `120`, `120-180` or `120-`, counted from 1.
    lines: Option<String>,
}

impl ReadQuery {
    fn part(&self) -> Option<Part> {
        let Some(lines) = &self.lines else { return Some(Part::Text) };
        let (first, last) = lines.split_once('-').unwrap_or((lines, lines));
        let (first, last) =
            (first.trim().parse().ok()?, if last.is_empty() { u64::MAX } else { last.trim().parse().ok()? });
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

/// Of the two types that a file can come as, the one with the higher weight; else the first named.
fn wants_bytes(headers: &HeaderMap) -> bool {
    let ranges = headers
        .get_all(ACCEPT)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','));
    let weighed = ranges.filter_map(|range| {
        let media_type = range.split(';').next()?.trim().to_ascii_lowercase();
        let weight =
            range.split(';').find_map(|part| part.trim().strip_prefix("q=")?.parse().ok()).unwrap_or(1.0f32);
        (weight > 0.0 && [BYTES, "application/json"].contains(&&*media_type))
            .then_some((weight, media_type == BYTES))
    });
    weighed.min_by(|one, other| other.0.total_cmp(&one.0)).is_some_and(|(_, bytes)| bytes)
}

pub async fn read<R: IntoResponse>(
    caller: &Caller,
    owner: &str,
    (path, query, headers): (String, ReadQuery, HeaderMap),
    view: fn(AppFile) -> R,
) -> Result<Response> {
    let raw = wants_bytes(&headers);
    check::require(!(raw && query.lines.is_some()), "lines", "needs a JSON answer, not raw bytes")?;
    let part = query.part().filter(|_| !raw).unwrap_or(Part::Bytes);
    let unless = super::tags(&headers, IF_NONE_MATCH).unwrap_or_default();
    let operation = Operation::Files(files::Query::Read { path: path.clone(), part, unless: unless.clone() });
    let mut answers = rpc::visit(caller, owner, operation).await?;
    let Reply::File(info) = answers.next().await? else { return Err(rpc::broken().into()) };

    let sha256 = hex::encode(info.sha256);
    let common = [(ETAG, super::etag(&sha256)?), (VARY, ACCEPT.into())];
    if files::lists(&unless, Some(&sha256)) {
        return Ok((StatusCode::NOT_MODIFIED, common).into_response());
    } else if raw {
        let described = [(CONTENT_TYPE, BYTES.into()), (CONTENT_LENGTH, info.size.to_string())];
        return Ok((common, described, answers.into_body().await?).into_response());
    }
    let text = String::from_utf8(answers.collect(FILE_LIMIT as usize).await?.0).map_err(|_| rpc::broken())?;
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
    Ok((common, view(file)).into_response())
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    /// A file or folder, to export only that. It keeps its path.
    path: Option<String>,
}

impl Check for ExportQuery {}

pub async fn export(caller: &Caller, owner: &str, guarded: bool, query: ExportQuery) -> Result<Response> {
    let path = super::path_in_query(query.path.as_deref(), guarded)?.split('/').filter(|name| *name != ".");
    let operation = Operation::Files(files::Query::Export { path: path.collect::<Vec<_>>().join("/") });
    let body = rpc::visit(caller, owner, operation).await?.into_body().await?;
    Ok(([(CONTENT_TYPE, "application/zstd")], body).into_response())
}
