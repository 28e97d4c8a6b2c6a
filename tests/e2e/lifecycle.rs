//! Starts, stops and deletes.

use std::fs;

use berm_harness::{Setup, in_parallel, text, wait_until};
use serde_json::json;

use crate::counter::Counter;

#[test]
fn an_idle_app_is_committed_stopped_and_starts_on_another_worker() {
    let mut berm = Setup::containers().set("APP_IDLE_SECONDS", 1).start();
    let app = berm.app();
    let hash = app.sh("head -c 8M /dev/urandom >data; sha256sum data");
    app.await_status("stopped");
    assert_eq!(app.events()[3..], ["stopping:idle", "stopped:idle"]);
    berm.stop_worker(1);
    berm.start_worker(2);
    assert_eq!(app.sh("git status --short; sha256sum data"), hash);
}

#[test]
fn start_and_stop_are_harmless_when_repeated() {
    let berm = Setup::containers().start();
    let app = berm.app();
    app.stop();
    for _ in 0..2 {
        assert_eq!(app.post("/start", json!({})).send().expect(200)["sandbox_status"], "running");
    }
    app.stop();
    app.stop();
    assert_eq!(app.events().len(), 5);
}

#[test]
fn a_stop_and_a_command_sent_together_both_happen_once() {
    let berm = Setup::containers().workers(2).start();
    let app = berm.app();
    for round in 0..50 {
        in_parallel(2, |side| {
            if side == 0 {
                app.stop();
            } else {
                app.sh(&format!("echo {round} >>rounds"));
            }
        });
        // Either request may come last. The App is stopped with no guest, or running with exactly one.
        let guests = berm.guests(1).len() + berm.guests(2).len();
        assert_eq!(app.status(), ["stopped", "running"][guests]);
    }
    assert_eq!(app.sh("seq 0 49 | diff - rounds"), "");
}

#[test]
fn a_delete_ends_a_running_command_and_its_guest() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let starting = berm.app();
    let job = app.command("sleep 100").queue();
    wait_until("the command to start", || berm.job(&job)["status"] == "running");
    starting.post("/start", json!({})).queue();
    for app in [&starting, &app] {
        app.request("DELETE", "").send().expect(200);
        app.get("").error(404, "not_found");
    }
    assert_eq!(berm.job(&job)["status"], "cancelled");
    wait_until("the guests to end", || berm.guests(1).is_empty());
}

#[test]
fn a_full_worker_takes_a_waiting_sandbox_once_it_has_room() {
    let berm = Setup::containers().set("CAPACITY_MIB", 2048).start();
    let first = berm.app();
    let second = berm.app();
    let busy = first.command("sleep 2").queue();
    first.post("/stop", json!({})).queue();
    let waiting = berm.job_ended(&second.command("true").queue());
    assert!(text(&waiting["startedAt"]) > text(&berm.job(&busy)["finishedAt"]), "{waiting}");
}

#[test]
fn a_missing_image_fails_the_start_with_its_cause_until_it_is_back() {
    let cache = tempfile::tempdir().unwrap();
    let setup = Setup::containers().set("CACHE_DIR", cache.path().display()).workers(0);
    let mut berm = setup.expecting(&["cannot be read from the store"]).start();
    let images = berm.folder().join("store/images");
    let away = berm.folder().join("away");
    fs::rename(&images, &away).unwrap();
    berm.start_worker(1);

    let app = berm.app();
    let environment = berm.environment();
    let message = app.command("true").send().error(503, "start_failed");
    assert!(message.contains("the image"), "{message}");
    let host_path = berm.folder().to_str().unwrap();
    assert!(!message.contains(host_path), "{message}");
    let failed = app.get("").expect(200);
    assert_eq!(failed["sandbox_status"], "failed");
    assert_eq!(failed["sandbox_error"]["message"], message);
    wait_until("the Environment to fail", || environment.read()["status"] == "error");
    assert!(text(&environment.read()["platform"]["initialCheckpointError"]).contains("the image"));

    fs::rename(away, images).unwrap();
    wait_until("the start to be tried again", || app.command("true").send().status == 200);
    assert!(app.get("").expect(200)["sandbox_error"].is_null());
}

#[test]
fn a_worker_that_is_asked_to_end_saves_what_a_running_command_wrote() {
    let mut berm = Setup::containers().set("DRAIN_SECONDS", 0).start();
    let app = berm.app();
    let job = app.command("echo kept >file; exec sleep 100").queue();
    let queued = app.command("cat file").queue();
    berm.await_sleep();
    berm.stop_worker(1);
    assert_eq!(berm.job(&job)["status"], "interrupted");
    assert_eq!(app.events().last().unwrap(), "stopped:shutdown");
    berm.start_worker(2);
    assert_eq!(berm.job_ended(&queued)["result"]["output"], "kept\n");
}

#[test]
fn a_paused_container_is_stopped_and_with_processes_only_after_the_longer_limit() {
    let berm = Setup::containers().set("HIBERNATE_SECONDS", 1).set("MEMORY_IMAGE_SECONDS", 8).start();
    let environment = Counter::start(&berm).environment;
    let without_processes = berm.environment();
    without_processes.sh("true");
    without_processes.await_state("stopped");
    let how_long_paused = "SELECT (max(created_at) - min(created_at) > '8 s')::text FROM events
        WHERE kind IN ('paused', 'stopped') GROUP BY sandbox_id ORDER BY min(seq)";
    environment.await_state("stopped");
    assert_eq!(berm.database.sql(how_long_paused)[0], "true");
    assert_eq!(environment.events()[3..], ["paused:run_ended", "stopped:idle"]);
    // The file of counts is whole, and the counting process is gone.
    assert_eq!(environment.sh("awk '$1 != NR' count; pgrep -cx sleep; true"), "0");
}
