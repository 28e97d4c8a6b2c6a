//! Shorthands for what most tests do with Apps and Environments.

use serde_json::{Value, json};

use crate::{Client, Reply, Request, column, encode, slowness, text, wait_until};

pub struct App {
    pub client: Client,
    pub id: String,
    pub path: String,
}

pub struct Environment {
    pub client: Client,
    pub id: String,
    pub path: String,
}

impl Client {
    #[track_caller]
    pub fn app(&self) -> App {
        self.app_with(json!({ "name": "test", "template_id": "blank" }))
    }

    #[track_caller]
    pub fn app_with(&self, body: Value) -> App {
        let id = text(&self.post("/api/apps", body).send().expect(200)["id"]).to_owned();
        App { client: self.clone(), path: format!("/api/apps/{id}"), id }
    }

    #[track_caller]
    pub fn environment(&self) -> Environment {
        // On a slow host, most of a test's time would go into writing its memory to disk.
        self.environment_with(
            json!({ "name": "test", "resources": { "memoryMiB": (slowness() > 1).then_some(512) } }),
        )
    }

    #[track_caller]
    pub fn environment_with(&self, body: Value) -> Environment {
        Environment::created(self, self.post("/v1/environments", body).send())
    }
}

/// Each event as `kind:reason`, oldest first.
fn history(events: &Value) -> Vec<String> {
    let line = |event: &Value| format!("{}:{}", text(&event["kind"]), text(&event["reason"]));
    events.as_array().unwrap().iter().rev().map(line).collect()
}

impl App {
    pub fn get(&self, rest: &str) -> Reply {
        self.client.get(&format!("{}{rest}", self.path))
    }

    pub fn request(&self, method: &str, rest: &str) -> Request {
        self.client.request(method, &format!("{}{rest}", self.path))
    }

    pub fn post(&self, rest: &str, body: Value) -> Request {
        self.request("POST", rest).json(&body)
    }

    pub fn command(&self, script: &str) -> Request {
        self.post("/commands", json!({ "command": script, "timeout_seconds": 120 }))
    }

    /// Runs a command that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let command = self.command(script).send().expect(200);
        assert_eq!(command["exit_code"], 0, "{script}: {command}");
        text(&command["output"]).trim_end().into()
    }

    #[track_caller]
    pub fn stop(&self) {
        assert_eq!(self.post("/stop", json!({})).send().expect(200)["sandbox_status"], "stopped");
    }

    pub fn write(&self, path: &str, bytes: &[u8]) -> Request {
        self.request("PUT", &format!("/files/{}", encode(path)))
            .body("application/octet-stream", bytes.to_vec())
    }

    #[track_caller]
    pub fn bytes(&self, path: &str) -> Vec<u8> {
        let reply = self
            .request("GET", &format!("/files/{}", encode(path)))
            .header("Accept", "application/octet-stream")
            .send();
        reply.expect(200);
        reply.bytes
    }

    /// The paths on the first page.
    #[track_caller]
    pub fn list(&self, query: &str) -> Vec<String> {
        column(&self.get(&format!("/files?{query}")).expect(200)["results"], "path")
    }

    #[track_caller]
    pub fn git(&self, mode: &str) -> String {
        text(&self.get(&format!("/git?mode={mode}")).expect(200)["output"]).into()
    }

    #[track_caller]
    pub fn commit(&self, message: &str) -> Value {
        self.post("/commits", json!({ "message": message })).send().expect(200)
    }

    #[track_caller]
    pub fn restore(&self, commit: &Value) -> Value {
        self.post("/restore", json!({ "commit_id": commit["id"] })).send().expect(200)
    }

    pub fn status(&self) -> String {
        text(&self.get("").expect(200)["sandbox_status"]).into()
    }

    #[track_caller]
    pub fn await_status(&self, status: &str) {
        wait_until(status, || self.status() == status);
    }

    pub fn events(&self) -> Vec<String> {
        history(&self.get("/events?limit=100").expect(200)["results"])
    }
}

impl Environment {
    #[track_caller]
    fn created(client: &Client, reply: Reply) -> Self {
        let id = text(&reply.data(201)["id"]).to_owned();
        Self { client: client.clone(), path: format!("/v1/environments/{id}"), id }
    }

    pub fn get(&self, rest: &str) -> Reply {
        self.client.get(&format!("{}{rest}", self.path))
    }

    pub fn request(&self, method: &str, rest: &str) -> Request {
        self.client.request(method, &format!("{}{rest}", self.path))
    }

    pub fn post(&self, rest: &str, body: Value) -> Request {
        self.request("POST", rest).json(&body)
    }

    pub fn read(&self) -> Value {
        self.get("").data(200)
    }

    /// Returns the queued Run.
    #[track_caller]
    pub fn submit(&self, body: Value) -> Value {
        self.post("/runs", body).fresh_key().send().data(202)
    }

    #[track_caller]
    pub fn settled(&self, run: &Value) -> Value {
        self.client.ended(&format!("/v1/runs/{}", text(&run["id"])))
    }

    /// Returns the settled Run.
    #[track_caller]
    pub fn run(&self, script: &str) -> Value {
        self.settled(&self.submit(json!({ "command": script })))
    }

    /// Makes a Run that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let run = self.run(script);
        assert_eq!(run["exitCode"], 0, "{script}: {run}");
        text(&run["output"]).trim_end().into()
    }

    #[track_caller]
    pub fn fork(&self) -> Self {
        self.fork_with(json!({ "name": "child" }))
    }

    #[track_caller]
    pub fn fork_with(&self, body: Value) -> Self {
        Self::created(&self.client, self.post("/forks", body).fresh_key().send())
    }

    #[track_caller]
    pub fn stop(&self) {
        assert_eq!(self.post("/stop", json!({})).send().data(200)["runtime"]["state"], "stopped");
    }

    #[track_caller]
    pub fn await_state(&self, state: &str) {
        wait_until(state, || self.read()["runtime"]["state"] == state);
    }

    pub fn events(&self) -> Vec<String> {
        history(&self.get("/events?limit=100").data(200))
    }
}
