//! Pulls and imports are jobs: they outlive their client and their API process, and can be cancelled.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use berm_harness::{
    Client, Fate, Process, Request, Setup, Tap, bash, free_address, start_registry, wait_until,
};
use rustix::process::Signal;
use serde_json::json;

use crate::images::sample_images;

const PASSWORD: &str = "a-password-that-no-row-may-hold";

/// A real registry that holds `tool:v1`, and is slow to answer requests for a manifest.
struct SlowRegistry {
    tap: Tap,
    /// Has a message for each request for a manifest.
    manifest_requests: Receiver<()>,
    _registry: Process,
    _folder: tempfile::TempDir,
}

impl SlowRegistry {
    fn start(delay: Duration) -> Self {
        let folder = sample_images();
        let address = free_address();
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": folder.path().join("registry") } },
            "http": { "addr": address.to_string() },
        });
        let registry = start_registry(folder.path(), &config);
        let push = format!("skopeo copy -q --dest-tls-verify=false oci:layout:v1 docker://{address}/tool:v1");
        bash(&folder, &push);

        let tap = Tap::before(address);
        let (report, manifest_requests) = mpsc::channel();
        tap.on_steps(move |request| {
            if !request.starts_with("GET /v2/tool/manifests") {
                return Fate::Pass;
            }
            match report.send(()) {
                Ok(()) => Fate::Delay(delay),
                // The test has ended, and dropped the receiver.
                Err(_) => Fate::Cut,
            }
        });
        Self { tap, manifest_requests, _registry: registry, _folder: folder }
    }

    fn pull(&self, berm: &Client) -> Request {
        let reference = format!("{}/tool:v1", self.tap.address);
        let body = json!({ "name": "tool", "reference": reference, "username": "me", "password": PASSWORD });
        berm.post("/v1/images", body)
    }

    fn await_a_pull(&self) {
        wait_until("the pull to begin", || self.manifest_requests.try_recv().is_ok());
    }
}

#[test]
fn a_pull_goes_on_when_its_connection_is_cut_and_a_retry_gets_its_result() {
    let berm = Setup::containers().workers(0).start();
    let registry = SlowRegistry::start(Duration::from_secs(3));
    let pull = || registry.pull(&berm).key("once");
    wait_until("the pull to begin", || {
        // The client hangs up before the slow registry answers.
        assert!(pull().timeout(Duration::from_secs(1)).try_send().is_err());
        registry.manifest_requests.try_recv().is_ok()
    });
    wait_until("the image", || berm.get("/v1/images/tool").status == 200);
    pull().send().expect(201);
    // The retry did not pull again.
    assert_eq!(registry.manifest_requests.try_iter().count(), 0);
}

#[test]
fn another_api_finishes_the_pull_of_one_that_was_killed() {
    let mut berm = Setup::containers().workers(0).start();
    let registry = SlowRegistry::start(Duration::from_secs(60));
    let job = registry.pull(&berm).queue();
    registry.await_a_pull();
    berm.require_nowhere_in_rows(PASSWORD);

    berm.end("api", Signal::KILL);
    registry.tap.pass_all();
    let second = berm.start_api("second");
    let ended = second.job_ended(&job);
    assert_eq!(ended["kind"], "pull_image");
    assert_eq!(ended["status"], "succeeded");
    assert_eq!(ended["attempts"], 2);
    assert_eq!(ended["result"]["data"], second.get("/v1/images/tool").data(200));
    let jobs_with_login = berm.database.sql("SELECT id FROM jobs WHERE work ? 'sealed'");
    assert_eq!(jobs_with_login, [""; 0]);
}

#[test]
fn a_cancelled_pull_makes_no_image() {
    let berm = Setup::containers().workers(0).start();
    let registry = SlowRegistry::start(Duration::from_secs(60));
    let job = registry.pull(&berm).queue();
    registry.await_a_pull();

    let cancelled = berm.post(&format!("/v1/jobs/{job}/cancel"), json!({})).send().data(200);
    assert_eq!(cancelled["status"], "cancelled");
    // The scheduler deletes the rows of ended tasks.
    wait_until("the task to end", || {
        berm.database.sql("SELECT 1 FROM apalis.jobs WHERE status <> 'Done'").is_empty()
    });
    berm.get("/v1/images/tool").error(404, "not_found");
}

#[test]
fn an_async_import_gets_its_job_with_the_image_or_the_refusal() {
    let berm = Setup::containers().workers(0).start();
    let import = |content: Vec<u8>| {
        let request = berm.request("PUT", "/v1/images/tool").body("application/octet-stream", content);
        berm.job_ended(&request.queue())
    };

    let refused = import(b"no archive".into());
    assert_eq!(refused["status"], "failed");
    assert_eq!(refused["error"]["code"], "image_refused");
    assert_eq!(refused["attempts"], 1);

    let imported = import(std::fs::read(sample_images().path().join("lower.tar")).unwrap());
    assert_eq!(imported["kind"], "import_image");
    assert_eq!(imported["result"]["data"], berm.get("/v1/images/tool").data(200));
}
