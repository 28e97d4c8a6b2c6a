//! The steps of saving a MicroVM's memory, and of resuming from it.

use berm_harness::{Client, Environment, Setup, microvm_driver, text, wait_for};
use serde_json::{Value, json};

use super::rig::{Rig, each_step};
use crate::fleet::clear_cache;

fn setup() -> Setup {
    Setup::new(&microvm_driver()).set("HIBERNATE_SECONDS", 3600)
}

fn create(berm: &Client) -> String {
    berm.environment_with(json!({ "name": "test", "resources": { "memoryMiB": 256 } })).path
}

fn environment_at(rig: &Rig, path: &str) -> Environment {
    let id = text(&rig.get(path)["id"]).into();
    Environment { client: rig.berm.clone(), id, path: path.into() }
}

fn cold_restarts(environment: &Environment) -> Value {
    environment.read()["runtime"]["coldRestarts"].take()
}

/// The file must be there. So must its copy in memory, unless the loss of the memory was reported.
fn require_content(environment: &Environment, content: &str, restarts_before: &Value) {
    assert_eq!(environment.sh("cat f"), content);
    let is_in_memory = environment.run("cat /dev/shm/f")["output"] == content;
    let was_stopped =
        environment.events().iter().rev().take(8).any(|event| event == "stopped:hibernation_failed");
    assert!(
        is_in_memory || was_stopped || cold_restarts(environment) != *restarts_before,
        "{:?}",
        environment.events()
    );
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn each_step_of_a_checkpoint_with_memory_can_fail_or_be_repeated() {
    each_step(setup(), create, |rig, path, content| {
        let source = environment_at(rig, path);
        let restarts = cold_restarts(&source);
        source.sh(&format!("printf '{content}' | tee f >/dev/shm/f"));
        let saved =
            rig.attempt(&format!("{path}/checkpoints"), json!({ "memory": true }))["result"]["data"].take();
        require_content(&source, content, &restarts);

        let child = source.fork_with(json!({ "name": "x", "snapshotId": saved["id"], "memory": true }));
        clear_cache(&rig.berm, 1);
        assert_eq!(child.sh("cat f"), content);
        assert_eq!(cold_restarts(&child), 0);
        child.request("DELETE", "").send().expect(200);
    });
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn each_step_of_moving_a_run_can_fail_or_be_repeated() {
    each_step(setup(), create, |rig, path, content| {
        let environment = environment_at(rig, path);
        let restarts = cold_restarts(&environment);
        environment.sh(&format!("rm -f starts go; printf '{content}' | tee f >/dev/shm/f"));
        let script =
            "echo started >>starts; sync; echo started; until [ -e go ]; do sleep 0.2; done; echo ended";
        let run = environment.submit(json!({ "command": script }));
        let run_path = format!("/v1/runs/{}", text(&run["id"]));
        wait_for("the Run", || rig.berm.get(&format!("{run_path}/output")).bytes.pop());

        // The only worker is drained, and then takes the sandbox back with an empty cache.
        let worker = format!("/v1/workers/{}", rig.berm.worker_id(1));
        rig.arm();
        rig.berm.post(&format!("{worker}/drain"), json!({ "deadlineSeconds": 0 })).send().expect(200);
        wait_for("the sandbox to leave", || {
            rig.revive();
            rig.berm.database.sql("SELECT id FROM sandboxes WHERE worker_id IS NULL").pop()
        });
        clear_cache(&rig.berm, 1);
        rig.berm.post(&format!("{worker}/undrain"), json!({})).send().expect(200);
        wait_for("the Run to go on or end", || {
            rig.revive();
            let has_ended = !rig.get(&run_path)["finishedAt"].is_null();
            (has_ended || environment.read()["runtime"]["state"] == "running").then_some(())
        });
        rig.disarm();

        wait_for("the Run's release", || {
            environment.post("/processes", json!({ "command": ": >go" })).send().status.eq(&201).then_some(())
        });
        let ended = environment.settled(&run);
        match text(&ended["status"]) {
            "completed" => assert_eq!(ended["output"], "started\nended\n"),
            _ => assert!(
                !ended["error"].is_null() && "started\n".starts_with(text(&ended["output"])),
                "{ended}"
            ),
        }
        assert_eq!(environment.sh("cat starts"), "started");
        require_content(&environment, content, &restarts);
    });
}
