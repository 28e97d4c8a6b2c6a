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
use super::parse_errors::named;

const BODY_LIMIT: u64 = 2 << 20;
/// For a body that is held in memory, and for each piece of one that is not.
const BODY_TIME_LIMIT: Duration = Duration::from_secs(30);
/// For the rest of a body that is too large.
const DISCARD_LIMIT: Duration = Duration::from_secs(2);

/// The body, and a form of it that does not depend on spacing or the order of fields.
pub async fn json<T: DeserializeOwned + Check>(
    headers: &HeaderMap,
    body: Body,
) -> Result<(T, Value), Failure> {
    let bytes = Pieces::new(headers, body, BODY_LIMIT, Code::PayloadTooLarge)?.all().await?;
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
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json"))
}

/// A body of any type, read piece by piece.
pub struct Pieces {
    stream: BodyDataStream,
    hasher: blake3::Hasher,
    limit: u64,
    too_large: Code,
}

impl Pieces {
    pub fn new(headers: &HeaderMap, body: Body, limit: u64, too_large: Code) -> Result<Self, Failure> {
        if headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(Failure::new(
                Code::UnsupportedMediaType,
                "Send the body without a `Content-Encoding`.",
            ));
        }
        let pieces =
            Self { stream: body.into_data_stream(), hasher: blake3::Hasher::new(), limit, too_large };
        let announced = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        let Err(refusal) = pieces.check(announced.unwrap_or(0)) else { return Ok(pieces) };
        // A client that is still sending would see its connection reset, and not the refusal.
        if !headers.contains_key(EXPECT) {
            tokio::spawn(tokio::time::timeout(DISCARD_LIMIT, pieces.stream.try_for_each(async |_| Ok(()))));
        }
        Err(refusal)
    }

    fn check(&self, bytes: u64) -> Checked {
        match bytes <= self.limit {
            true => Ok(()),
            false => Err(Failure::new(
                self.too_large,
                format!("The body is over the limit of {} MiB.", self.limit >> 20),
            )),
        }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let Ok(Ok(piece)) = tokio::time::timeout(BODY_TIME_LIMIT, self.stream.try_next()).await else {
            return Err(Failure::invalid("The body broke off before its end."));
        };
        self.hasher.update(piece.as_deref().unwrap_or_default());
        self.check(self.hasher.count()).map(|()| piece)
    }

    pub async fn all(mut self) -> Result<Vec<u8>, Failure> {
        let reading = async {
            let mut bytes = Vec::new();
            while let Some(piece) = self.next().await? {
                bytes.extend(piece);
            }
            Ok(bytes)
        };
        let late =
            || Failure::invalid(format!("The body did not arrive within {} s.", BODY_TIME_LIMIT.as_secs()));
        tokio::time::timeout(BODY_TIME_LIMIT, reading).await.unwrap_or_else(|_| Err(late()))
    }

    /// Of what has been read.
    pub fn digest(&self) -> String {
        self.hasher.finalize().to_string()
    }
}

pub fn parse<T: DeserializeOwned + Check>(bytes: &[u8]) -> Result<(T, Value), Failure> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let not_json = |error| Failure::invalid(format!("The body is not JSON in UTF-8: {error}."));
    let bytes = &with_whole_numbers(bytes).map_err(not_json)?;
    let mut value: Value = serde_json::from_slice(bytes).map_err(not_json)?;
    let Value::Object(fields) = &value else {
        return Err(Failure::invalid("The body must be a JSON object."));
    };
    for (field, value) in fields {
        check::require(T::TAKES_NUL || !has_nul(value), field, "must not hold a NUL character")?;
    }
    // From the bytes, because `value` has dropped the first of a field given twice.
    let body: T =
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(bytes)).map_err(named)?;
    body.check()?;
    value.sort_all_objects();
    Ok((body, value))
}

/// Writes the JSON again with `1.0` and `1e3` as integers. JSON has one kind of number, and many
/// languages send a whole one that way.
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
