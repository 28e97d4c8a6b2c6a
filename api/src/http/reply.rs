//! Response envelopes for `/api` and `/v1`, and the middleware that gives each request an id, a log line and
//! metrics.

use std::time::Instant;

use axum::Json;
use axum::body::HttpBody;
use axum::extract::{MatchedPath, Request};
use axum::http::header::{CONTENT_LENGTH, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berm_core::db;
use berm_core::db::page::Page;
use berm_types::envelopes::{Data, List, Results};
use berm_types::failure::{Code, Failure};
use berm_types::id::RequestId;
use tracing::Instrument;

use super::surface::Surface;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A [`Failure`] is sent to the client unchanged. Any other error is logged, and the client gets a generic
/// code.
pub struct Error(pub anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl Error {
    pub fn into_failure(self) -> Failure {
        self.0.downcast().unwrap_or_else(|error| {
            if db::is_transient(&error) {
                tracing::warn!("{error:#}");
                return Failure::new(
                    Code::DatabaseUnavailable,
                    "Postgres did not answer. Retry with the same Idempotency-Key.",
                );
            }
            tracing::error!("{error:#}");
            Failure::new(
                Code::InternalError,
                "The request failed. The API's log has the cause, under the request's id.",
            )
        })
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let failure = self.into_failure();
        // `observe` writes the body, because it knows the request's id and which envelope the route uses.
        (status_of(&failure), axum::Extension(failure)).into_response()
    }
}

pub fn status_of(failure: &Failure) -> StatusCode {
    StatusCode::from_u16(failure.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

pub fn data<T>(data: T) -> Json<Data<T>> {
    Json(Data { data })
}

pub fn list<T>(page: Page<T>) -> Json<List<T>> {
    Json(List { data: page.items, next_cursor: page.next })
}

pub fn results<T>(page: Page<T>) -> Json<Results<T>> {
    Json(Results { results: page.items, has_more: page.next.is_some(), next_cursor: page.next })
}

/// Middleware that assigns the request id, writes error bodies, logs and records metrics.
pub async fn observe(request: Request, next: Next) -> Response {
    let id = RequestId::random();
    let began = Instant::now();
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
    let span = tracing::info_span!("request", %id);
    let mut response = next.run(request).instrument(span.clone()).await;

    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        response = with_error_body(response, failure, id.clone(), &path);
    }
    response.headers_mut().extend(HeaderValue::from_str(id.as_str()).map(|id| (REQUEST_ID, id)));
    // A browser must never render a sandbox's files or output as a page.
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if response.body().size_hint().exact().is_none() {
        ask_not_to_buffer(&mut response);
    }
    let status = response.status().as_u16();
    if !matches!(&*route, "/healthz" | "/readyz") {
        let millis = began.elapsed().as_millis() as u64;
        span.in_scope(|| tracing::info!(%method, path, status, millis, "answered"));
    }
    metrics::histogram!("berm_http_request_seconds", "route" => route, "status" => status.to_string())
        .record(began.elapsed());
    response
}

/// Without this header, nginx holds a stream back until its buffer is full.
pub fn ask_not_to_buffer(response: &mut Response) {
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
}

const REQUEST_ID: axum::http::HeaderName = axum::http::HeaderName::from_static("request-id");

/// Keeps the headers that the handler has set.
fn with_error_body(response: Response, failure: Failure, request_id: RequestId, path: &str) -> Response {
    let (mut parts, _) = response.into_parts();
    parts.headers.remove(CONTENT_LENGTH);
    parts.headers.extend(match failure.code {
        Code::Unauthenticated => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        Code::RateLimited => Some((RETRY_AFTER, 1.into())),
        Code::TooManyJobs
        | Code::TooManyConnections
        | Code::DatabaseUnavailable
        | Code::ExecutionUnavailable => Some((RETRY_AFTER, 5.into())),
        _ => None,
    });
    (parts.headers, Surface::of(path).error_response(failure, request_id)).into_response()
}
