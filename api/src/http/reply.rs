//! The envelopes of both surfaces, and what every request gets: an id, a log line and metrics.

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
use berm_types::envelopes::{ApiError, ApiErrorBody, Data, List, Results, V1Error, V1ErrorBody};
use berm_types::failure::{Code, Failure};
use berm_types::id::RequestId;
use tracing::Instrument;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A [`Failure`] goes to the client as it is. Anything else is logged, and shown as its kind.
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
        let status =
            StatusCode::from_u16(failure.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        // `observe` writes the body, because it knows the surface and the request's id.
        (status, axum::Extension(failure)).into_response()
    }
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

pub fn is_app_surface(path: &str) -> bool {
    path.split('/').nth(1) == Some("api")
}

pub async fn observe(request: Request, next: Next) -> Response {
    let (id, began) = (RequestId::random(), Instant::now());
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
    let span = tracing::info_span!("request", %id);
    let mut response = next.run(request).instrument(span.clone()).await;

    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        response = envelop(response, failure, id.clone(), is_app_surface(&path));
    }
    response.headers_mut().extend(HeaderValue::from_str(id.as_str()).map(|id| (REQUEST_ID, id)));
    // A sandbox's files and output must never be taken for a page.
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

fn envelop(
    response: Response,
    Failure { code, message, detail }: Failure,
    request_id: RequestId,
    app: bool,
) -> Response {
    let (mut parts, _) = response.into_parts();
    parts.headers.remove(CONTENT_LENGTH);
    parts.headers.extend(match code {
        Code::Unauthenticated => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        Code::TooManyJobs
        | Code::TooManyConnections
        | Code::DatabaseUnavailable
        | Code::ExecutionUnavailable => Some((RETRY_AFTER, 5.into())),
        _ => None,
    });
    match app {
        true => (parts, Json(ApiError { error: ApiErrorBody { code, message, request_id, detail } }))
            .into_response(),
        false => (parts, Json(V1Error { error: V1ErrorBody { code, message, request_id } })).into_response(),
    }
}
