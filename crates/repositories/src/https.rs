//! HTTPS for gix, behind the address guard and within a size limit. gix's own client offers neither.

use std::io::{self, BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use berm_net::address_guard::{AddressGuard, NoRoute, Route};
use gix_transport::client::blocking_io::http::{GetResponse, Http, PostBodyDataKind, PostResponse};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use url::Url;

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const REDIRECT_LIMIT: usize = 5;

/// Returns only the addresses that the guard allows, so that the client connects to the very addresses that
/// were checked. The proxy's own addresses are always allowed.
struct Resolver(AddressGuard);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let address_guard = self.0.clone();
        Box::pin(async move {
            let found: Vec<_> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.map(|address| address.ip()).collect();
            let is_proxy =
                address_guard.proxy.as_ref().is_some_and(|proxy| proxy.host_str() == Some(name.as_str()));
            let allowed = match (AddressGuard { proxy: None, ..address_guard }).choose(found.clone()) {
                _ if is_proxy => found,
                Ok(Route::Direct(allowed)) => allowed,
                _ => return Err(NoRoute::Private.into()),
            };
            Ok(Box::new(allowed.into_iter().map(|address| (address, 0u16).into())) as Addrs)
        })
    }
}

/// Every URL must be checked too, because [`Resolver`] sees neither literal IP addresses nor the hosts of
/// requests that go through the proxy.
fn route(address_guard: &AddressGuard, url: &Url) -> Result<Route, NoRoute> {
    address_guard.route(url.host_str().unwrap_or_default())
}

#[derive(Clone)]
pub struct Https(Arc<Shared>);

struct Shared {
    client: Client,
    address_guard: AddressGuard,
    limit_mib: u64,
    received_bytes: AtomicU64,
    /// The repository's URL after the first request's redirects.
    redirected_base: OnceLock<String>,
    first_error: OnceLock<String>,
}

impl Https {
    pub fn new(address_guard: AddressGuard, limit_mib: u64) -> Result<Self> {
        let redirect_guard = address_guard.clone();
        let redirects = Policy::custom(move |attempt| match route(&redirect_guard, attempt.url()) {
            Ok(_) => Policy::limited(REDIRECT_LIMIT).redirect(attempt),
            Err(refusal) => attempt.error(refusal),
        });
        let proxy_guard = address_guard.clone();
        let proxy = reqwest::Proxy::custom(move |url| {
            proxy_guard.proxy.clone().filter(|_| matches!(route(&proxy_guard, url), Ok(Route::Proxy(_))))
        });
        let client =
            Client::builder().https_only(true).proxy(proxy).redirect(redirects).timeout(IDLE_TIMEOUT);
        let client = client.dns_resolver(Arc::new(Resolver(address_guard.clone()))).build()?;
        Ok(Self(Arc::new(Shared {
            client,
            address_guard,
            limit_mib,
            received_bytes: 0.into(),
            redirected_base: OnceLock::new(),
            first_error: OnceLock::new(),
        })))
    }

    /// The message of the first request that failed.
    pub fn first_error(&self) -> Option<String> {
        self.0.first_error.get().cloned()
    }

    fn exchange(
        &self,
        method: reqwest::Method,
        url: &str,
        base: &str,
        headers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Exchange {
        let url_suffix = url.strip_prefix(base).unwrap_or_default();
        let url = match self.0.redirected_base.get() {
            Some(redirected_base) => format!("{redirected_base}{url_suffix}"),
            None => url.to_owned(),
        };
        let mut request = self.0.client.request(method, url);
        for header in headers {
            if let Some((name, value)) =
                header.as_ref().split_once(':').filter(|(_, value)| !value.trim().is_empty())
            {
                request = request.header(name, value.trim());
            }
        }
        let state = State {
            request: Some(request),
            url_suffix: url_suffix.into(),
            request_body: Vec::new(),
            response_headers: Default::default(),
            response: None,
        };
        Exchange { shared: self.0.clone(), state: Arc::new(Mutex::new(state)), reads_headers: false }
    }
}

/// One request, which is sent when its response is first read. Clones share that request: gix writes the
/// request body to one clone, and reads the response's headers and body from two others.
#[derive(Clone)]
pub struct Exchange {
    shared: Arc<Shared>,
    state: Arc<Mutex<State>>,
    /// Whether reading yields the response's headers, as opposed to its body.
    reads_headers: bool,
}

struct State {
    /// `None` once the request was sent.
    request: Option<RequestBuilder>,
    /// The part of the request's URL that follows the repository's URL.
    url_suffix: String,
    request_body: Vec<u8>,
    response_headers: io::Cursor<String>,
    response: Option<Response>,
}

impl Exchange {
    /// Readers for the response's headers and for its body.
    fn readers(&self) -> (BufReader<Self>, BufReader<Self>) {
        (
            BufReader::new(Self { reads_headers: true, ..self.clone() }),
            BufReader::with_capacity(64 << 10, self.clone()),
        )
    }

    /// Sends `request`, and keeps its response in `state`.
    fn send(&self, request: RequestBuilder, state: &mut State) -> Result<()> {
        let shared = &self.shared;
        let request = request.body(std::mem::take(&mut state.request_body)).build()?;
        route(&shared.address_guard, request.url())?;
        let response = shared
            .client
            .execute(request)
            .map_err(|error| anyhow!(anyhow!(error).root_cause().to_string()))?;
        let status = response.status();
        ensure!(status.is_success(), "its server answered {status}; only a public repository can be cloned");
        if let Some(base) = response.url().as_str().strip_suffix(&state.url_suffix) {
            shared.redirected_base.set(base.into()).ok();
        }
        let header_lines = response
            .headers()
            .iter()
            .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap_or_default()));
        state.response_headers = io::Cursor::new(header_lines.collect());
        state.response = Some(response);
        Ok(())
    }

    fn receive(&self, buffer: &mut [u8]) -> Result<usize> {
        let shared = &self.shared;
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(request) = state.request.take() {
            self.send(request, &mut state)?;
        }
        if self.reads_headers {
            return Ok(state.response_headers.read(buffer)?);
        }
        let length = state.response.as_mut().ok_or(anyhow!("the request failed"))?.read(buffer)?;
        let received_bytes =
            shared.received_bytes.fetch_add(length as u64, Ordering::Relaxed) + length as u64;
        ensure!(
            received_bytes <= shared.limit_mib << 20,
            "its history is over the limit of {} MiB",
            shared.limit_mib
        );
        Ok(length)
    }
}

impl Read for Exchange {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.receive(buffer).map_err(|error| {
            let first_error = self.shared.first_error.get_or_init(|| error.to_string());
            io::Error::other(first_error.clone())
        })
    }
}

impl Write for Exchange {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).request_body.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Http for Https {
    type Headers = BufReader<Exchange>;
    type ResponseBody = BufReader<Exchange>;
    type PostBody = Exchange;

    fn get(
        &mut self,
        url: &str,
        base: &str,
        headers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> gix::Result<GetResponse<Self::Headers, Self::ResponseBody>> {
        let (headers, body) = self.exchange(reqwest::Method::GET, url, base, headers).readers();
        Ok(GetResponse { headers, body })
    }

    fn post(
        &mut self,
        url: &str,
        base: &str,
        headers: impl IntoIterator<Item = impl AsRef<str>>,
        _: PostBodyDataKind,
    ) -> gix::Result<PostResponse<Self::Headers, Self::ResponseBody, Self::PostBody>> {
        let post_body = self.exchange(reqwest::Method::POST, url, base, headers);
        let (headers, body) = post_body.readers();
        Ok(PostResponse { post_body, headers, body })
    }

    fn configure(&mut self, _: &dyn std::any::Any) -> gix::Result<()> {
        Ok(())
    }
}
