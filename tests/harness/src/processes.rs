//! Shorthands for the processes of an Environment.

use serde_json::{Value, json};

use crate::{Environment, Reply, Request, text, wait_for, wait_until};

/// A process in a sandbox. [`crate::Process`] is a process on the host.
pub struct Spawned<'a> {
    environment: &'a Environment,
    pub id: String,
}

impl Environment {
    #[track_caller]
    pub fn spawn(&self, body: Value) -> Spawned<'_> {
        let created = self.post("/processes", body).send().data(201);
        Spawned { environment: self, id: text(&created["id"]).into() }
    }

    /// The newest process with this name.
    #[track_caller]
    pub fn process_named(&self, name: &str) -> Spawned<'_> {
        let listed = self.get(&format!("/processes?name={name}")).data(200);
        Spawned { environment: self, id: text(&listed[0]["id"]).into() }
    }
}

impl Spawned<'_> {
    pub fn request(&self, method: &str, rest: &str) -> Request {
        self.environment.request(method, &format!("/processes/{}{rest}", self.id))
    }

    #[track_caller]
    pub fn read(&self) -> Value {
        self.request("GET", "").send().data(200)
    }

    /// Waits until the process is no longer running.
    #[track_caller]
    pub fn ended(&self) -> Value {
        let poll = || self.request("GET", "?wait=10").send().data(200);
        wait_for("the process to end", || Some(poll()).filter(|process| process["status"] != "running"))
    }

    #[track_caller]
    pub fn output(&self, query: &str) -> String {
        let reply = self.request("GET", &format!("/output?{query}")).send();
        reply.expect(200);
        String::from_utf8(reply.bytes).unwrap()
    }

    #[track_caller]
    pub fn await_output(&self, expected: &str) {
        wait_until(expected, || self.output("").contains(expected));
    }

    pub fn write(&self, input: &str, query: &str) -> Reply {
        self.request("POST", &format!("/input?{query}"))
            .body("application/octet-stream", input.to_owned())
            .send()
    }

    pub fn signal(&self, signal: &str) -> Reply {
        self.request("POST", "/signal").json(&json!({ "signal": signal })).send()
    }
}
