//! HTTPS for gix, behind the address guard and within a size limit. gix's own client offers neither.

use std::io::{self, BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};
use berm_net::address_guard::AddressGuard;
use berm_net::guarded_http::{GuardedClient, Schemes};
use berm_types::environments::GitCredentials;
use gix_transport::client::blocking_io::http::{GetResponse, Http, PostBodyDataKind, PostResponse};
use reqwest::StatusCode;
use reqwest::blocking::{RequestBuilder, Response};
use url::{Origin, Url};

/// What the requests for a repository and for all its submodules share.
pub struct Downloads {
    client: GuardedClient,
    /// The credentials, and the only server that gets them.
    login: Option<(Origin, GitCredentials)>,
    limit_mib: u64,
    received_bytes: AtomicU64,
}

impl Downloads {
    pub fn new(
        guard: AddressGuard,
        login: Option<(Origin, GitCredentials)>,
        limit_mib: u64,
    ) -> Result<Arc<Self>> {
        let client = GuardedClient::new(Some(guard), Schemes::HttpsOnly)?;
        Ok(Arc::new(Self { client, login, limit_mib, received_bytes: 0.into() }))
    }

    fn credentials_for(&self, url: &str) -> Option<&GitCredentials> {
        let (origin, credentials) = self.login.as_ref()?;
        (Url::parse(url).ok()?.origin() == *origin).then_some(credentials)
    }
}

/// The client for one repository.
#[derive(Clone)]
pub struct Https(Arc<Shared>);

struct Shared {
    downloads: Arc<Downloads>,
    /// The repository's URL after the first request's redirects.
    redirected_base: OnceLock<String>,
    first_error: OnceLock<String>,
}

impl Https {
    pub fn new(downloads: Arc<Downloads>) -> Self {
        Self(Arc::new(Shared { downloads, redirected_base: OnceLock::new(), first_error: OnceLock::new() }))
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
        let downloads = &self.0.downloads;
        let mut request = downloads.client.request(method, &url);
        if let Some(GitCredentials { username, password }) = downloads.credentials_for(&url) {
            request = request.basic_auth(username.as_deref().unwrap_or("git"), Some(password));
        }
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
        let response = shared.downloads.client.send(request.body(std::mem::take(&mut state.request_body)))?;
        match (response.status(), shared.downloads.credentials_for(response.url().as_str())) {
            (status, _) if status.is_success() => {}
            (
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND),
                credentials,
            ) => {
                let advice = match credentials {
                    Some(_) => "check the URL and the credentials",
                    None => "check the URL. A private repository needs credentials for its own server",
                };
                bail!("its server answered {status}; {advice}")
            }
            (status, _) => bail!("its server answered {status}"),
        }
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
        let shared = &self.shared.downloads;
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
