//! Reads a request's body, within its limits.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, BodyDataStream, Bytes};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT};
use berm_types::failure::{Code, Failure};
use futures::TryStreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::ser::{CompactFormatter, Formatter};

use super::check::{self, Check, Checked};
use super::parse_errors::to_failure;

const BODY_LIMIT: u64 = 2 << 20;
/// The time allowed for a whole buffered body, or for each chunk of a streamed body.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to keep reading and discarding a body that is too large.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Parsed<T> {
    pub body: T,
    /// A form of the body that does not depend on whitespace or field order.
    pub canonical: Value,
}

/// Reads and validates a JSON body. An empty body counts as `{}`.
pub async fn json<T: DeserializeOwned + Check>(
    headers: &HeaderMap,
    body: Body,
) -> Result<Parsed<T>, Failure> {
    let bytes = BodyReader::new(headers, body, BODY_LIMIT, Code::PayloadTooLarge)?.read_to_end().await?;
    if bytes.trim_ascii().is_empty() {
        return parse(b"{}");
    }
    if !is_json(headers) {
        return Err(Failure::new(
            Code::UnsupportedMediaType,
            "Send the body with `Content-Type: application/json`.",
        ));
    }
    parse(&bytes)
}

pub fn is_json(headers: &HeaderMap) -> bool {
    has_media_type(headers, "application/json")
}

pub fn has_media_type(headers: &HeaderMap, wanted: &str) -> bool {
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(wanted))
}

/// Reads a body of any media type in chunks, hashing it and enforcing a size limit.
pub struct BodyReader {
    stream: BodyDataStream,
    hasher: blake3::Hasher,
    /// The `Content-Length`, or 0 without one.
    pub announced_bytes: u64,
    /// Whether the client sends its body only once the API reads it.
    waits_for_continue: bool,
    limit: u64,
    /// The error code for a body over `limit`.
    too_large: Code,
    /// The longest wait for a chunk.
    idle_limit: Duration,
}

impl BodyReader {
    pub fn new(headers: &HeaderMap, body: Body, limit: u64, too_large: Code) -> Result<Self, Failure> {
        if headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(Failure::new(
                Code::UnsupportedMediaType,
                "Send the body without a `Content-Encoding`.",
            ));
        }
        let announced = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let mut reader = Self {
            stream: body.into_data_stream(),
            hasher: blake3::Hasher::new(),
            announced_bytes: announced.unwrap_or(0),
            waits_for_continue: headers.contains_key(EXPECT),
            limit,
            too_large,
            idle_limit: BODY_TIMEOUT,
        };
        let Err(refusal) = reader.check_size(reader.announced_bytes) else { return Ok(reader) };
        tokio::spawn(async move { reader.discard_briefly().await });
        Err(refusal)
    }

    /// Drains a body that is refused. Otherwise a client that is still sending would see a connection reset
    /// instead of the error.
    pub async fn discard_briefly(&mut self) {
        if !self.waits_for_continue {
            let draining = async { while let Ok(Some(_)) = self.stream.try_next().await {} };
            tokio::time::timeout(DISCARD_TIMEOUT, draining).await.ok();
        }
    }

    pub fn with_idle_limit(self, idle_limit: Duration) -> Self {
        Self { idle_limit, ..self }
    }

    fn check_size(&self, bytes: u64) -> Checked {
        if bytes <= self.limit {
            return Ok(());
        }
        Err(Failure::new(self.too_large, format!("The body is over the limit of {} MiB.", self.limit >> 20)))
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let Ok(Ok(chunk)) = tokio::time::timeout(self.idle_limit, self.stream.try_next()).await else {
            return Err(Failure::invalid("The body broke off before its end."));
        };
        self.hasher.update(chunk.as_deref().unwrap_or_default());
        self.check_size(self.hasher.count())?;
        Ok(chunk)
    }

    pub async fn read_to_end(mut self) -> Result<Vec<u8>, Failure> {
        let reading = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = self.next().await? {
                bytes.extend(chunk);
            }
            Ok(bytes)
        };
        let timed_out =
            || Failure::invalid(format!("The body did not arrive within {} s.", BODY_TIMEOUT.as_secs()));
        tokio::time::timeout(BODY_TIMEOUT, reading).await.unwrap_or_else(|_| Err(timed_out()))
    }

    /// The BLAKE3 hash of the bytes read so far.
    pub fn digest(&self) -> String {
        self.hasher.finalize().to_string()
    }
}

pub fn parse<T: DeserializeOwned + Check>(bytes: &[u8]) -> Result<Parsed<T>, Failure> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let not_json = |error| Failure::invalid(format!("The body is not JSON in UTF-8: {error}."));
    let bytes = &with_whole_numbers(bytes).map_err(not_json)?;
    let mut value: Value = serde_json::from_slice(bytes).map_err(not_json)?;
    let Value::Object(fields) = &value else {
        return Err(Failure::invalid("The body must be a JSON object."));
    };
    for (field, value) in fields {
        check::require(T::ALLOWS_NUL || !has_nul(value), field, "must not hold a NUL character")?;
    }
    // Deserialize from the bytes, so that a duplicate field is noticed. `value` keeps only the last copy.
    let body: T = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(bytes))
        .map_err(to_failure)?;
    body.check()?;
    value.sort_all_objects();
    Ok(Parsed { body, canonical: value })
}

/// Rewrites numbers such as `1.0` and `1e3` as integers. JSON has one number type, and many languages send
/// integers in these forms.
fn with_whole_numbers(json: &[u8]) -> serde_json::Result<Vec<u8>> {
    struct WholeNumbers;

    impl Formatter for WholeNumbers {
        fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
            let whole = number as i64;
            if whole as f64 == number {
                self.write_i64(out, whole)
            } else {
                CompactFormatter.write_f64(out, number)
            }
        }
    }

    let mut reader = serde_json::Deserializer::from_slice(json);
    let mut writer = serde_json::Serializer::with_formatter(Vec::new(), WholeNumbers);
    serde_transcode::transcode(&mut reader, &mut writer)?;
    reader.end().map(|()| writer.into_inner())
}

fn has_nul(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains('\0'),
        Value::Array(items) => items.iter().any(has_nul),
        Value::Object(fields) => fields.iter().any(|(key, value)| key.contains('\0') || has_nul(value)),
        _ => false,
    }
}
