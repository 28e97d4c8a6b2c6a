//! Taking a worker out of the fleet.

use berm_harness::{App, Cluster, Reply, Setup, column, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

/// Sends `drain` or `undrain` for worker 1.
fn ask(berm: &Cluster, deed: &str, body: Value) -> Reply {
    berm.post(&format!("/v1/workers/{}/{deed}", berm.worker_id(1)), body).send()
}

/// Waits until worker 1 has this status.
fn await_status(berm: &Cluster, status: &str) {
    wait_until(status, || {
        berm.get(&format!("/v1/workers/{}", berm.worker_id(1))).data(200)["status"] == status
    });
}

/// Calls `leave` while one command runs on worker 1 and a second command is queued. The first command
/// must finish on worker 1, and the second on worker 2.
fn hand_over(leave: impl FnOnce(&Cluster), reason: &str) -> (Cluster, App) {
    let mut berm = Setup::containers().set("DRAIN_SECONDS", 100).start();
    let paused = berm.environment();
    let app = berm.app();
    paused.sh("echo paused >f");
    let running_job = app.command("(exec sleep 100); echo finished >f").queue();
    let queued_job = app.command("cat f").queue();
    let sleep = berm.await_sleep();
    berm.start_worker(2);
    leave(&berm);
    await_status(&berm, "draining");
    paused.await_state("stopped");
    assert_eq!(paused.sh("cat f"), "paused");
    // Ending the sleep lets the running command finish.
    sleep.signal(Signal::TERM);

    let running = berm.job_ended(&running_job);
    let queued = berm.job_ended(&queued_job);
    assert_eq!(running["result"]["exit_code"], json!(0));
    assert_eq!(running["workerId"], berm.worker_id(1));
    assert_eq!(queued["result"]["output"], "finished\n");
    assert_eq!(queued["workerId"], berm.worker_id(2));
    assert_eq!(app.events()[3..5], [format!("stopping:{reason}"), format!("stopped:{reason}")]);
    await_status(&berm, "drained");
    assert!(berm.guests(1).is_empty());
    (berm, app)
}

#[test]
fn a_drain_finishes_the_running_job_and_hands_the_sandboxes_over() {
    let drain = |berm: &Cluster| {
        ask(berm, "drain", json!({})).expect(200);
    };
    let (mut berm, app) = hand_over(drain, "drain");

    // The worker stays drained after a restart.
    berm.stop_worker(1);
    berm.start_worker(1);
    berm.stop_worker(2);
    app.command("true").send().error(503, "execution_unavailable");
    assert_eq!(ask(&berm, "undrain", json!({})).data(200)["status"], "ready");
    assert_eq!(app.sh("cat f"), "finished");
}

#[test]
fn sigterm_does_the_same_and_the_worker_exits() {
    let terminate = |berm: &Cluster| berm.worker(1).pid.signal(Signal::TERM);
    let (mut berm, _) = hand_over(terminate, "shutdown");
    berm.stop_worker(1);
    for deed in ["drain", "undrain"] {
        assert_eq!(ask(&berm, deed, json!({})).data(200)["status"], "drained");
    }
}

#[test]
fn past_a_drains_deadline_a_run_is_checkpointed_and_interrupted_and_the_worker_can_be_deleted() {
    let mut berm = Setup::containers().start();
    let environment = berm.environment();
    let run = environment.submit(json!({ "command": "echo begun >f; exec sleep 100" }));
    berm.await_sleep();
    let path = format!("/v1/workers/{}", berm.worker_id(1));
    berm.request("DELETE", &path).send().error(409, "in_use");
    let message = ask(&berm, "drain", json!({ "deadlineSeconds": -1 })).error(400, "invalid_request");
    assert!(message.contains("deadlineSeconds"));
    ask(&berm, "drain", json!({ "deadlineSeconds": 1 })).expect(200);
    let run = environment.settled(&run);
    assert_eq!(run["status"], "interrupted");
    assert_eq!(run["checkpoint"]["status"], "ready");

    await_status(&berm, "drained");
    berm.request("DELETE", &path).send().expect(200);
    wait_until("the worker to exit", || !berm.worker(1).pid.is_alive());
    berm.start_worker(2);
    assert_eq!(column(&berm.get("/v1/workers").data(200), "id"), [berm.worker_id(2)]);
    assert_eq!(environment.sh("cat f"), "begun");
}
