//! E2B's protocol: plain requests, and the real SDKs.

use std::collections::BTreeMap;
use std::io::Read;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Client, Environment, Reply, Request, berm, output_of, source, text, tool};

#[derive(Clone)]
pub struct E2bSandbox {
    pub client: Client,
    pub id: String,
    pub access_token: String,
    /// The response to the create or the connect.
    pub created: Value,
}

impl Client {
    /// A request to one of E2B's control routes.
    pub fn e2b(&self, method: &str, path: &str) -> Request {
        self.with_token("").request(method, path).header("X-API-KEY", &self.token)
    }

    #[track_caller]
    pub fn e2b_sandbox(&self, body: Value) -> E2bSandbox {
        E2bSandbox::of(self, self.e2b("POST", "/v2/sandboxes").json(&body).send().expect(201))
    }

    /// A program in the tools folder, with the variables that `berm e2b` prints.
    pub fn e2b_program(&self, program: &str) -> Command {
        let printed = output_of(berm().args(["e2b", "--json", "--url", &self.url, "--token", &self.token]));
        let mut command = tool(program);
        command.envs(serde_json::from_str::<BTreeMap<String, String>>(&printed).unwrap());
        command.env_remove("E2B_DEBUG").env("NO_PROXY", "*").env("no_proxy", "*");
        command.env("DO_NOT_TRACK", "1").env("LANGSMITH_TRACING", "false");
        command.current_dir(source("tests/e2b"));
        command
    }

    /// Runs pytest in `tests/e2b` with the `current` or the `older` SDK. Returns the counts, as in `3 passed`.
    #[track_caller]
    pub fn pytest(&self, generation: &str, arguments: &[&str]) -> String {
        let printed = output_of(self.e2b_program(&format!("e2b-{generation}/bin/pytest")).args(arguments));
        let counts = printed.lines().last().unwrap().split(" in ").next().unwrap();
        counts.split(", ").filter(|count| !count.contains("warning")).collect::<Vec<_>>().join(", ")
    }
}

/// One message of a Connect stream.
pub fn frame(message: &Value) -> Vec<u8> {
    let json = message.to_string();
    [&[0][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

/// The messages of a Connect stream, up to and including the one that ends it.
pub struct Frames(Box<dyn Read + Send>);

impl Iterator for Frames {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut header = [0; 5];
        self.0.read_exact(&mut header).ok()?;
        let mut json = vec![0; u32::from_be_bytes(header[1..].try_into().unwrap()) as usize];
        self.0.read_exact(&mut json).ok()?;
        Some(serde_json::from_slice(&json).unwrap())
    }
}

impl Request {
    pub fn frames(self, body: Vec<u8>) -> Frames {
        Frames(Box::new(self.body("application/connect+json", body).stream()))
    }
}

impl E2bSandbox {
    #[track_caller]
    pub fn of(client: &Client, created: Value) -> Self {
        let [id, access_token] =
            ["sandboxID", "envdAccessToken"].map(|field| text(&created[field]).to_owned());
        Self { client: client.clone(), id, access_token, created }
    }

    /// A request to one of the sandbox's control routes.
    pub fn control(&self, method: &str, rest: &str) -> Request {
        self.client.e2b(method, &format!("/sandboxes/{}{rest}", self.id))
    }

    /// A request to one of the agent's routes.
    pub fn agent(&self, method: &str, path: &str) -> Request {
        let request = self.client.with_token("").request(method, path);
        request.header("E2b-Sandbox-Id", &self.id).header("X-Access-Token", &self.access_token)
    }

    pub fn host(&self, port: u16) -> String {
        format!("{port}-{}.{}", self.id, text(&self.created["domain"]))
    }

    /// A request to a port's host name, with no token.
    pub fn visit(&self, port: u16, path: &str) -> Request {
        self.client.with_token("").request("GET", path).header("Host", &self.host(port))
    }

    #[track_caller]
    pub fn environment(&self) -> Environment {
        let id = text(&self.client.get(&format!("/v1/environments?name={}", self.id)).data(200)[0]["id"])
            .to_owned();
        Environment { client: self.client.clone(), path: format!("/v1/environments/{id}"), id }
    }

    pub fn read(&self, path: &str) -> Reply {
        self.agent("GET", &format!("/files?path={path}")).send()
    }

    pub fn start(&self, script: &str) -> Frames {
        let request = json!({ "process": { "cmd": "/bin/bash", "args": ["-c", script] }, "stdin": false });
        self.agent("POST", "/process.Process/Start").frames(frame(&request))
    }

    /// Runs a command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let messages: Vec<_> = self.start(script).collect();
        assert!(
            messages.iter().any(|message| message["event"]["end"]["exitCode"] == 0),
            "{script}: {messages:?}"
        );
        let pieces = messages.iter().filter_map(|message| message["event"]["data"]["stdout"].as_str());
        let bytes = pieces.flat_map(|piece| BASE64_STANDARD.decode(piece).unwrap()).collect();
        String::from_utf8(bytes).unwrap().trim_end().into()
    }
}
