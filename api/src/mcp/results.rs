//! A route's answer as a tool's result, of a size that a model can take.

use std::collections::VecDeque;

use anyhow::{Result, anyhow, ensure};
use axum::body::{Body, to_bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use futures::TryStreamExt;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::Value;

const ANSWER_LIMIT: usize = 32 << 20;
const RESULT_LIMIT: usize = 2 << 20;
/// Of a long output or patch, so much of each end is given.
const END_BYTES: usize = 32 << 10;
const TOO_LONG: &str = "The result broke off, or is over 2 MiB. Operation for less, or use the HTTP API.";

pub async fn of(response: Response) -> Result<CallToolResult> {
    let (head, body) = response.into_parts();
    if head.headers.get(CONTENT_TYPE).is_none_or(|media_type| media_type != "application/json") {
        return Ok(CallToolResult::success(vec![ContentBlock::text(both_ends(body).await?)]));
    }
    let mut body: Value =
        serde_json::from_slice(&to_bytes(body, ANSWER_LIMIT).await.map_err(|_| anyhow!(TOO_LONG))?)?;
    match body.get_mut("data") {
        // The rows of Runs would each have these, whole.
        Some(Value::Array(rows)) => rows
            .iter_mut()
            .filter_map(Value::as_object_mut)
            .for_each(|row| row.retain(|field, _| field != "output" && field != "diff")),
        Some(data) => body = data.take(),
        None => {}
    }
    ensure!(body.to_string().len() <= RESULT_LIMIT, TOO_LONG);
    Ok(if head.status.is_success() {
        CallToolResult::structured(body)
    } else {
        CallToolResult::structured_error(body)
    })
}

async fn both_ends(body: Body) -> Result<String> {
    let (mut pieces, mut start, mut end, mut left_out) =
        (body.into_data_stream(), Vec::new(), VecDeque::<u8>::new(), 0);
    while let Some(piece) = pieces.try_next().await? {
        let (first, rest) = piece.split_at(piece.len().min(END_BYTES - start.len()));
        start.extend(first);
        end.extend(rest);
        left_out += end.drain(..end.len().saturating_sub(END_BYTES)).len();
    }
    if left_out > 0 {
        start.extend(
            format!("\n[{left_out} bytes are left out here, after the first {END_BYTES}.]\n").bytes(),
        );
    }
    start.extend(end);
    Ok(String::from_utf8_lossy(&start).into())
}
