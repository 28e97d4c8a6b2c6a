//! Converts a route's response to a tool result that is small enough for a model.

use std::collections::VecDeque;

use anyhow::{Result, anyhow, ensure};
use axum::body::{Body, to_bytes};
use axum::http::header::{CONTENT_TYPE, ETAG};
use axum::response::Response;
use futures::TryStreamExt;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Value, json};

const RESPONSE_LIMIT: usize = 32 << 20;
const RESULT_LIMIT: usize = 2 << 20;
/// How much of the start and of the end of a long output or patch is kept.
const END_BYTES: usize = 32 << 10;
const TOO_LONG: &str = "The result broke off, or is over 2 MiB. Ask for less, or use the HTTP API.";

pub async fn from_response(response: Response) -> Result<CallToolResult> {
    let (head, body) = response.into_parts();
    if head.headers.get(CONTENT_TYPE).is_none_or(|media_type| media_type != "application/json") {
        return Ok(CallToolResult::success(vec![ContentBlock::text(truncate_middle(body).await?)]));
    }
    let mut body: Value =
        serde_json::from_slice(&to_bytes(body, RESPONSE_LIMIT).await.map_err(|_| anyhow!(TOO_LONG))?)?;
    match body.get_mut("data") {
        // In a list of Runs, drop each Run's output and diff, which are large.
        Some(Value::Array(rows)) => rows
            .iter_mut()
            .filter_map(Value::as_object_mut)
            .for_each(|row| row.retain(|field, _| field != "output" && field != "diff")),
        Some(data) => body = data.take(),
        None => {}
    }
    if let (Some(fields), Some(etag)) = (body.as_object_mut(), head.headers.get(ETAG)) {
        fields.insert("etag".into(), etag.to_str()?.trim_matches('"').into());
    }
    ensure!(body.to_string().len() <= RESULT_LIMIT, TOO_LONG);
    Ok(if head.status.is_success() {
        CallToolResult::structured(body)
    } else {
        CallToolResult::structured_error(body)
    })
}

/// Replaces a job that has ended with what its request would have returned.
pub fn unwrap_ended_job(result: CallToolResult) -> CallToolResult {
    let Some(job) = &result.structured_content else { return result };
    match (&job["result"], &job["error"]) {
        _ if job["finishedAt"].is_null() => result,
        (Value::Null, error) => CallToolResult::structured_error(json!({ "error": error })),
        (body, _) => CallToolResult::structured(body.clone()),
    }
}

/// Reads a text body. If it is long, a note replaces its middle.
async fn truncate_middle(body: Body) -> Result<String> {
    let mut chunks = body.into_data_stream();
    let mut start = Vec::new();
    let mut end = VecDeque::<u8>::new();
    let mut left_out = 0;
    while let Some(chunk) = chunks.try_next().await? {
        let (first, rest) = chunk.split_at(chunk.len().min(END_BYTES - start.len()));
        start.extend(first);
        end.extend(rest);
        let excess = end.len().saturating_sub(END_BYTES);
        end.drain(..excess);
        left_out += excess;
    }
    if left_out > 0 {
        start.extend(
            format!("\n[{left_out} bytes are left out here, after the first {END_BYTES}.]\n").bytes(),
        );
    }
    start.extend(end);
    Ok(String::from_utf8_lossy(&start).into())
}
