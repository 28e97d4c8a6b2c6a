//! Requests to the API. Each mutation has an idempotency key, and is retried with the same key until its
//! outcome is known.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berm_types::envelopes::{List, Results};
use berm_types::id::{JobId, RunId, random_text};
use berm_types::runs::Run;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Host;

use super::connection::Connection;
use super::errors::{ErrorResponse, NoResponse};
use super::reply::{JobProgress, WithJson};
use super::waiting::{self, ShownReasons, Subject};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const MAX_PAGE_SIZE: usize = 100;
/// How long the API may hold a request that waits for a job or a Run to finish.
const LONG_POLL_SECONDS: u32 = 30;

pub struct Api {
    http: reqwest::Client,
    pub url: String,
    token: String,
    /// How long a failing request is retried.
    retry_window: Duration,
    has_answered: AtomicBool,
    /// The start of every idempotency key: `--key`, or random text.
    key_prefix: String,
    /// Whether the user passed `--key`, in which case this command may be a repeat.
    pub is_key_given: bool,
    keys_used: AtomicU32,
    pub shown_reasons: ShownReasons,
}

/// The body `{}`.
#[derive(Serialize)]
pub struct EmptyBody {}

/// Serializes `request`, with a null for `field` if the object at the JSON pointer `parent` lacks it.
///
/// The API tells a null from an absent field when it compares a retry with the original request. So a
/// null that a released client sent must still be sent, or repeating a `--key` would be a conflict.
pub fn with_explicit_null(request: &impl Serialize, parent: &str, field: &str) -> Result<Value> {
    let mut body = serde_json::to_value(request)?;
    if let Some(Value::Object(fields)) = body.pointer_mut(parent) {
        fields.entry(field).or_insert(Value::Null);
    }
    Ok(body)
}

pub fn url_encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Appends a query string to `path`, leaving out the parameters that have no value.
pub fn with_query<'a>(
    path: &str,
    parameters: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> String {
    let pairs: Vec<_> = parameters
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{name}={}", url_encode(value?))))
        .collect();
    format!("{path}?{}", pairs.join("&"))
}

impl Api {
    pub fn new(connection: Connection, data_dir: &Path) -> Result<Self> {
        let (url, token) = connection.url_and_token(data_dir)?;
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let mut http = reqwest::Client::builder()
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none());
        if is_loopback {
            http = http.no_proxy();
        }
        if is_loopback && url.scheme() == "http" {
            // Loading the host's certificates would be most of the client's start-up time.
            http = http.tls_certs_only([]);
        }
        Ok(Self {
            http: http.build()?,
            url: url.as_str().trim_end_matches('/').into(),
            token,
            retry_window: Duration::from_secs(connection.retry_seconds.into()),
            has_answered: false.into(),
            is_key_given: connection.key.is_some(),
            key_prefix: connection.key.unwrap_or_else(|| random_text(24)),
            keys_used: 0.into(),
            shown_reasons: ShownReasons::default(),
        })
    }

    /// Keys are numbered in order, so a command that is repeated with the same `--key` repeats its keys.
    pub fn next_key(&self) -> String {
        let number = self.keys_used.fetch_add(1, Relaxed);
        format!("{}.{number}", self.key_prefix)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token)
    }

    pub fn request_with_key(&self, method: Method, path: &str, key: &str) -> RequestBuilder {
        self.request(method, path).header("Idempotency-Key", key)
    }

    /// Sends a request without retries, and says why if it has to wait for a job. An error status becomes an
    /// [`ErrorResponse`].
    pub async fn send_once(&self, request: RequestBuilder) -> Result<Response> {
        let request = request.build()?;
        let subject = request.url().as_str().strip_prefix(&self.url).and_then(Subject::of_path);
        let response = match subject {
            None => self.http.execute(request).await?,
            Some(subject) => tokio::select! {
                response = self.http.execute(request) => response?,
                never = waiting::explain(self, subject) => never,
            },
        };
        self.has_answered.store(true, Relaxed);
        let status = response.status();
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        let has_job = response.headers().contains_key("job-id");
        let body = response.bytes().await?;
        Err(ErrorResponse::parse(&self.url, status, has_job, &body).into())
    }

    /// Repeats `attempt` while it fails with transient errors, for up to `--retry-seconds`. A failure to
    /// connect is not retried if the API has never answered, because the API is probably not running.
    pub async fn with_retries<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let mut failing_since = Instant::now();
        let mut backoff = MIN_BACKOFF;
        loop {
            let began = Instant::now();
            let error = match attempt().await {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            // An attempt that lasted this long had reached the API, so its failure starts a new outage.
            if began.elapsed() > 2 * CONNECT_TIMEOUT {
                failing_since = Instant::now();
            }
            let has_time_left = failing_since.elapsed() < self.retry_window;
            if let Some(network_error) = error.downcast_ref::<reqwest::Error>() {
                let was_reachable = self.has_answered.load(Relaxed) || !network_error.is_connect();
                if !(was_reachable && has_time_left) {
                    return Err(self.no_response(&error).into());
                }
            } else {
                let is_transient =
                    error.downcast_ref::<ErrorResponse>().is_some_and(|response| response.is_transient);
                if !(is_transient && has_time_left) {
                    return Err(error);
                }
            }
            tokio::time::sleep(backoff).await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    fn no_response(&self, error: &anyhow::Error) -> NoResponse {
        let advice = if !self.has_answered.load(Relaxed) {
            ". Is it running?".into()
        } else if self.keys_used.load(Relaxed) == 0 {
            String::new()
        } else {
            format!(
                ". To go on without doing anything twice, repeat the command with `--key {}`",
                self.key_prefix
            )
        };
        NoResponse(format!("no answer from berm at {}: {}{advice}", self.url, error.root_cause()))
    }

    fn unexpected_reply(&self) -> String {
        format!("{} does not answer as berm does", self.url)
    }

    /// Sends a request with retries, and returns the whole body, with any envelope.
    async fn fetch_body(&self, request: impl Fn() -> RequestBuilder) -> Result<Value> {
        let bytes = self.with_retries(async || Ok(self.send_once(request()).await?.bytes().await?)).await?;
        serde_json::from_slice(&bytes).with_context(|| self.unexpected_reply())
    }

    pub fn decode<T: DeserializeOwned>(&self, json: Value) -> Result<T> {
        serde_json::from_value(json).with_context(|| self.unexpected_reply())
    }

    /// Decodes a response body, without the `data` envelope that `/v1` routes add.
    pub fn decode_reply<T: DeserializeOwned>(&self, mut body: Value) -> Result<T> {
        let reply = body.get_mut("data").map(Value::take).unwrap_or(body);
        self.decode(reply)
    }

    /// Sends a request with retries, and decodes the reply.
    pub async fn fetch<T: DeserializeOwned>(&self, request: impl Fn() -> RequestBuilder) -> Result<T> {
        self.decode_reply(self.fetch_body(request).await?)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.fetch(|| self.request(Method::GET, path)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.mutate(Method::POST, path, body).await
    }

    pub async fn put<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.mutate(Method::PUT, path, body).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.mutate(Method::DELETE, path, &EmptyBody {}).await
    }

    pub async fn mutate<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        let key = self.next_key();
        self.fetch(|| self.request_with_key(method.clone(), path, &key).json(body)).await
    }

    /// Posts a request and returns its job, without waiting for the job to run.
    pub async fn submit_job(&self, path: &str, body: &impl Serialize) -> Result<JobProgress> {
        let key = self.next_key();
        let request =
            || self.request_with_key(Method::POST, path, &key).header("Prefer", "respond-async").json(body);
        self.fetch(request).await
    }

    /// Reads up to `max_items` items of a list, page by page.
    pub async fn list<T: DeserializeOwned>(&self, path: &str, max_items: usize) -> Result<Vec<T>> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let mut items = Vec::new();
        let mut cursor = String::new();
        loop {
            let page_size = (max_items - items.len()).clamp(1, MAX_PAGE_SIZE);
            let page_path = format!("{path}{separator}limit={page_size}&cursor={}", url_encode(&cursor));
            let page = self.get_page(&page_path).await?;
            items.extend(page.data);
            match page.next_cursor {
                Some(next) if items.len() < max_items => cursor = next,
                _ => return Ok(items),
            }
        }
    }

    /// Reads a page from `/api` or from `/v1`, and returns either in the form of `/v1`.
    async fn get_page<T: DeserializeOwned>(&self, path: &str) -> Result<List<T>> {
        let body = self.fetch_body(|| self.request(Method::GET, path)).await?;
        if path.starts_with("/api/") {
            let page: Results<T> = self.decode(body)?;
            Ok(List { data: page.results, next_cursor: page.next_cursor })
        } else {
            self.decode(body)
        }
    }

    pub async fn wait_for_job(&self, id: &JobId) -> Result<WithJson<JobProgress>> {
        self.long_poll(&format!("/v1/jobs/{id}"), |job: &JobProgress| job.finished_at.is_some()).await
    }

    pub async fn wait_for_run(&self, id: &RunId) -> Result<WithJson<Run>> {
        self.long_poll(&format!("/v1/runs/{id}"), |run: &Run| run.finished_at.is_some()).await
    }

    async fn long_poll<T: DeserializeOwned>(
        &self,
        path: &str,
        is_finished: impl Fn(&T) -> bool,
    ) -> Result<WithJson<T>> {
        loop {
            let resource: WithJson<T> = self.get(&format!("{path}?wait={LONG_POLL_SECONDS}")).await?;
            if is_finished(&resource) {
                return Ok(resource);
            }
        }
    }
}
