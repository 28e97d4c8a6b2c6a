use berm_harness::{column, text, wait_until};
use serde_json::json;

use super::setup;
use crate::counter::Counter;

#[test]
fn an_environment_pauses_after_its_last_run_and_its_processes_carry_on() {
    let berm = setup().set("HIBERNATE_SECONDS", 3600).start();
    let counter = Counter::start(&berm);
    let environment = &counter.environment;
    environment.await_state("paused");
    assert_eq!(environment.events().last().unwrap(), "paused:run_ended");

    // A paused sandbox equals its checkpoint, so a fork or a new checkpoint does not wake the sandbox.
    let events = environment.events();
    let child = environment.fork();
    environment.post("/checkpoints", json!({})).send().data(201);
    let at_pause = child.sh("wc -l <count; pgrep -cx sleep; true");
    assert!(at_pause.ends_with("\n0"), "a fork has its source's processes");
    assert_eq!(environment.fork().sh("wc -l <count; echo 0"), at_pause);
    assert_eq!(environment.events(), events);

    counter.require_counting();
    assert_eq!(environment.read()["runtime"]["coldRestarts"], 0);
}

#[test]
fn an_environment_does_not_pause_between_queued_runs() {
    let mut berm = setup().workers(0).start();
    let environment = berm.environment();
    let mut runs = Vec::new();
    for _ in 0..4 {
        runs.push(environment.submit(json!({ "command": "echo x >>n" })));
    }
    berm.start_worker(1);
    for run in &runs {
        assert_eq!(environment.settled(run)["exitCode"], 0);
    }
    environment.await_state("paused");
    assert_eq!(environment.events()[1..4], ["starting:request", "running:request", "paused:run_ended"]);
}

#[test]
fn other_access_keeps_an_environment_awake_for_the_idle_time_and_a_stop_ends_its_processes() {
    let berm = setup().set("ENV_IDLE_SECONDS", 2).set("HIBERNATE_SECONDS", 3600).start();
    let environment = Counter::start(&berm).environment;
    environment.await_state("paused");
    assert_eq!(environment.post("/start", json!({})).send().data(200)["runtime"]["state"], "running");
    wait_until("the pause", || environment.events().last().unwrap() == "paused:idle");
    let events = environment.get("/events?limit=2").data(200);
    let times: Vec<chrono::DateTime<chrono::Utc>> =
        column(&events, "createdAt").iter().map(|at| at.parse().unwrap()).collect();
    let awake_for = times[0] - times[1];
    assert!(awake_for >= chrono::TimeDelta::seconds(2), "{}", text(&events[0]["createdAt"]));

    environment.stop();
    assert!(berm.guests(1).is_empty());
    assert_eq!(environment.sh("test -s count; pgrep -cx sleep; true"), "0");
}

#[test]
fn a_full_worker_puts_idle_sandboxes_aside_to_make_room() {
    let berm = setup().set("CAPACITY_MIB", 2048).set("HIBERNATE_SECONDS", 3600).start();
    let environment = Counter::start(&berm).environment;
    let app = berm.app();
    app.sh("echo kept >file");
    assert!(environment.events().last().unwrap().ends_with(":capacity"), "{:?}", environment.events());
    environment.sh("test -s count");
    assert_eq!(app.events().last().unwrap(), "stopped:capacity");
    assert_eq!(app.sh("cat file"), "kept");
    assert_eq!(berm.guests(1).len(), 1);
    assert_eq!(berm.get("/v1/workers").data(200)[0]["used"]["memoryMiB"], 2048);
}
