//! Requests to the API. Each mutation has a key, and is retried with it until its answer is known.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berm_types::id::random_text;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde_json::Value;
use url::Host;

use super::connection::Connection;
use super::text;

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Api {
    http: reqwest::Client,
    pub url: String,
    token: String,
    patience: Duration,
    has_answered: AtomicBool,
    key: String,
    pub is_key_given: bool,
    keys_used: AtomicU32,
}

/// An answer that is no success.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    /// Empty if it is not berm that answered.
    pub code: String,
    message: String,
    /// Whether the same request may get another answer.
    is_passing: bool,
}

impl Refusal {
    pub fn code_of(error: &anyhow::Error) -> &str {
        error.downcast_ref::<Self>().map_or("", |refusal| &refusal.code)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unanswered(String);

/// An error of the API, or of a job.
pub fn described(error: &Value) -> String {
    let [message, code, detail] = ["message", "code", "detail"].map(|field| text(&error[field]));
    format!("{message} ({code})\n{detail}").trim_end().into()
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// `path` with those of the parameters that have a value.
pub fn with_query<'a>(
    path: &str,
    parameters: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> String {
    let given = parameters.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", encode(value?))));
    format!("{path}?{}", given.collect::<Vec<_>>().join("&"))
}

/// A body, less the envelope of `/v1`.
pub fn unwrapped(mut body: Value) -> Value {
    body.get_mut("data").map(Value::take).unwrap_or(body)
}

impl Api {
    pub fn new(connection: Connection) -> Result<Self> {
        let (url, token) = connection.login()?;
        let is_local = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let http = reqwest::Client::builder()
            .http1_only()
            .connect_timeout(CONNECT_LIMIT)
            .redirect(reqwest::redirect::Policy::none());
        Ok(Self {
            http: if is_local { http.no_proxy() } else { http }.build()?,
            url: url.as_str().trim_end_matches('/').into(),
            token,
            patience: Duration::from_secs(connection.retry_seconds.into()),
            has_answered: false.into(),
            is_key_given: connection.key.is_some(),
            key: connection.key.unwrap_or_else(|| random_text(24)),
            keys_used: 0.into(),
        })
    }

    /// The same for the same mutation of a command that is given the same `--key` again.
    pub fn next_key(&self) -> String {
        format!("{}.{}", self.key, self.keys_used.fetch_add(1, Relaxed))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token)
    }

    pub fn mutation(&self, method: Method, path: &str, key: &str) -> RequestBuilder {
        self.request(method, path).header("Idempotency-Key", key)
    }

    /// Sends it once.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await?;
        self.has_answered.store(true, Relaxed);
        let (status, has_job) = (response.status(), response.headers().contains_key("job-id"));
        if status.is_success() || status.is_informational() {
            return Ok(response);
        }
        let error = serde_json::from_slice::<Value>(&response.bytes().await?)
            .unwrap_or_default()
            .get("error")
            .cloned()
            .unwrap_or_default();
        let code = text(&error["code"]);
        let is_passing = match code {
            "" => matches!(status.as_u16(), 502..=504),
            "database_unavailable" | "request_timeout" => true,
            // With a job, it is that job's end, and a retry would only replay it.
            "execution_unavailable" | "store_unavailable" | "too_many_jobs" | "interrupted" => !has_job,
            _ => false,
        };
        let message = match code {
            "" => format!("{} answered {status}, and not as berm does", self.url),
            _ => described(&error),
        };
        Err(Refusal { status, code: code.into(), message, is_passing }.into())
    }

    /// Repeats `attempt` while its failures are passing. An API that has never answered is not waited for.
    pub async fn retrying<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let (mut failing_since, mut pause) = (Instant::now(), Duration::from_millis(50));
        loop {
            let began = Instant::now();
            let error = match attempt().await {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            // One that lasted so long had been taken, and the trouble is new.
            if began.elapsed() > 2 * CONNECT_LIMIT {
                failing_since = Instant::now();
            }
            let may_go_on = failing_since.elapsed() < self.patience;
            match (error.downcast_ref::<Refusal>(), error.downcast_ref::<reqwest::Error>()) {
                (Some(refusal), _) if refusal.is_passing && may_go_on => {}
                (_, Some(lost)) if may_go_on && (self.has_answered.load(Relaxed) || !lost.is_connect()) => {}
                (_, Some(_)) => return Err(self.unanswered(&error).into()),
                _ => return Err(error),
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn unanswered(&self, error: &anyhow::Error) -> Unanswered {
        let cure = match (self.has_answered.load(Relaxed), self.keys_used.load(Relaxed)) {
            (false, _) => ". Is it running?".into(),
            (true, 0) => String::new(),
            (true, _) => format!(
                ". To go on without doing anything twice, repeat the command with `--key {}`",
                self.key
            ),
        };
        Unanswered(format!("no answer from berm at {}: {}{cure}", self.url, error.root_cause()))
    }

    async fn body(&self, request: impl Fn() -> RequestBuilder) -> Result<Value> {
        let bytes = self.retrying(async || Ok(self.send(request()).await?.bytes().await?)).await?;
        serde_json::from_slice(&bytes).with_context(|| format!("{} does not answer as berm does", self.url))
    }

    pub async fn json(&self, request: impl Fn() -> RequestBuilder) -> Result<Value> {
        self.body(request).await.map(unwrapped)
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.json(|| self.request(Method::GET, path)).await
    }

    pub async fn change(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let key = self.next_key();
        self.json(|| self.mutation(method.clone(), path, &key).json(&body)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Result<Value> {
        self.change(Method::POST, path, body).await
    }

    /// Returns the job at once.
    pub async fn queue(&self, path: &str, body: Value) -> Result<Value> {
        let key = self.next_key();
        self.json(|| self.mutation(Method::POST, path, &key).header("Prefer", "respond-async").json(&body))
            .await
    }

    /// The first `most` of a list, on either surface.
    pub async fn list(&self, path: &str, most: usize) -> Result<Vec<Value>> {
        let (mut all, mut cursor) = (Vec::new(), String::new());
        loop {
            let joint = if path.contains('?') { '&' } else { '?' };
            let page =
                format!("{path}{joint}limit={}&cursor={}", (most - all.len()).clamp(1, 100), encode(&cursor));
            let page = self.body(|| self.request(Method::GET, &page)).await?;
            all.extend(
                ["data", "results"].iter().filter_map(|field| page[field].as_array()).flatten().cloned(),
            );
            match page["nextCursor"].as_str().or(page["next_cursor"].as_str()) {
                Some(next) if all.len() < most => cursor = next.into(),
                _ => return Ok(all),
            }
        }
    }

    /// A job or a Run, once it has ended.
    pub async fn ended(&self, path: &str) -> Result<Value> {
        loop {
            let found = self.get(&format!("{path}?wait=30")).await?;
            if !found["finishedAt"].is_null() {
                return Ok(found);
            }
        }
    }
}
