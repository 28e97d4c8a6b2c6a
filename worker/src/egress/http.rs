//! Forwards a guest's HTTP requests one by one. Each must name the host that the guest connected to.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berm_net::address_guard::Route;
use berm_net::forwarding;
use berm_protocol::link::{Duplex, MAX_PAYLOAD_BYTES};
use berm_types::events::Reason;
use bytes::Bytes;
use futures::StreamExt;
use futures::future::BoxFuture;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{HOST, HeaderName, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::http1::Builder;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::task::AbortOnDropHandle;

use super::upstream::{dial, dial_proxy, proxy_authorization};
use super::{Egress, Refused, Target, valid_domain};

/// How long to wait for response headers. A client that leaves during the wait is not noticed.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1800);

/// Trusts the host's certificates, or those in `SSL_CERT_FILE`.
pub(super) fn client_config() -> Result<ClientConfig> {
    static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.into()
    });
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(config.with_root_certificates(ROOTS.clone()).with_no_client_auth())
}

/// The upstream side of one guest connection.
pub struct Origin {
    route: Route,
    /// Whether the origin is reached over TLS, and so gets the credentials.
    secure: bool,
    /// A connection that has not been used yet.
    dialled: Option<Box<dyn Duplex>>,
    open: Option<HttpConnection>,
    /// Relays an upgraded connection, such as a WebSocket.
    tunnel: Option<BoxFuture<'static, ()>>,
}

struct HttpConnection {
    sender: SendRequest<Incoming>,
    _task: AbortOnDropHandle<()>,
}

impl Origin {
    pub fn plain(route: Route) -> Self {
        Self { route, secure: false, dialled: None, open: None, tunnel: None }
    }

    pub fn secure(route: Route, dialled: Box<dyn Duplex>) -> Self {
        Self { secure: true, dialled: Some(dialled), ..Self::plain(route) }
    }

    async fn connect(&mut self, target: &Target) -> Result<HttpConnection> {
        let mut stream = match (self.dialled.take(), &self.route) {
            (Some(dialled), _) => dialled,
            // Proxies often refuse CONNECT to port 80, so plain requests go to the proxy itself.
            (_, Route::Proxy(proxy)) if !self.secure => dial_proxy(proxy).await?,
            (_, route) => dial(route, target).await?,
        };
        if self.secure {
            let connector = TlsConnector::from(Arc::new(client_config()?));
            let (reader, writer) =
                tokio::io::split(connector.connect(target.host.clone().try_into()?, stream).await?);
            // Many servers close without a TLS close_notify. Truncation is still detected in a body with a
            // length.
            let is_abrupt_close = |read: &io::Result<_>| {
                read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof)
            };
            let pieces = ReaderStream::with_capacity(reader, MAX_PAYLOAD_BYTES)
                .take_while(move |read| std::future::ready(!is_abrupt_close(read)));
            stream = Box::new(tokio::io::join(StreamReader::new(pieces), writer));
        }
        let (sender, connection) = forwarding::connect(stream).await?;
        Ok(HttpConnection { sender, _task: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    async fn exchange(
        &mut self,
        egress: &Egress,
        target: &Target,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>> {
        ensure!(names_only_target(&request, target), Refused(Reason::NameMismatch));
        // The answer to TRACE would show the credentials.
        ensure!(![Method::CONNECT, Method::TRACE].contains(request.method()), Refused(Reason::Policy));
        if !request.headers().contains_key(HOST) {
            request.headers_mut().insert(HOST, target.to_string().try_into()?);
        }
        let mut open = self.open.take();
        if let Some(HttpConnection { sender, .. }) = &mut open
            && sender.ready().await.is_err()
        {
            open = None;
        }
        let open = match open {
            Some(open) => open,
            None => self.connect(target).await?,
        };
        if self.secure {
            for (name, value) in egress.rules.borrow().headers_for(&target.host) {
                request.headers_mut().insert(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
            }
        } else if let Route::Proxy(proxy) = &self.route {
            let path = request.uri().path_and_query().context("the request has no path")?;
            *request.uri_mut() = hyper::Uri::builder()
                .scheme("http")
                .authority(&*target.host)
                .path_and_query(path.clone())
                .build()?;
            request.headers_mut().extend(proxy_authorization(proxy));
        }
        let forwarding = forwarding::forward(&mut self.open.insert(open).sender, request);
        let (response, tunnel) =
            tokio::time::timeout(RESPONSE_TIMEOUT, forwarding).await.context("it did not answer")??;
        self.tunnel = tunnel;
        Ok(response)
    }
}

/// Whether every `Host` header, and the URI's authority, name the target.
fn names_only_target<B>(request: &Request<B>, target: &Target) -> bool {
    let hosts = request.headers().get_all(HOST).iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    hosts.chain(request.uri().authority().cloned().map(Some)).all(|named| {
        named.is_some_and(|named| {
            let is_same =
                named.host() == target.host || valid_domain(named.host()).as_ref() == Some(&target.host);
            is_same
                && !named.as_str().contains('@')
                && named.port_u16().is_none_or(|port| port == target.port)
        })
    })
}

pub async fn serve(
    egress: &Egress,
    target: &Target,
    guest: impl Duplex + 'static,
    origin: Origin,
) -> Result<()> {
    let origin = Mutex::new(origin);
    let answer = async |request| {
        let exchanged = origin.lock().await.exchange(egress, target, request).await;
        Ok::<_, Infallible>(exchanged.map_or_else(
            |error| error_response(egress, target, &error).map(Either::Right),
            |response| response.map(Either::Left),
        ))
    };
    let mut server = Builder::new();
    server.preserve_header_case(true).auto_date_header(false).half_close(true);
    server.serve_connection(TokioIo::new(guest), hyper::service::service_fn(&answer)).with_upgrades().await?;
    if let Some(tunnel) = origin.into_inner().tunnel {
        tunnel.await;
    }
    Ok(())
}

fn error_response(egress: &Egress, target: &Target, error: &anyhow::Error) -> Response<Full<Bytes>> {
    egress.report_error(error, &target.to_string());
    let mut response =
        Response::new(format!("berm did not pass this request to {target}: {error:#}\n").into());
    *response.status_mut() =
        if error.is::<Refused>() { StatusCode::FORBIDDEN } else { StatusCode::BAD_GATEWAY };
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_in_a_request_must_be_the_targets() {
        let fits = |uri: &str, hosts: &[&str]| {
            let request = hosts.iter().fold(Request::get(uri), |request, host| request.header(HOST, *host));
            names_only_target(&request.body(()).unwrap(), &Target { host: "a.example".into(), port: 443 })
        };
        assert!(
            fits("/", &["A.example."]) && fits("https://a.example/", &["a.example:443"]) && fits("/", &[])
        );
        assert!(!fits("https://b.example/", &["a.example"]) && !fits("/", &["a.example", "b.example"]));
        for host in ["b.example", "a.example:444", "b.example@a.example", "a.example.b", "a.example b", ""] {
            assert!(!fits("/", &[host]), "{host}");
        }
    }
}
