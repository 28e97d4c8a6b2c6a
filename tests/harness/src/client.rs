//! A plain HTTP client for the API.

use reqwest::blocking::{Body, RequestBuilder};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::{patience, text, wait_for};

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub token: String,
    http: reqwest::blocking::Client,
}

pub struct Request(RequestBuilder);

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Vec<u8>,
    /// Null unless the body is JSON.
    pub body: Value,
}

impl Client {
    pub fn new(url: &str, token: &str) -> Self {
        let http = reqwest::blocking::Client::builder()
            .no_proxy()
            // The API speaks plain HTTP, and loading the host's certificates is slow.
            .tls_certs_only([])
            .redirect(reqwest::redirect::Policy::none())
            .timeout(2 * patience())
            .build()
            .unwrap();
        Self { url: url.into(), token: token.into(), http }
    }

    /// An empty token is not sent.
    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    pub fn request(&self, method: &str, path: &str) -> Request {
        let request = self.http.request(method.parse().unwrap(), format!("{}{path}", self.url));
        Request(if self.token.is_empty() { request } else { request.bearer_auth(&self.token) })
    }

    /// The binary, as a user of this API runs it.
    pub fn cli(&self, arguments: &[&str]) -> std::process::Command {
        let mut command = crate::berm();
        command.args(arguments).env("BERM_URL", &self.url).env("BERM_TOKEN", &self.token);
        command
    }

    /// Bash, in which `berm` is the binary under test and acts as this client.
    pub fn shell(&self) -> std::process::Command {
        let path =
            format!("{}:{}", crate::binary().parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut shell = std::process::Command::new("bash");
        shell.env("PATH", path).env("BERM_URL", &self.url).env("BERM_TOKEN", &self.token);
        shell
    }

    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path).send()
    }

    pub fn post(&self, path: &str, body: Value) -> Request {
        self.request("POST", path).json(&body)
    }

    /// Polls a job or a Run until it has ended.
    #[track_caller]
    pub fn ended(&self, path: &str) -> Value {
        let poll = || self.get(&format!("{path}?wait=10")).data(200);
        wait_for(path, || Some(poll()).filter(|found| !found["finishedAt"].is_null()))
    }

    #[track_caller]
    pub fn job_ended(&self, job: &str) -> Value {
        self.ended(&format!("/v1/jobs/{job}"))
    }

    pub fn job(&self, job: &str) -> Value {
        self.get(&format!("/v1/jobs/{job}")).data(200)
    }
}

impl Request {
    pub fn header(self, name: &str, value: &str) -> Self {
        Self(self.0.header(name, value))
    }

    pub fn key(self, key: &str) -> Self {
        self.header("Idempotency-Key", key)
    }

    pub fn fresh_key(self) -> Self {
        self.key(&berm_types::id::random_text(20))
    }

    pub fn json(self, body: &Value) -> Self {
        Self(self.0.json(body))
    }

    pub fn body(self, media_type: &str, body: impl Into<Body>) -> Self {
        Self(self.0.header("Content-Type", media_type).body(body))
    }

    pub fn timeout(self, limit: std::time::Duration) -> Self {
        Self(self.0.timeout(limit))
    }

    pub fn send(self) -> Reply {
        self.try_send().unwrap()
    }

    pub fn try_send(self) -> reqwest::Result<Reply> {
        let response = self.0.send()?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let bytes = response.bytes()?.to_vec();
        Ok(Reply { status, headers, body: serde_json::from_slice(&bytes).unwrap_or_default(), bytes })
    }

    /// For a body that is read as it comes.
    pub fn stream(self) -> impl std::io::Read + Send {
        self.0.send().unwrap().error_for_status().unwrap()
    }

    /// Sends it with `Prefer: respond-async`, and returns the job's id.
    #[track_caller]
    pub fn queue(self) -> String {
        text(&self.header("Prefer", "respond-async").send().data(202)["id"]).into()
    }
}

impl Reply {
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.bytes));
        self.body.clone()
    }

    /// What is inside the `/v1` envelope.
    #[track_caller]
    pub fn data(&self, status: u16) -> Value {
        self.expect(status)["data"].take()
    }

    /// Returns the error's message.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> String {
        let error = &self.expect(status)["error"];
        assert_eq!(error["code"], code, "{error}");
        text(&error["message"]).into()
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_else(|| panic!("the reply has no {name}")).to_str().unwrap()
    }
}
