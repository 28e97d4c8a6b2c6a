//! The reverse proxy for Apps. It recognizes a request for an App by its `Host`, and forwards the request to
//! the App's server. WebSockets are forwarded too.

mod preview_access;
mod upstream;

use std::net::SocketAddr;

use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::{CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berm_net::forwarding;
use berm_types::apps::Stage;
use berm_types::failure::{Code, Failure};

use self::preview_access::Admission;
use crate::http::reply::{self, Result};
use crate::http::revocation::Revocation;
use crate::state::{Api, ApiState, PREVIEW_LABEL};

/// An App's preview or production host name, parsed.
struct AppAddress {
    slug: String,
    stage: Stage,
    host: String,
}

impl ApiState {
    /// Returns `None` if the request is for the API itself.
    fn address_of(&self, request: &Request) -> Option<AppAddress> {
        let authority = request
            .uri()
            .authority()
            .cloned()
            .or_else(|| Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok())?;
        let host = authority.host().trim_end_matches('.').to_ascii_lowercase();
        if self.public_url.host_str() == Some(&host) {
            return None;
        }
        let labels = host.strip_suffix(&self.settings.domain)?.strip_suffix('.')?;
        let (slug, stage) = match labels.split_once('.') {
            Some((slug, PREVIEW_LABEL)) => (slug, Stage::Preview),
            _ => (labels, Stage::Production),
        };
        Some(AppAddress { slug: slug.into(), stage, host })
    }
}

/// Middleware that proxies requests for an App's host name, and passes all others to the API.
pub async fn route_by_host(
    State(api): State<Api>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let Some(address) = api.address_of(&request) else { return next.run(request).await };
    let response = proxy(&api, &address, peer, request)
        .await
        .unwrap_or_else(|error| error_response(error.into_failure(), address.stage));
    metrics::counter!("berm_gateway_requests_total", "stage" => address.stage.as_str(), "status" => response.status().as_str().to_owned()).increment(1);
    response
}

async fn proxy(api: &Api, address: &AppAddress, peer: SocketAddr, mut request: Request) -> Result<Response> {
    let site = upstream::find(api, address).await?;
    let revocation = Revocation::default();
    if address.stage == Stage::Preview {
        match preview_access::admit(api, &site.app_id, &address.host, &mut request).await? {
            Admission::Granted(token) => revocation.watch(&api.pool, &token),
            Admission::Redirected(redirect) => return Ok(redirect),
        }
    }
    let stream = upstream::connect(api, address, site).await?;
    let (mut sender, connection) = forwarding::connect(stream).await?;
    tokio::spawn(connection);

    set_forwarding_headers(api, address, peer, &mut request)?;
    let forwarded = revocation.guard(forwarding::forward(&mut sender, request)).await?;
    let (mut response, tunnel) = forwarded
        .map_err(|_| Failure::new(Code::ServerFailed, "The App's server did not answer with HTTP."))?;
    if let Some(tunnel) = tunnel {
        let revocation = revocation.clone();
        tokio::spawn(async move { revocation.guard(tunnel).await });
    }
    preview_access::confine_cookies(response.headers_mut());
    let mut response = response.map(Body::new);
    let content_type = response.headers().get(CONTENT_TYPE);
    if content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream")) {
        reply::ask_not_to_buffer(&mut response);
    }
    let is_guarded = address.stage == Stage::Preview && !response.body().is_end_stream();
    Ok(if is_guarded { response.map(|body| revocation.guard_body(body)) } else { response })
}

/// Sets `Host` and the `X-Forwarded-*` headers for the App's server.
fn set_forwarding_headers(
    api: &Api,
    address: &AppAddress,
    peer: SocketAddr,
    request: &mut Request,
) -> Result<()> {
    // A request with an absolute URL was routed by that URL's host, so that host replaces `Host`.
    if let Some(authority) = request.uri().authority().cloned() {
        request
            .headers_mut()
            .insert(HOST, authority.as_str().rsplit('@').next().unwrap_or_default().try_into()?);
        *request.uri_mut() = request.uri().path_and_query().map_or("/", |path| path.as_str()).parse()?;
    }
    let headers = request.headers_mut();
    let earlier = headers.get_all("x-forwarded-for").iter().filter_map(|value| value.to_str().ok());
    let clients = earlier.chain([&*peer.ip().to_string()]).collect::<Vec<_>>().join(", ");
    headers.insert("x-forwarded-for", clients.try_into()?);
    headers.insert("x-forwarded-proto", api.public_url.scheme().try_into()?);
    let host = headers.get(HOST).cloned().map_or_else(|| address.host.parse(), Ok)?;
    headers.extend([(HOST, host.clone()), ("x-forwarded-host".try_into()?, host)]);
    Ok(())
}

/// A plain-text error. Production is public, so the cause of a server error goes only to the App's log.
fn error_response(Failure { code, message, detail }: Failure, stage: Stage) -> Response {
    let status = match code.http_status() {
        409 | 422 => StatusCode::BAD_GATEWAY,
        status => StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY),
    };
    let text = match stage {
        Stage::Production if status.is_server_error() => "This App cannot answer just now.\n".into(),
        _ => format!("{message}\n{}", detail.unwrap_or_default()),
    };
    (status, [(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"))], text).into_response()
}
