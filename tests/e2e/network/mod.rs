//! Traffic out of sandboxes and into them.

mod browser;
mod credentials;
mod deployments;
mod e2b_rules;
mod egress;
mod ports;
mod previews;
mod production_data;
mod terminal;

use berm_harness::{App, Cluster, Environment, Internet, Setup};
use serde_json::json;

/// An Environment whose system trusts the servers' certificate.
pub fn start_with(internet: &Internet, setup: Setup) -> (Cluster, Environment) {
    let berm = internet.behind(setup).start();
    let environment = berm.environment();
    environment.sh(&format!(
        "{}; cp /tmp/ca.pem /usr/local/share/ca-certificates/tests.crt; update-ca-certificates",
        internet.certificate_command()
    ));
    (berm, environment)
}

fn start() -> (Internet, Cluster, Environment) {
    let internet = Internet::start();
    let (berm, environment) = start_with(&internet, Setup::containers());
    (internet, berm, environment)
}

/// An App whose server is `tests/node/mirror.js`, at version 1.
fn start_mirror(setup: Setup) -> (Cluster, App) {
    let berm = setup.start();
    let app = berm.app();
    app.install_mirror("1");
    (berm, app)
}

pub fn set_policy(environment: &Environment, mode: &str, names: &[&str]) {
    let policy = json!({ "mode": mode, "domainExceptions": names });
    environment.request("PUT", "/network-policy").json(&policy).send().expect(200);
}

/// Waits for the event of a refusal.
#[track_caller]
pub fn await_refusal(environment: &Environment, reason: &str, target: &str) {
    let matches = |event: &serde_json::Value| {
        event["kind"] == "egress_refused" && event["reason"] == reason && event["message"] == target
    };
    berm_harness::wait_until(target, || {
        let events = environment.get("/events?limit=100").data(200);
        events.as_array().unwrap().iter().any(matches)
    });
}

/// The `Authorization` header that the test servers' `/guarded` asks for.
pub const MATERIAL: &str = "Bearer ghp-5d1e8c0a";

/// Adds a credential with [`MATERIAL`] for `domains`. Returns its path below the Environment's.
pub fn add_credential(environment: &Environment, domains: &[&str]) -> String {
    let body = json!({ "name": domains[0], "domains": domains, "headers": { "Authorization": MATERIAL } });
    let created = environment.post("/egress-credentials", body).send().data(201);
    format!("/egress-credentials/{}", berm_harness::text(&created["id"]))
}
