//! The reverse proxy for Apps and for the ports of Environments. It recognizes such a request by its `Host`,
//! and forwards the request to the server in the sandbox. WebSockets are forwarded too.

mod access;
mod app_upstream;

use std::net::SocketAddr;

use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::{CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berm_core::engine::scope::Scope;
use berm_core::environments::ports::PortLabel;
use berm_net::forwarding;
use berm_net::rpc::Connection;
use berm_types::apps::Stage;
use berm_types::failure::{Code, Failure};

use self::access::{Admission, PrivateSite};
use crate::http::reply::{self, Result};
use crate::http::revocation::Revocation;
use crate::rpc;
use crate::state::{Api, ApiState, PREVIEW_LABEL};

/// An App's preview or production host name, parsed.
struct AppAddress {
    slug: String,
    stage: Stage,
    host: String,
}

/// What a request's host name stands for.
enum Destination {
    App(AppAddress),
    Port { label: PortLabel, host: String },
}

impl Destination {
    fn host(&self) -> &str {
        match self {
            Self::App(AppAddress { host, .. }) | Self::Port { host, .. } => host,
        }
    }

    fn is_public(&self) -> bool {
        matches!(self, Self::App(AppAddress { stage: Stage::Production, .. }))
    }

    /// The `stage` label of the gateway's metric.
    fn metric_label(&self) -> &'static str {
        match self {
            Self::App(address) => address.stage.as_str(),
            Self::Port { .. } => "port",
        }
    }
}

impl ApiState {
    /// Returns `None` if the request is for the API itself.
    fn destination_of(&self, request: &Request) -> Option<Destination> {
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
        if let Some(label) = PortLabel::parse(labels) {
            return Some(Destination::Port { label, host });
        }
        let (slug, stage) = match labels.split_once('.') {
            Some((slug, PREVIEW_LABEL)) => (slug, Stage::Preview),
            _ => (labels, Stage::Production),
        };
        Some(Destination::App(AppAddress { slug: slug.into(), stage, host }))
    }
}

/// Middleware that proxies requests for a sandbox's host name, and passes all others to the API.
pub async fn route_by_host(
    State(api): State<Api>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let Some(destination) = api.destination_of(&request) else { return next.run(request).await };
    let proxied = proxy(&api, &destination, peer, request).await;
    let response = proxied.unwrap_or_else(|error| error_response(error.into_failure(), &destination));
    let status = response.status().as_str().to_owned();
    metrics::counter!("berm_gateway_requests_total", "stage" => destination.metric_label(), "status" => status)
        .increment(1);
    response
}

async fn proxy(
    api: &Api,
    destination: &Destination,
    peer: SocketAddr,
    mut request: Request,
) -> Result<Response> {
    let revocation = Revocation::default();
    // Returns the response for a visitor who has come with a link.
    let mut admit = async |site: PrivateSite<'_>| -> Result<Option<Response>> {
        match access::admit(api, site, destination.host(), &mut request).await? {
            Admission::Granted(token) => revocation.watch(&api.pool, &token),
            Admission::Redirected(redirect) => return Ok(Some(redirect)),
        }
        Ok(None)
    };
    let stream = match destination {
        Destination::App(address) => {
            let site = app_upstream::find(api, address).await?;
            let advice = "This preview needs a fresh URL from POST /api/apps/{id}/preview.";
            if address.stage == Stage::Preview
                && let Some(redirect) = admit(PrivateSite { name: site.app_id.as_str(), advice }).await?
            {
                return Ok(redirect);
            }
            app_upstream::connect(api, address, site).await?
        }
        Destination::Port { label, .. } => {
            let advice =
                "This port needs a fresh link from `berm env open`, and the cookie that the link sets.";
            if let Some(redirect) = admit(PrivateSite { name: &label.to_string(), advice }).await? {
                return Ok(redirect);
            }
            connect_to_port(api, label).await?
        }
    };
    forward(api, destination, peer, request, stream, revocation).await
}

async fn connect_to_port(api: &Api, label: &PortLabel) -> Result<Connection> {
    let owner =
        label.owner(&mut *api.pool.acquire().await?).await?.ok_or(Failure::not_found("Environment"))?;
    rpc::connect_to_port(api, &Scope::of(&owner.account_id), &owner.environment_id, label.port).await
}

/// Sends the request over `stream`. The exchange ends early if the visitor's token is revoked.
async fn forward(
    api: &Api,
    destination: &Destination,
    peer: SocketAddr,
    mut request: Request,
    stream: Connection,
    revocation: Revocation,
) -> Result<Response> {
    let (mut sender, connection) = forwarding::connect(stream).await?;
    tokio::spawn(connection);

    set_forwarding_headers(api, destination.host(), peer, &mut request)?;
    let forwarded = revocation.guard(forwarding::forward(&mut sender, request)).await?;
    let (mut response, tunnel) = forwarded
        .map_err(|_| Failure::new(Code::ServerFailed, "The sandbox's server did not answer with HTTP."))?;
    if let Some(tunnel) = tunnel {
        let revocation = revocation.clone();
        tokio::spawn(async move { revocation.guard(tunnel).await });
    }
    access::confine_cookies(response.headers_mut());
    let mut response = response.map(Body::new);
    let content_type = response.headers().get(CONTENT_TYPE);
    if content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream")) {
        reply::ask_not_to_buffer(&mut response);
    }
    let is_guarded = !destination.is_public() && !response.body().is_end_stream();
    Ok(if is_guarded { response.map(|body| revocation.guard_body(body)) } else { response })
}

/// Sets `Host` and the `X-Forwarded-*` headers for the sandbox's server.
fn set_forwarding_headers(api: &Api, host: &str, peer: SocketAddr, request: &mut Request) -> Result<()> {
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
    let host = headers.get(HOST).cloned().map_or_else(|| host.parse(), Ok)?;
    headers.extend([(HOST, host.clone()), ("x-forwarded-host".try_into()?, host)]);
    Ok(())
}

/// A plain-text error. Production is public, so the cause of a server error goes only to the App's log.
fn error_response(Failure { code, message, detail }: Failure, destination: &Destination) -> Response {
    let status = match code.http_status() {
        409 | 422 => StatusCode::BAD_GATEWAY,
        status => StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY),
    };
    let text = if destination.is_public() && status.is_server_error() {
        "This App cannot answer just now.\n".into()
    } else {
        format!("{message}\n{}", detail.unwrap_or_default())
    };
    (status, [(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"))], text).into_response()
}
