//! Requests for an App's own pages, told from the API's by their `Host`. They go to the App's
//! server as they are, WebSockets too.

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

/// One of an App's two host names.
struct Address {
    slug: String,
    stage: Stage,
    host: String,
}

impl ApiState {
    fn address_of(&self, request: &Request) -> Option<Address> {
        let named = request
            .uri()
            .authority()
            .cloned()
            .or_else(|| Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok())?;
        let host = named.host().trim_end_matches('.').to_ascii_lowercase();
        let labels = host
            .strip_suffix(&self.settings.domain)?
            .strip_suffix('.')
            .filter(|_| self.public_url.host_str() != Some(&host))?;
        let (slug, stage) = match labels.split_once('.') {
            Some((slug, PREVIEW_LABEL)) => (slug, Stage::Preview),
            _ => (labels, Stage::Production),
        };
        Some(Address { slug: slug.into(), stage, host })
    }
}

pub async fn divert(
    State(api): State<Api>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let Some(address) = api.address_of(&request) else { return next.run(request).await };
    let response = pass_on(&api, &address, peer, request)
        .await
        .unwrap_or_else(|error| refusal(error.into_failure(), address.stage));
    metrics::counter!("berm_gateway_requests_total", "stage" => address.stage.as_str(), "status" => response.status().as_str().to_owned()).increment(1);
    response
}

async fn pass_on(api: &Api, address: &Address, peer: SocketAddr, mut request: Request) -> Result<Response> {
    let site = upstream::find(api, address).await?;
    let revocation = Revocation::default();
    if address.stage == Stage::Preview {
        match preview_access::admit(api, &site.app_id, &address.host, &mut request).await? {
            Admission::Granted(token) => revocation.watch(&api.pool, &token),
            Admission::Redirected(redirect) => return Ok(redirect),
        }
    }
    let (mut sender, connection) = forwarding::connect(upstream::connect(api, address, site).await?).await?;
    tokio::spawn(connection);

    // In a request with a whole URL, it is that which has led here, and not `Host`.
    if let Some(named) = request.uri().authority().cloned() {
        request.headers_mut().insert(HOST, named.as_str().rsplit('@').next().unwrap_or_default().try_into()?);
        *request.uri_mut() = request.uri().path_and_query().map_or("/", |path| path.as_str()).parse()?;
    }
    let headers = request.headers_mut();
    let earlier = headers.get_all("x-forwarded-for").iter().filter_map(|value| value.to_str().ok());
    let clients = earlier.chain([&*peer.ip().to_string()]).collect::<Vec<_>>().join(", ");
    headers.insert("x-forwarded-for", clients.try_into()?);
    headers.insert("x-forwarded-proto", api.public_url.scheme().try_into()?);
    let host = headers.get(HOST).cloned().map_or_else(|| address.host.parse(), Ok)?;
    headers.extend([(HOST, host.clone()), ("x-forwarded-host".try_into()?, host)]);
    let forwarded = revocation.guard(forwarding::forward(&mut sender, request)).await?;
    let (mut response, tunnel) = forwarded
        .map_err(|_| Failure::new(Code::ServerFailed, "The App's server did not answer with HTTP."))?;
    if let Some(tunnel) = tunnel {
        let revocation = revocation.clone();
        tokio::spawn(async move { revocation.guard(tunnel).await });
    }
    preview_access::guard_cookies(response.headers_mut());
    let mut response = response.map(Body::new);
    if response
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
    {
        reply::ask_not_to_buffer(&mut response);
    }
    let is_guarded = address.stage == Stage::Preview && !response.body().is_end_stream();
    Ok(if is_guarded { response.map(|body| revocation.guard_body(body)) } else { response })
}

/// In plain text. Anyone may see production, so its causes are for the App's log alone.
fn refusal(Failure { code, message, detail }: Failure, stage: Stage) -> Response {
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
