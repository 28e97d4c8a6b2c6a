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

const SILENCE_LIMIT: Duration = Duration::from_secs(120);
const REDIRECT_LIMIT: usize = 5;

/// The addresses that were judged are the ones that are connected to.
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

/// Every URL is judged, because the resolver sees neither an address nor what goes to the proxy.
fn route(address_guard: &AddressGuard, url: &Url) -> Result<Route, NoRoute> {
    address_guard.route(url.host_str().unwrap_or_default())
}

#[derive(Clone)]
pub struct Https(Arc<Shared>);

struct Shared {
    client: Client,
    address_guard: AddressGuard,
    limit_mib: u64,
    received: AtomicU64,
    /// The repository's URL after the first request's redirects.
    moved_to: OnceLock<String>,
    fault: OnceLock<String>,
}

impl Https {
    pub fn new(address_guard: AddressGuard, limit_mib: u64) -> Result<Self> {
        let (judge, chooser) = (address_guard.clone(), address_guard.clone());
        let redirects = Policy::custom(move |attempt| match route(&judge, attempt.url()) {
            Ok(_) => Policy::limited(REDIRECT_LIMIT).redirect(attempt),
            Err(refusal) => attempt.error(refusal),
        });
        let proxy = reqwest::Proxy::custom(move |url| {
            chooser.proxy.clone().filter(|_| matches!(route(&chooser, url), Ok(Route::Proxy(_))))
        });
        let client =
            Client::builder().https_only(true).proxy(proxy).redirect(redirects).timeout(SILENCE_LIMIT);
        let client = client.dns_resolver(Arc::new(Resolver(address_guard.clone()))).build()?;
        Ok(Self(Arc::new(Shared {
            client,
            address_guard,
            limit_mib,
            received: 0.into(),
            moved_to: OnceLock::new(),
            fault: OnceLock::new(),
        })))
    }

    /// The first thing that went wrong.
    pub fn fault(&self) -> Option<String> {
        self.0.fault.get().cloned()
    }

    fn exchange(
        &self,
        method: reqwest::Method,
        url: &str,
        base: &str,
        headers: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Exchange {
        let rest = url.strip_prefix(base).unwrap_or_default();
        let mut request = self
            .0
            .client
            .request(method, self.0.moved_to.get().map_or(url.into(), |base| format!("{base}{rest}")));
        for header in headers {
            if let Some((name, value)) =
                header.as_ref().split_once(':').filter(|(_, value)| !value.trim().is_empty())
            {
                request = request.header(name, value.trim());
            }
        }
        let state = State {
            request: Some(request),
            rest: rest.into(),
            sent: Vec::new(),
            head: Default::default(),
            response: None,
        };
        Exchange { shared: self.0.clone(), state: Arc::new(Mutex::new(state)), reads_head: false }
    }
}

/// One request, which is sent when its answer is first read.
#[derive(Clone)]
pub struct Exchange {
    shared: Arc<Shared>,
    state: Arc<Mutex<State>>,
    reads_head: bool,
}

struct State {
    request: Option<RequestBuilder>,
    /// What follows the repository's URL.
    rest: String,
    sent: Vec<u8>,
    head: io::Cursor<String>,
    response: Option<Response>,
}

impl Exchange {
    fn readers(&self) -> (BufReader<Self>, BufReader<Self>) {
        (
            BufReader::new(Self { reads_head: true, ..self.clone() }),
            BufReader::with_capacity(64 << 10, self.clone()),
        )
    }

    fn receive(&self, buffer: &mut [u8]) -> Result<usize> {
        let (shared, mut state) = (&self.shared, self.state.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(request) = state.request.take() {
            let request = request.body(std::mem::take(&mut state.sent)).build()?;
            route(&shared.address_guard, request.url())?;
            let response = shared
                .client
                .execute(request)
                .map_err(|error| anyhow!(anyhow!(error).root_cause().to_string()))?;
            let status = response.status();
            ensure!(
                status.is_success(),
                "its server answered {status}; only a public repository can be cloned"
            );
            response.url().as_str().strip_suffix(&state.rest).map(|base| shared.moved_to.set(base.into()));
            let lines = response
                .headers()
                .iter()
                .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap_or_default()));
            (state.head, state.response) = (io::Cursor::new(lines.collect()), Some(response));
        }
        if self.reads_head {
            return Ok(state.head.read(buffer)?);
        }
        let length = state.response.as_mut().ok_or(anyhow!("the request failed"))?.read(buffer)?;
        let received = shared.received.fetch_add(length as u64, Ordering::Relaxed);
        ensure!(
            received <= shared.limit_mib << 20,
            "its history is over the limit of {} MiB",
            shared.limit_mib
        );
        Ok(length)
    }
}

impl Read for Exchange {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.receive(buffer)
            .map_err(|error| io::Error::other(self.shared.fault.get_or_init(|| error.to_string()).clone()))
    }
}

impl Write for Exchange {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).sent.write(bytes)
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
