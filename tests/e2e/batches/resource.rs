//! The requests that change a batch.

use berm_harness::{Setup, column, wait_until};
use serde_json::json;

use super::{Batch, HOLD, commands, environment_count};

#[test]
fn a_batch_pauses_is_cancelled_and_retries_only_what_did_not_pass() {
    let berm = Setup::containers().start();
    let base = berm.environment();
    let body = json!({ "options": { "parallel": 1 }, "tasks": commands(&[HOLD, HOLD, "true"]) });
    let batch = Batch::create(&berm, &base, body);
    batch.await_held(1);
    batch.send("PATCH", "", json!({ "paused": true })).data(200);
    batch.release(1);
    assert_eq!(batch.get("?wait=60").data(200)["status"], "paused");
    assert_eq!(batch.statuses(), "passed queued queued");

    batch.send("PATCH", "", json!({ "paused": false })).data(200);
    batch.await_held(2);
    batch.send("POST", "/cancel", json!({})).data(200);
    assert_eq!(batch.finish(), "passed cancelled cancelled");
    assert_eq!(batch.output(2), "begun\n");
    assert_eq!(environment_count(&berm), 1);
    let in_order_of_ending = batch.get("/tasks?finishedAfter=1").data(200);
    assert_eq!([&in_order_of_ending[0]["number"], &in_order_of_ending[1]["number"]], [3, 2]);

    batch.send("POST", "/retry", json!({})).data(200);
    batch.release(2);
    assert_eq!(batch.finish(), "passed passed passed");
    assert_eq!([1, 2].map(|number| batch.task(number)["attempt"].clone()), [1, 2]);
    let finished = "SELECT count(*) FROM account_events WHERE type = 'batch.finished'";
    assert_eq!(berm.database.sql(finished), ["2"]);
}

#[test]
fn deleting_a_batch_ends_its_tasks_and_their_forks() {
    let berm = Setup::containers().start();
    let base = berm.environment();
    let batch = Batch::create(&berm, &base, json!({ "tasks": commands(&[HOLD; 6]) }));
    batch.await_held(4);
    berm.request("DELETE", &batch.path).send().data(200);
    assert_eq!(environment_count(&berm), 1);
    base.stop();
    wait_until("the guests to end", || berm.guests(1).is_empty());
}

#[test]
fn a_request_with_a_task_that_cannot_run_adds_none() {
    let berm = Setup::containers().start();
    let base = berm.environment();
    let batch = Batch::create(&berm, &base, json!({ "tasks": [{ "id": "a", "command": "true" }] }));
    let foreign = berm.stranger().environment();
    for (task, status, cause) in [
        (json!({ "id": "a", "command": "true" }), 409, "the id or the number of another task"),
        (json!({}), 400, "`tasks[1]`"),
        (json!({ "prompt": "hello" }), 400, "harness"),
        (json!({ "command": "true", "base": foreign.id }), 404, "`tasks[1]`"),
    ] {
        let reply = batch.send("POST", "/tasks", json!({ "tasks": [{ "command": "true" }, task] }));
        let message = berm_harness::text(&reply.body["error"]["message"]);
        assert!(reply.status == status && message.contains(cause), "{} {message}", reply.status);
    }
    assert_eq!(batch.finish(), "passed");
    assert_eq!(column(&berm.get("/v1/batches").data(200), "id").len(), 1);
}

#[test]
fn a_batch_keeps_within_its_accounts_limit_and_pauses_with_the_cause_if_no_fork_fits() {
    let berm = Setup::containers().start();
    let base = berm.environment();
    berm.operate("account limits test --sandboxes 1");
    let batch = Batch::create(&berm, &base, json!({ "tasks": commands(&["true"; 3]) }));
    wait_until("the pause", || batch.get("?wait=5").data(200)["error"]["code"] == "limit_reached");
    assert_eq!(batch.statuses(), "queued queued queued");

    berm.operate("account limits test --sandboxes 2");
    batch.send("PATCH", "", json!({ "paused": false })).data(200);
    assert_eq!(batch.finish(), "passed passed passed");
}
