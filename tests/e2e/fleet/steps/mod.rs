//! Each step of a lifecycle job, failed and repeated in turn. A step is a commit in Postgres or a
//! request to the store, by the API or the worker. Each step meets one of the faults, and every fault if
//! `BERM_TEST_EVERY_FAULT` is set.

mod memory;
mod rig;

use berm_harness::{Client, Setup, column, text};
use serde_json::{Value, json};

use self::rig::{Rig, each_step};
use super::clear_cache;

fn environment(berm: &Client) -> String {
    berm.environment().path
}

fn app(berm: &Client) -> String {
    berm.app().path
}

fn checkpoint(rig: &Rig, path: &str) -> Value {
    rig.berm.post(&format!("{path}/checkpoints"), json!({})).send().data(201)["id"].take()
}

/// How many checkpoints of a kind are newer than `since`.
fn count_newer(rig: &Rig, path: &str, kind: &str, since: &Value) -> usize {
    let all = rig.get(&format!("{path}/checkpoints"));
    let newer = all.as_array().unwrap().iter().take_while(|checkpoint| checkpoint["id"] != *since);
    newer.filter(|checkpoint| checkpoint["kind"] == kind).count()
}

fn count_commits(rig: &Rig) -> usize {
    rig.berm.database.sql("SELECT id FROM commits").len()
}

fn check_and_delete(rig: &Rig, child: &Value, content: &str) {
    let child = format!("/v1/environments/{}", text(child));
    assert_eq!(rig.stored(&child), content);
    rig.berm.request("DELETE", &child).send().expect(200);
}

#[test]
fn each_step_of_a_start_can_fail_or_be_repeated() {
    each_step(Setup::containers(), environment, |rig, path, content| {
        rig.write(path, content);
        rig.stop(path);
        clear_cache(&rig.berm, 1);
        rig.attempt(&format!("{path}/start"), json!({}));
        assert_eq!(rig.get(&format!("{path}/files/f"))["content"], content);
        assert_eq!(rig.berm.guests(1).len(), 1);
        assert_eq!(rig.berm.volumes(1, "live").len(), 1);
    });
}

#[test]
fn each_step_of_a_checkpoint_can_fail_or_be_repeated() {
    each_step(Setup::containers(), environment, |rig, path, content| {
        let before = checkpoint(rig, path);
        rig.write(path, content);
        let made = rig.attempt(&format!("{path}/checkpoints"), json!({}))["result"]["data"]["id"].take();
        assert_eq!(count_newer(rig, path, "manual", &before), 1);
        let fork = rig.berm.post(&format!("{path}/forks"), json!({ "name": "x", "snapshotId": made }));
        let child = fork.fresh_key().send().data(201)["id"].take();
        check_and_delete(rig, &child, content);
    });
}

#[test]
fn each_step_of_a_stop_can_fail_or_be_repeated() {
    each_step(Setup::containers(), app, |rig, path, content| {
        // The first stop also lists the template's commit.
        let before = count_commits(rig).max(1);
        rig.write(path, content);
        let job = rig.attempt(&format!("{path}/stop"), json!({}));
        assert_eq!(job["result"]["sandbox_status"], "stopped");
        assert!(rig.berm.guests(1).is_empty() && rig.berm.volumes(1, "live").is_empty());
        assert_eq!(count_commits(rig), before + 1);
        assert_eq!(rig.stored(path), content);
    });
}

#[test]
fn each_step_of_a_fork_can_fail_or_be_repeated() {
    each_step(Setup::containers(), environment, |rig, path, content| {
        rig.write(path, content);
        let child =
            rig.attempt(&format!("{path}/forks"), json!({ "name": "x" }))["result"]["data"]["id"].take();
        assert_eq!(column(&rig.get("/v1/environments"), "name"), ["x", "test"]);
        check_and_delete(rig, &child, content);
    });
}

#[test]
fn each_step_of_a_rollback_can_fail_or_be_repeated() {
    each_step(Setup::containers(), environment, |rig, path, content| {
        rig.write(path, content);
        let target = checkpoint(rig, path);
        rig.write(path, "later");
        rig.attempt(&format!("{path}/rollbacks"), json!({ "snapshotId": target }));
        assert_eq!(count_newer(rig, path, "rollback", &target), 1);
        assert_eq!(rig.stored(path), content);
    });
}
