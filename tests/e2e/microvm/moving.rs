//! MicroVMs that leave a worker with their memory.

use std::io::Read;

use berm_harness::{Cluster, Environment, text, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::setup;
use crate::counter::Counter;

const SECRET: &str = "first-half-second-half";
/// Prints more than a Run's row holds. Each wait falls in the middle of the secret.
const LONG_RUN: &str = r#"echo started >>starts; seq 30000; echo aside >&2
    for step in 1 2; do printf %s "${KEY:0:11}"; until [ -e /tmp/go-$step ]; do sleep 0.2; done; echo "${KEY:11}"; done
    cat"#;

fn let_pass(environment: &Environment, step: u32) {
    environment.spawn(json!({ "command": format!("touch /tmp/go-{step}") })).ended();
}

fn await_output(berm: &Cluster, run: &Value, expected: &str) {
    let path = format!("/v1/runs/{}/output", text(&run["id"]));
    wait_until(expected, || String::from_utf8_lossy(&berm.get(&path).bytes).contains(expected));
}

fn await_worker(berm: &Cluster, environment: &Environment, worker: usize) {
    wait_until("the move", || {
        let runtime = environment.read()["runtime"].take();
        runtime["state"] == "running" && runtime["workerId"] == berm.worker_id(worker)
    });
}

fn ask(berm: &Cluster, worker: usize, deed: &str, body: Value) {
    berm.post(&format!("/v1/workers/{}/{deed}", berm.worker_id(worker)), body).send().expect(200);
}

#[test]
fn a_run_carries_on_through_a_drain_and_a_shutdown_with_its_output_whole() {
    let mut berm = setup().set("DRAIN_SECONDS", 1).start();
    let counter = Counter::start(&berm);
    let environment = &counter.environment;
    let service = environment.spawn(json!({ "command": "sleep 9000" }));
    let run = environment.submit(json!({
        "command": LONG_RUN, "secretEnv": { "KEY": SECRET }, "stdin": "input", "separateStreams": true, "timeoutSeconds": 3000
    }));
    let queued = environment.submit(json!({ "command": "cat starts" }));
    let output_path = format!("/v1/runs/{}/output", text(&run["id"]));
    let mut follower = berm.request("GET", &format!("{output_path}?follow=true&stream=stdout")).stream();
    let following = std::thread::spawn(move || {
        let mut followed = String::new();
        follower.read_to_string(&mut followed).map(|_| followed)
    });
    await_output(&berm, &run, "30000\n");
    let started_at = berm.get(&format!("/v1/runs/{}", text(&run["id"]))).data(200)["startedAt"].take();

    berm.start_worker(2);
    ask(&berm, 1, "drain", json!({ "deadlineSeconds": 1 }));
    await_worker(&berm, environment, 2);
    let_pass(environment, 1);
    await_output(&berm, &run, "[secret:KEY]");

    // With no worker left, the Run waits, and its output can be read.
    berm.stop_worker(2);
    await_output(&berm, &run, "[secret:KEY]");
    ask(&berm, 1, "undrain", json!({}));
    await_worker(&berm, environment, 1);
    let_pass(environment, 2);

    let ended = environment.settled(&run);
    assert_eq!((&ended["exitCode"], &ended["startedAt"]), (&json!(0), &started_at), "{}", ended["error"]);
    assert!(berm_harness::column(&ended["diff"]["files"], "path").contains(&"starts".into()));
    let numbers: String = (1..=30_000).map(|number| format!("{number}\n")).collect();
    let expected = numbers + "[secret:KEY]\n[secret:KEY]\ninput";
    assert!(following.join().unwrap().unwrap() == expected);
    assert!(berm.get(&format!("{output_path}?stream=stdout")).bytes == expected.as_bytes());
    assert_eq!(berm.get(&format!("{output_path}?stream=stderr")).bytes, b"aside\n");
    assert_eq!(environment.settled(&queued)["output"], "started\n");
    counter.require_counting();
    assert_eq!(service.read()["status"], "running");
    assert_eq!(environment.read()["runtime"]["coldRestarts"], 0);
    berm.require_nowhere_in_rows(SECRET);

    // Without a Run, the process that keeps the Environment awake brings it back by itself.
    berm.start_worker(2);
    berm.worker(1).pid.signal(Signal::TERM);
    await_worker(&berm, environment, 2);
    assert_eq!(service.read()["status"], "running");
    environment.stop();
}

#[test]
fn a_parked_run_can_be_cancelled_and_is_interrupted_without_a_worker_or_usable_memory() {
    let berm = setup().expecting(&["the stored memory cannot be used"]).start();
    let counter = Counter::start(&berm);
    let environment = &counter.environment;
    let park = || {
        let run =
            environment.submit(json!({ "command": "echo x >>starts; echo begun; exec tail -f /dev/null" }));
        await_output(&berm, &run, "begun");
        ask(&berm, 1, "drain", json!({ "deadlineSeconds": 1 }));
        counter.await_hibernation();
        run
    };

    let run = park();
    berm.post(&format!("/v1/runs/{}/cancel", text(&run["id"])), json!({})).send().expect(200);
    assert_eq!(environment.settled(&run)["status"], "cancelled");
    ask(&berm, 1, "undrain", json!({}));

    let run = park();
    berm.database.sql("UPDATE sandboxes SET moved_at = now() - interval '1 year'");
    assert_eq!(environment.settled(&run)["status"], "interrupted");
    ask(&berm, 1, "undrain", json!({}));
    assert_eq!(environment.sh("pgrep -cx tail; true"), "0");
    counter.require_counting();

    let run = park();
    berm.database.sql(r#"UPDATE sandboxes SET memory = jsonb_set(memory, '{platform}', '"QEMU 1.0"')"#);
    ask(&berm, 1, "undrain", json!({}));
    let ended = environment.settled(&run);
    assert_eq!([&ended["status"], &ended["output"]], ["interrupted", "begun\n"]);
    assert_eq!(environment.sh("cat starts"), "x\nx\nx");
    assert_eq!(environment.read()["runtime"]["coldRestarts"], 1);
    environment.stop();
}
