//! The server's side of the Connect protocol, with its JSON codec and no compression.
//!
//! A unary call is a JSON request and a JSON response. In a streaming call, each message is a frame: one byte
//! of flags, a four-byte big-endian length, and JSON. The response's last frame says how the call ended.

use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use berm_types::failure::{Code, Failure};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::bytes::BytesMut;
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use super::body::{self, BodyReader};
use super::check::Check;
use super::reply::{Error, Result};
use crate::state::Api;

const STREAM_MEDIA_TYPE: &str = "application/connect+json";
const FRAME_HEADER_BYTES: usize = 5;
const MESSAGE_FLAGS: u8 = 0;
const LAST_FRAME_FLAGS: u8 = 2;
/// The largest message from a client, in bytes.
const MESSAGE_LIMIT: usize = 32 << 20;
const VALUE_LIMIT: usize = 1_000_000;
/// The most bytes in all messages of one call, and the longest wait between two of them.
const STREAM_LIMIT: u64 = 2 << 30;
const STREAM_IDLE_LIMIT: Duration = Duration::from_secs(600);
const DEFAULT_KEEPALIVE_SECONDS: u32 = 50;

/// The request of a unary call.
pub struct Unary<T>(pub T);

impl<T: DeserializeOwned + Check> FromRequest<Api> for Unary<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &Api) -> Result<Self> {
        let (parts, body) = request.into_parts();
        require_media_type(&parts.headers, "application/json")?;
        let reader = BodyReader::new(&parts.headers, body, MESSAGE_LIMIT as u64, Code::PayloadTooLarge)?;
        Ok(Self(parse(&reader.read_to_end().await?)?))
    }
}

/// Only a process's input, which is one string, makes a message large. Millions of small values would take
/// gigabytes once parsed.
fn parse<T: DeserializeOwned + Check>(json: &[u8]) -> Result<T, Failure> {
    let most_values = json.iter().filter(|byte| b",[{".contains(byte)).count();
    if most_values > VALUE_LIMIT {
        return Err(Failure::invalid("The message has over a million values."));
    }
    Ok(body::parse(json)?.body)
}

/// The messages of a call whose request is a stream.
pub struct Messages {
    reader: BodyReader,
    buffer: BytesMut,
    codec: LengthDelimitedCodec,
}

impl Messages {
    pub fn new(headers: &HeaderMap, body: Body) -> Result<Self, Failure> {
        require_media_type(headers, STREAM_MEDIA_TYPE)?;
        let reader = BodyReader::new(headers, body, STREAM_LIMIT, Code::PayloadTooLarge)?;
        let codec = LengthDelimitedCodec::builder()
            .length_field_offset(1)
            .length_adjustment(FRAME_HEADER_BYTES as isize)
            .num_skip(0)
            .max_frame_length(MESSAGE_LIMIT)
            .new_codec();
        Ok(Self { reader: reader.with_idle_limit(STREAM_IDLE_LIMIT), buffer: BytesMut::new(), codec })
    }

    /// Returns `None` at the end of the request.
    pub async fn next<T: DeserializeOwned + Check>(&mut self) -> Result<Option<T>, Failure> {
        let too_long =
            |_| Failure::invalid(format!("A frame is over the limit of {} MiB.", MESSAGE_LIMIT >> 20));
        loop {
            if let Some(frame) = self.codec.decode(&mut self.buffer).map_err(too_long)? {
                let (header, json) = frame.split_at(FRAME_HEADER_BYTES);
                if header[0] != MESSAGE_FLAGS {
                    return Err(Failure::invalid("A frame's flags must be 0. Compression is not supported."));
                }
                return Ok(Some(parse(json)?));
            }
            match self.reader.next().await? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Failure::invalid("The body ends in the middle of a frame.")),
            }
        }
    }
}

/// The request of a call that has one message, and streams its response.
pub struct ServerStream<T> {
    pub message: T,
    pub timing: Timing,
}

impl<T: DeserializeOwned + Check + Send> FromRequest<Api> for ServerStream<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &Api) -> Result<Self> {
        let (parts, body) = request.into_parts();
        let timing = Timing::of(&parts.headers)?;
        let mut messages = Messages::new(&parts.headers, body)?;
        let one_message = || Failure::invalid("This call takes exactly one message.");
        let message = messages.next().await?.ok_or_else(one_message)?;
        match messages.next::<T>().await? {
            None => Ok(Self { message, timing }),
            Some(_) => Err(one_message().into()),
        }
    }
}

/// The client's deadline for a streaming call, and how often it wants to hear from a quiet stream.
#[derive(Clone, Copy)]
pub struct Timing {
    pub timeout: Option<Duration>,
    began: Instant,
    keepalive_every: Duration,
}

impl Timing {
    pub fn of(headers: &HeaderMap) -> Result<Self, Failure> {
        // The protocol allows ten digits.
        let timeout_millis =
            positive_header::<u64>(headers, "Connect-Timeout-Ms")?.map(|millis| millis.min(9_999_999_999));
        let keepalive_seconds =
            positive_header(headers, "Keepalive-Ping-Interval")?.unwrap_or(DEFAULT_KEEPALIVE_SECONDS);
        Ok(Self {
            timeout: timeout_millis.map(Duration::from_millis),
            began: Instant::now(),
            keepalive_every: Duration::from_secs(keepalive_seconds.into()),
        })
    }

    /// Drops `work` at the deadline.
    pub async fn until_deadline<T>(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(timeout) = self.timeout else { return work.await };
        tokio::select! {
            biased;
            () = sleep_until(self.began + timeout) => Err(Failure::new(Code::TimedOut, "The call has passed its deadline.").into()),
            done = work => done,
        }
    }

    /// Responds with `messages`, and with `keepalive` whenever there has been none for a while. A failure with
    /// the code `interrupted` aborts the response, which makes E2B's SDKs check whether the sandbox still runs.
    pub fn respond(
        self,
        messages: impl Stream<Item = Result<Value>> + Send + 'static,
        keepalive: Value,
    ) -> Response {
        let frames = stream::try_unfold(Some(messages.boxed()), move |messages| {
            let keepalive = keepalive.clone();
            async move {
                let Some(mut messages) = messages else { return Ok(None) };
                let next = self.until_deadline(self.next_or(keepalive, &mut messages)).await;
                match next.map_err(Error::into_failure) {
                    Ok(Some(message)) => Ok(Some((frame(MESSAGE_FLAGS, &message), Some(messages)))),
                    Ok(None) => Ok(Some((last_frame(None), None))),
                    Err(failure) if failure.code == Code::Interrupted => Err(failure),
                    Err(failure) => Ok(Some((last_frame(Some(&failure)), None))),
                }
            }
        });
        ([(CONTENT_TYPE, STREAM_MEDIA_TYPE)], Body::from_stream(frames)).into_response()
    }

    async fn next_or(
        self,
        keepalive: Value,
        messages: &mut BoxStream<'_, Result<Value>>,
    ) -> Result<Option<Value>> {
        tokio::select! {
            message = messages.next() => message.transpose(),
            () = sleep(self.keepalive_every) => Ok(Some(keepalive)),
        }
    }
}

/// A header that is absent or 0 is `None`.
fn positive_header<T: std::str::FromStr + Default + PartialEq>(
    headers: &HeaderMap,
    name: &str,
) -> Result<Option<T>, Failure> {
    let Some(value) = headers.get(name) else { return Ok(None) };
    let number = value.to_str().ok().and_then(|text| text.parse::<T>().ok());
    let number = number.ok_or_else(|| Failure::invalid(format!("`{name}` must be a whole number.")))?;
    Ok((number != T::default()).then_some(number))
}

fn require_media_type(headers: &HeaderMap, wanted: &str) -> Result<(), Failure> {
    if body::has_media_type(headers, wanted) {
        return Ok(());
    }
    let message =
        format!("Send the body with `Content-Type: {wanted}`. Only Connect's JSON codec is supported.");
    Err(Failure::new(Code::UnsupportedMediaType, message))
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}

fn last_frame(failure: Option<&Failure>) -> Bytes {
    frame(LAST_FRAME_FLAGS, &failure.map_or(json!({}), |failure| json!({ "error": describe(failure).1 })))
}

/// The response to a streaming call that fails before its first message.
pub fn last_frame_only(failure: &Failure) -> Response {
    ([(CONTENT_TYPE, STREAM_MEDIA_TYPE)], last_frame(Some(failure))).into_response()
}

/// The response to a call that streams only its request.
pub fn single_message(message: &Value) -> Response {
    ([(CONTENT_TYPE, STREAM_MEDIA_TYPE)], [frame(MESSAGE_FLAGS, message), last_frame(None)].concat())
        .into_response()
}

pub fn unary_error(failure: &Failure) -> Response {
    let (status, error) = describe(failure);
    (status, Json(error)).into_response()
}

/// The failure as a Connect error, and the status that a unary call gives it.
fn describe(failure: &Failure) -> (StatusCode, Value) {
    let (status, code) = match (failure.code, failure.code.http_status()) {
        (Code::ProcessEnded, _) | (_, 404) => (StatusCode::NOT_FOUND, "not_found"),
        (Code::NameTaken, _) => (StatusCode::CONFLICT, "already_exists"),
        (Code::LimitReached, _) | (_, 429) => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
        (Code::TimedOut, _) | (_, 504) => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        (_, 400 | 413 | 415 | 422) => (StatusCode::BAD_REQUEST, "invalid_argument"),
        (_, 401) => (StatusCode::UNAUTHORIZED, "unauthenticated"),
        (_, 402 | 403) => (StatusCode::FORBIDDEN, "permission_denied"),
        (_, 405) => (StatusCode::NOT_IMPLEMENTED, "unimplemented"),
        (_, 409 | 507) => (StatusCode::BAD_REQUEST, "failed_precondition"),
        (_, 502) => (StatusCode::BAD_GATEWAY, "unavailable"),
        (_, 503) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
    };
    (status, json!({ "code": code, "message": failure.message }))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize)]
    struct Note {
        text: String,
    }

    impl Check for Note {}

    /// Sends `bytes` in chunks, and returns the text of each message.
    fn read_all(bytes: &[u8], chunk_length: usize) -> Result<Vec<String>, Failure> {
        let chunks: Vec<_> =
            bytes.chunks(chunk_length).map(|chunk| Ok::<_, Infallible>(chunk.to_vec())).collect();
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, STREAM_MEDIA_TYPE.parse().unwrap())]);
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let mut messages = Messages::new(&headers, Body::from_stream(stream::iter(chunks)))?;
            let mut texts = Vec::new();
            while let Some(Note { text }) = messages.next().await? {
                texts.push(text);
            }
            Ok(texts)
        })
    }

    fn framed(texts: &[String]) -> Vec<u8> {
        texts.iter().flat_map(|text| frame(MESSAGE_FLAGS, &json!({ "text": text }))).collect()
    }

    fn texts() -> impl Strategy<Value = Vec<String>> {
        prop::collection::vec("\\PC{0,12}", 1..4)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_come_through_however_the_body_is_cut(texts in texts(), chunk_length in 1..40usize) {
            prop_assert_eq!(read_all(&framed(&texts), chunk_length), Ok(texts));
        }

        #[test]
        fn a_body_that_ends_inside_a_frame_is_refused(text in "\\PC{0,12}", end: Index) {
            let bytes = framed(&[text]);
            let failure = read_all(&bytes[..1 + end.index(bytes.len() - 1)], 7).unwrap_err();
            prop_assert_eq!(failure.message, "The body ends in the middle of a frame.");
        }

        #[test]
        fn damaged_frames_are_read_or_refused_as_invalid(
            texts in texts(),
            damage in prop::collection::vec(any::<(Index, u8)>(), 1..4),
            chunk_length in 1..40usize,
        ) {
            let mut bytes = framed(&texts);
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            match read_all(&bytes, chunk_length) {
                Ok(read) => prop_assert_eq!(read.len(), texts.len()),
                Err(failure) => prop_assert_eq!(failure.code, Code::InvalidRequest),
            }
        }
    }
}
