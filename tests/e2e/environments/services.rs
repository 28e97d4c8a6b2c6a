//! Services: when they start again, and when they do not.

use std::time::Duration;

use berm_harness::{Bucket, Environment, Fate, Setup, Spawned, column, text, wait_until};
use serde_json::json;

use super::start;

/// Notes each start and each SIGTERM in `/log`.
const SERVICE: &str =
    "trap 'echo term >>/log; exit' TERM; echo start$WORD >>/log; echo up; sleep 1000 & wait";

fn start_service(environment: &Environment) -> Spawned<'_> {
    let service = environment.spawn(json!({ "command": SERVICE, "name": "service", "restart": true }));
    service.await_output("up");
    service
}

#[track_caller]
fn await_restart(service: &Spawned, earlier_start: &serde_json::Value) {
    wait_until("the service to start again", || {
        let now = service.read();
        now["status"] == "running" && now["startedAt"] != *earlier_start
    });
    service.await_output("up");
}

#[test]
fn a_service_comes_back_after_a_stop_and_a_rollback_until_it_is_killed() {
    let (_berm, environment) = start();
    let initial = environment.run("true")["checkpoint"]["snapshotId"].take();
    let service = start_service(&environment);
    let plain = environment.spawn(json!({ "command": "sleep 1000" }));

    environment.request("PATCH", "").json(&json!({ "env": { "WORD": "ed" } })).send().data(200);
    environment.stop();
    assert_eq!(column(&environment.get("/processes").data(200), "status"), ["lost", "lost"]);
    service.await_output("up");
    assert_eq!(environment.sh("xargs </log"), "start term started");
    assert_eq!(plain.read()["status"], "lost");

    // No request is needed after a rollback.
    let started_at = service.read()["startedAt"].take();
    environment.post("/rollbacks", json!({ "snapshotId": initial })).send().expect(200);
    await_restart(&service, &started_at);
    assert_eq!(environment.sh("xargs </log"), "started");

    service.signal("TERM").data(200);
    assert_eq!(service.ended()["status"], "exited");
    environment.stop();
    assert_eq!(environment.sh("xargs </log"), "started term");

    // The signal counts even if the Environment stops before the service has exited.
    let stubborn = json!({ "command": "trap '' INT; echo up; sleep 1000", "restart": true });
    let stubborn = environment.spawn(stubborn);
    stubborn.await_output("up");
    assert_eq!(stubborn.signal("INT").data(200)["restart"], false);

    // A service can also be ended while its Environment is stopped.
    let second = start_service(&environment);
    environment.stop();
    assert_eq!(second.signal("TERM").data(200)["restart"], false);
    assert_eq!(environment.read()["runtime"]["state"], "stopped");
    assert_eq!(environment.sh("pgrep -cx sleep; true"), "0");
}

#[test]
fn a_fork_starts_the_services_that_need_no_secret() {
    let (berm, environment) = start();
    start_service(&environment);
    let secret = "tok-90cc31ab7e";
    let body = json!({ "command": "echo ${#KEY}; sleep 1000", "name": "secret", "restart": true, "secretEnv": { "KEY": secret } });
    let with_secret = environment.spawn(body);
    environment.spawn(json!({ "command": "sleep 1000" }));

    let child = environment.fork();
    child.process_named("service").await_output("up");
    assert_eq!(child.sh("xargs </log"), "start start");
    let listed = child.get("/processes").data(200);
    assert_eq!(column(&listed, "name"), ["secret", "service"]);
    assert_eq!(column(&listed, "status"), ["lost", "running"]);
    assert!(text(&listed[0]["error"]["message"]).contains("secretEnv"));

    environment.stop();
    with_secret.await_output("14");
    berm.require_nowhere(secret);
}

#[test]
fn a_service_that_cannot_start_says_why_and_is_tried_at_the_next_start() {
    let (_berm, environment) = start();
    environment.sh("mkdir site");
    let service =
        environment.spawn(json!({ "command": "echo up; sleep 1000", "cwd": "site", "restart": true }));
    environment.sh("rmdir site");
    environment.stop();
    environment.sh("mkdir site");
    assert_eq!(service.read()["error"]["code"], "exec_failed");
    environment.stop();
    service.await_output("up");
    assert_eq!(service.read()["error"], json!(null));
}

#[test]
fn a_service_comes_back_by_itself_after_a_crash_and_a_shutdown_and_other_processes_never_do() {
    let mut berm = Setup::containers().workers(2).expecting(&["is lost"]).lease(5).start();
    let environment = berm.environment();
    let service = start_service(&environment);
    let plain = environment.spawn(json!({ "command": "echo plain >>/log; echo up; sleep 1000" }));
    plain.await_output("up");
    environment.post("/checkpoints", json!({})).send().data(201);
    let first_worker = if berm.guests(1).is_empty() { 2 } else { 1 };

    let started_at = service.read()["startedAt"].take();
    berm.kill_worker(first_worker);
    assert_eq!(plain.ended()["status"], "lost");
    await_restart(&service, &started_at);

    let started_at = service.read()["startedAt"].take();
    berm.start_worker(first_worker);
    berm.stop_worker(3 - first_worker);
    await_restart(&service, &started_at);
    assert_eq!(environment.sh("xargs </log"), "start plain start term start");
}

#[test]
fn a_process_that_keeps_its_sandbox_awake_gives_way_only_to_another_accounts_turn() {
    let berm = Setup::containers().set("CAPACITY_MIB", 2048).set("TURN_SECONDS", 2).start();
    let environment = berm.environment();
    let service = start_service(&environment);
    let started_at = service.read()["startedAt"].take();

    assert_eq!(berm.stranger().environment().sh("echo served"), "served");
    await_restart(&service, &started_at);
    let events = environment.events();
    assert!(events.contains(&"stopped:turn".into()), "{events:?}");
    assert!(!events.iter().any(|event| event.ends_with(":capacity")), "{events:?}");
}

#[test]
fn a_slow_or_failing_store_costs_no_write_and_no_service() {
    let bucket = Bucket::start();
    let berm = bucket.behind(Setup::containers()).expecting(&["a checkpoint failed"]).start();
    let environment = berm.environment();
    let on_uploads = |fate| {
        bucket.tap.on_steps(move |request| if request.starts_with("PUT") { fate } else { Fate::Pass });
    };

    // The process is spawned while the pause after the Run is uploading what the loop has written.
    on_uploads(Fate::Delay(Duration::from_secs(1)));
    environment.sh("while sleep 0.1; do date +%N >tick; done >/dev/null 2>&1 &");
    std::thread::sleep(Duration::from_millis(500));
    environment.spawn(json!({ "command": "echo late >f", "keepAwake": false })).ended();
    bucket.tap.pass_all();
    environment.await_state("paused");
    assert_eq!(environment.fork().sh("cat f"), "late");
    assert_eq!(berm.database.sql("SELECT id FROM sandboxes WHERE state = 'paused' AND unsaved").len(), 0);

    let service = start_service(&environment);
    let started_at = service.read()["startedAt"].take();
    on_uploads(Fate::Refuse(403));
    berm.post(&format!("/v1/workers/{}/drain", berm.worker_id(1)), json!({})).send().expect(200);
    wait_until("the drain's stop to fail", || {
        !berm.database.sql("SELECT 1 FROM jobs WHERE kind = 'stop' AND status = 'failed'").is_empty()
    });
    assert_eq!(service.read()["startedAt"], started_at);
    bucket.tap.pass_all();
}
