//! Batches whose API process or worker is lost.

use berm_harness::{Setup, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{Batch, HOLD, commands, environment_count};

#[test]
fn a_batch_outlives_the_api_that_drove_it_and_runs_each_task_once() {
    const TASKS: usize = 20;
    let mut berm = Setup::containers().start();
    let base = berm.environment();
    let mut scripts = ["true"; TASKS];
    scripts[3] = HOLD;
    let mut batch = Batch::create(&berm, &base, json!({ "tasks": commands(&scripts) }));
    batch.await_held(4);
    berm.end("api", Signal::KILL);
    batch.client = berm.start_api("api");
    batch.release(4);
    assert_eq!(batch.finish(), ["passed"; TASKS].join(" "));
    assert_eq!(berm.database.sql("SELECT count(*) FROM runs"), [TASKS.to_string()]);
    assert_eq!(environment_count(&batch.client), 1);
}

#[test]
fn a_task_that_berm_interrupted_runs_again_only_if_its_batch_asked_for_that() {
    let mut berm =
        Setup::containers().lease(5).expecting(&["the worker is lost", "lease has lapsed"]).start();
    let base = berm.environment();
    let [plain, retrying] = [false, true].map(|retry| {
        let body = json!({ "options": { "retryInterrupted": retry }, "tasks": commands(&[HOLD]) });
        Batch::create(&berm, &base, body)
    });
    plain.await_held(1);
    let first_fork = retrying.await_held(1);
    berm.kill_worker(1);
    berm.start_worker(2);

    assert_eq!(plain.finish(), "interrupted");
    assert_eq!(plain.task(1)["attempt"], 1);
    wait_until("the second attempt", || retrying.task(1)["attempt"] == 2);
    assert_ne!(retrying.await_held(1), first_fork);
    retrying.release(1);
    assert_eq!(retrying.finish(), "passed");
    assert_eq!(environment_count(&berm), 1);
}
