//! Several accounts on one fleet: their limits, usage, audit logs and events.

mod audit;
mod events;
mod fairness;
mod limits;
mod usage;
mod webhooks;

use berm_harness::{Client, Environment, text, wait_until};
use serde_json::{Value, json};

/// Starts a Run that goes on until [`release`].
fn hold(environment: &Environment) -> Value {
    environment.submit(json!({ "command": "until [ -e go ]; do sleep 0.1; done" }))
}

fn release(environment: &Environment) {
    environment.request("PUT", "/files/go?immediate=true").send().expect(200);
}

#[track_caller]
fn await_job_field(client: &Client, run: &Value, field: &str, value: &str) {
    wait_until(&format!("{field} to be {value}"), || client.job(text(&run["jobId"]))[field] == value);
}
