//! Batches, through the API. `cli::batch` tests their client.

mod faults;
mod resource;
mod results;

use berm_harness::{Client, Environment, Reply, column, text, wait_for, wait_until};
use serde_json::{Value, json};

/// A command that runs until it is cancelled, or until its fork has the file `go`.
const HOLD: &str = "echo begun; until [ -e go ]; do sleep 0.1; done";

struct Batch {
    client: Client,
    path: String,
}

fn commands(scripts: &[&str]) -> Value {
    scripts.iter().map(|script| json!({ "command": script })).collect()
}

fn environment_count(berm: &Client) -> usize {
    column(&berm.get("/v1/environments").data(200), "id").len()
}

impl Batch {
    #[track_caller]
    fn create(client: &Client, base: &Environment, mut body: Value) -> Self {
        body["base"] = base.id.clone().into();
        let created = client.post("/v1/batches", body).fresh_key().send().data(201);
        Self { client: client.clone(), path: format!("/v1/batches/{}", text(&created["id"])) }
    }

    fn get(&self, rest: &str) -> Reply {
        self.client.get(&format!("{}{rest}", self.path))
    }

    fn send(&self, method: &str, rest: &str, body: Value) -> Reply {
        self.client.request(method, &format!("{}{rest}", self.path)).fresh_key().json(&body).send()
    }

    fn task(&self, number: usize) -> Value {
        self.get(&format!("/tasks/{number}")).data(200)
    }

    fn statuses(&self) -> String {
        column(&self.get("/tasks").data(200), "status").join(" ")
    }

    /// Waits for the batch to finish, and returns its tasks' statuses.
    fn finish(&self) -> String {
        wait_until("the batch's end", || self.get("?wait=5").data(200)["status"] == "finished");
        self.statuses()
    }

    /// What the task's Run in `field` has printed so far.
    fn text_of(&self, number: usize, field: &str, rest: &str) -> String {
        let path = format!("/v1/runs/{}/{rest}", text(&self.task(number)[field]));
        String::from_utf8(self.client.get(&path).bytes).unwrap()
    }

    fn output(&self, number: usize) -> String {
        self.text_of(number, "runId", "output")
    }

    /// Waits until a task that begins with [`HOLD`] is held. Returns the path of its fork.
    fn await_held(&self, number: usize) -> String {
        let fork = wait_for("the fork", || self.task(number)["environmentId"].as_str().map(String::from));
        wait_until("the task's start", || self.output(number) == "begun\n");
        format!("/v1/environments/{fork}")
    }

    fn release(&self, number: usize) {
        let file = format!("{}/files/go?immediate=true", self.await_held(number));
        self.client.request("PUT", &file).body("text/plain", "").send().expect(200);
    }
}
