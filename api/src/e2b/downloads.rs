//! `GET /files`: a file's bytes, or a range of them.

use std::io;
use std::ops::Range;

use async_compression::Level;
use async_compression::tokio::bufread::GzipEncoder;
use axum::Json;
use axum::body::Body;
use axum::http::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_RANGE,
    CONTENT_SECURITY_POLICY, CONTENT_TYPE, RANGE,
};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_protocol::agent::Reply;
use berm_protocol::filesystem::Inspection;
use berm_protocol::link::MAX_PAYLOAD_BYTES;
use berm_types::failure::Failure;
use futures::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use tokio_util::io::{ReaderStream, StreamReader};

use super::agent_caller::{AgentCaller, FileCaller};
use super::filesystem::read_entry;
use crate::http::reply::Result;
use crate::rpc;

pub async fn download(FileCaller { caller, path }: FileCaller, headers: HeaderMap) -> Result<Response> {
    let path = path.ok_or(Failure::invalid("`path` is required."))?;
    let name = utf8_percent_encode(path.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC);
    let disposition = [(CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}"))];
    // The file comes from the API's own origin, so a browser must never run it.
    let common_headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_SECURITY_POLICY, "sandbox"),
        (CACHE_CONTROL, "no-store"),
        (ACCEPT_RANGES, "bytes"),
    ];

    let wanted = headers.get(RANGE).and_then(|value| WantedRange::parse(value.to_str().ok()?));
    let Some(wanted) = wanted else {
        let body = read(&caller, path, 0..u64::MAX).await?;
        // Most clients list gzip among other codings, and are served faster without it.
        if headers.get(ACCEPT_ENCODING).is_some_and(|codings| codings == "gzip") {
            return Ok(
                (common_headers, disposition, [(CONTENT_ENCODING, "gzip")], compressed(body)).into_response()
            );
        }
        return Ok((common_headers, disposition, body).into_response());
    };

    let size = size_of_target(&caller, &path).await?;
    let Some(range) = wanted.within(size) else {
        let error = json!({ "code": 416, "message": format!("The range is outside the file, which has {size} bytes.") });
        let content_range = [(CONTENT_RANGE, format!("bytes */{size}"))];
        return Ok((StatusCode::RANGE_NOT_SATISFIABLE, content_range, Json(error)).into_response());
    };
    let content_range = [(CONTENT_RANGE, format!("bytes {}-{}/{size}", range.start, range.end - 1))];
    let body = read(&caller, path, range).await?;
    Ok((StatusCode::PARTIAL_CONTENT, common_headers, disposition, content_range, body).into_response())
}

async fn read(caller: &AgentCaller, path: String, range: Range<u64>) -> Result<Body> {
    let inspection = Inspection::Read { path, offset: range.start, length: range.end - range.start };
    let mut replies = caller.inspect(inspection).await?;
    if replies.next().await? != Reply::Ready {
        return Err(rpc::protocol_violation().into());
    }
    Ok(replies.into_body().await?)
}

async fn size_of_target(caller: &AgentCaller, path: &str) -> Result<u64> {
    let entry = read_entry(caller, path.into()).await?;
    match entry.symlink_target {
        Some(target) => Ok(read_entry(caller, target).await?.size),
        None => Ok(entry.size),
    }
}

fn compressed(body: Body) -> Body {
    let reader = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    Body::from_stream(ReaderStream::with_capacity(
        GzipEncoder::with_quality(reader, Level::Fastest),
        MAX_PAYLOAD_BYTES,
    ))
}

/// The one range in a `Range` header.
#[derive(Debug, PartialEq)]
enum WantedRange {
    /// The first and the last byte, both included.
    Between(u64, u64),
    LastBytes(u64),
}

impl WantedRange {
    /// Returns `None` for several ranges or a malformed header. HTTP lets a server answer those with the whole file.
    fn parse(header: &str) -> Option<Self> {
        match header.strip_prefix("bytes=")?.trim().split_once('-')? {
            ("", count) => Some(Self::LastBytes(count.parse().ok()?)),
            (first, "") => Some(Self::Between(first.parse().ok()?, u64::MAX)),
            (first, last) => Some(Self::Between(first.parse().ok()?, last.parse().ok()?)),
        }
    }

    /// Returns `None` if no byte of the file is in the range.
    fn within(&self, size: u64) -> Option<Range<u64>> {
        let range = match *self {
            Self::Between(first, last) => first..last.saturating_add(1).min(size),
            Self::LastBytes(count) => size.saturating_sub(count)..size,
        };
        (!range.is_empty()).then_some(range)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_form_of_range_selects_its_bytes() {
        let select = |header| WantedRange::parse(header).map(|wanted| wanted.within(10));
        assert_eq!(select("bytes=2-4"), Some(Some(2..5)));
        assert_eq!(select("bytes=8-"), Some(Some(8..10)));
        assert_eq!(select("bytes=-3"), Some(Some(7..10)));
        assert_eq!(select("bytes=10-"), Some(None));
        assert_eq!(select("bytes=0-1,4-5"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_header_selects_bytes_outside_the_file(header in "bytes=([0-9]{0,2}|18446744073709551615|[-, é]){1,4}", size in 0..50u64) {
            if let Some(range) = WantedRange::parse(&header).and_then(|wanted| wanted.within(size)) {
                prop_assert!(range.start < range.end && range.end <= size);
            }
        }
    }
}
