//! Taking a worker out of the fleet.

use berm_harness::{App, Cluster, Reply, Setup, column, text, wait_until};
use serde_json::{Value, json};

use super::await_sleep;

fn ask(berm: &Cluster, deed: &str, body: Value) -> Reply {
    berm.post(&format!("/v1/workers/{}/{deed}", berm.worker_id(1)), body).send()
}

fn await_status(berm: &Cluster, status: &str) {
    wait_until(status, || {
        berm.get(&format!("/v1/workers/{}", berm.worker_id(1))).data(200)["status"] == status
    });
}

/// `leave` is called while a command runs on worker 1, and another waits behind that.
fn hand_over(leave: impl FnOnce(&Cluster), reason: &str) -> (Cluster, App) {
    let mut berm = Setup::containers().set("DRAIN_SECONDS", 100).start();
    let (paused, app) = (berm.environment(), berm.app());
    paused.sh("echo paused >f");
    let jobs = ["(exec sleep 100); echo finished >f", "cat f"].map(|script| app.command(script).queue());
    let is_sleep = |process: &berm_harness::Pid| process.command_line() == "sleep 100 ";
    let sleep = berm_harness::wait_for("the command", || {
        berm.guests(1).iter().flat_map(|guest| guest.descendants()).find(is_sleep)
    });
    berm.start_worker(2);
    leave(&berm);
    await_status(&berm, "draining");
    paused.await_state("stopped");
    assert_eq!(paused.sh("cat f"), "paused");
    sleep.signal(rustix::process::Signal::TERM);

    let [running, queued] = jobs.map(|job| berm.job_ended(&job));
    assert_eq!(
        (&running["result"]["exit_code"], text(&running["workerId"])),
        (&json!(0), &*berm.worker_id(1))
    );
    assert_eq!(
        (text(&queued["result"]["output"]), text(&queued["workerId"])),
        ("finished\n", &*berm.worker_id(2))
    );
    assert_eq!(app.events()[3..5], [format!("stopping:{reason}"), format!("stopped:{reason}")]);
    await_status(&berm, "drained");
    assert!(berm.guests(1).is_empty());
    (berm, app)
}

#[test]
fn a_drain_finishes_the_running_job_and_hands_the_sandboxes_over() {
    let (mut berm, app) = hand_over(|berm| drop(ask(berm, "drain", json!({})).expect(200)), "drain");
    berm.stop_worker(1);
    berm.start_worker(1);
    berm.stop_worker(2);
    app.command("true").send().error(503, "execution_unavailable");
    assert_eq!(ask(&berm, "undrain", json!({})).data(200)["status"], "ready");
    assert_eq!(app.sh("cat f"), "finished");
}

#[test]
fn sigterm_does_the_same_and_the_worker_exits() {
    let (mut berm, _) =
        hand_over(|berm| berm.worker(1).pid.signal(rustix::process::Signal::TERM), "shutdown");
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
    await_sleep(&berm);
    let path = format!("/v1/workers/{}", berm.worker_id(1));
    berm.request("DELETE", &path).send().error(409, "in_use");
    assert!(
        ask(&berm, "drain", json!({ "deadlineSeconds": -1 }))
            .error(400, "invalid_request")
            .contains("deadlineSeconds")
    );
    ask(&berm, "drain", json!({ "deadlineSeconds": 1 })).expect(200);
    let run = environment.settled(&run);
    assert_eq!((text(&run["status"]), text(&run["checkpoint"]["status"])), ("interrupted", "ready"));

    await_status(&berm, "drained");
    berm.request("DELETE", &path).send().expect(200);
    wait_until("the worker to exit", || !berm.worker(1).pid.is_alive());
    berm.start_worker(2);
    assert_eq!(column(&berm.get("/v1/workers").data(200), "id"), [berm.worker_id(2)]);
    assert_eq!(environment.sh("cat f"), "begun");
}
