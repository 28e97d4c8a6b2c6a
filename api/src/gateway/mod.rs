//! The reverse proxy for Apps and for the ports of Environments. It recognizes such a request by its `Host`,
//! or by E2B's routing headers, and forwards the request to the server in the sandbox. WebSockets are forwarded too.

mod access;
mod app_upstream;
mod e2b_ports;

use std::net::SocketAddr;

use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::{CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use berm_core::engine::sandboxes;
use berm_core::engine::scope::Scope;
use berm_core::environments::e2b;
use berm_core::environments::ports::PortLabel;
use berm_net::forwarding;
use berm_net::rpc::Connection;
use berm_types::apps::Stage;
use berm_types::failure::{Code, Failure};

use self::access::{Admission, PrivateSite};
use crate::http::reply::{self, Result};
use crate::http::revocation::Revocation;
use crate::rpc::{self, Callee};
use crate::state::{Api, ApiState, PREVIEW_LABEL};

const PORT_ADVICE: &str =
    "This port needs a fresh link from `berm env open`, and the cookie that the link sets.";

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
    let (destination, proxied) = match api.destination_of(&request) {
        Some(Destination::Port { label, .. }) if label.port.get() == e2b_ports::AGENT_PORT => {
            return e2b_ports::pass_to_agent_routes(&label, request, next).await;
        }
        Some(destination) => {
            let proxied = proxy(&api, &destination, peer, request).await;
            (destination, proxied)
        }
        None => {
            let Some(label) = e2b_ports::label_in_headers(request.headers()) else {
                return next.run(request).await;
            };
            let host = format!("{label}.{}", api.settings.domain);
            let proxied = e2b_ports::proxy_by_headers(&api, &label, &host, peer, request).await;
            (Destination::Port { label, host }, proxied)
        }
    };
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
    if let Destination::Port { label, host } = destination {
        let found = e2b::find_in_any_account(&mut *api.pool.acquire().await?, &label.host_id).await?;
        if let Some(sandbox) = found {
            return Ok(e2b_ports::proxy(api, &sandbox, label, host, peer, request).await);
        }
    }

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
            // The name may be that of an E2B sandbox that was killed, so the answer is in E2B's form.
            let Some(callee) = find_environment(api, label).await? else {
                return Ok(e2b_ports::error_response(rpc::not_running()));
            };
            if let Some(redirect) =
                admit(PrivateSite { name: &label.to_string(), advice: PORT_ADVICE }).await?
            {
                return Ok(redirect);
            }
            rpc::connect_to_port(api, &callee, label.port).await?
        }
    };
    set_forwarding_headers(api, destination.host(), peer, &mut request)?;
    forward(request, stream, revocation).await
}

async fn find_environment(api: &Api, label: &PortLabel) -> Result<Option<Callee>> {
    let mut db = api.pool.acquire().await?;
    let Some(owner) = label.owner(&mut db).await? else { return Ok(None) };
    let sandbox =
        sandboxes::find(&mut db, &Scope::of(&owner.account_id), owner.environment_id.as_str()).await?;
    Ok(Some(Callee::of(&sandbox)))
}

/// Sends the request over `stream`. The exchange ends early if the visitor's token is revoked.
async fn forward(request: Request, stream: Connection, revocation: Revocation) -> Result<Response> {
    let (mut sender, connection) = forwarding::connect(stream).await?;
    tokio::spawn(connection);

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
    let is_guarded = revocation.is_watching() && !response.body().is_end_stream();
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
