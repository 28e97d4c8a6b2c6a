//! Checkpoints and forks.

use berm_harness::{Setup, column, text};
use serde_json::json;

#[test]
fn a_checkpoint_stores_what_changed_and_a_fork_stores_nothing() {
    let berm = Setup::containers().start();
    let stored = || berm.database.sql("SELECT coalesce(sum(bytes), 0) FROM packs")[0].parse::<u64>().unwrap();
    let added_by = |step: &dyn Fn()| {
        let before = stored();
        step();
        stored() - before
    };
    let environment = berm.environment();
    assert!(added_by(&|| drop(environment.sh("head -c 64M /dev/urandom >large"))) > 64 << 20);
    let small =
        added_by(&|| drop(environment.sh("dd if=/dev/urandom of=large bs=1M count=1 seek=9 conv=notrunc")));
    assert!((1 << 20..2 << 20).contains(&small), "{small}");
    assert!(
        added_by(&|| drop(environment.sh("head -c 32M /dev/urandom >passing; sync; rm passing"))) < 1 << 20
    );

    environment.sh("true");
    assert_eq!(added_by(&|| drop(environment.post("/checkpoints", json!({})).send().data(201))), 0);
    assert_eq!(added_by(&|| drop(environment.fork())), 0);
}

#[test]
fn a_fork_of_a_checkpoint_has_the_files_of_that_time() {
    let berm = Setup::containers().start();
    let source = berm.environment();
    let snapshot = source.run("echo old >file")["checkpoint"]["snapshotId"].take();
    source.sh("echo new >file");
    source.stop();
    let events = source.events();

    let (old, new) = (source.fork_with(json!({ "name": "old", "snapshotId": snapshot })), source.fork());
    assert_eq!(source.events(), events, "a fork woke its source");
    let origin =
        json!({ "environmentId": source.id, "mode": "checkpoint", "snapshotId": snapshot, "revision": 2 });
    assert_eq!(old.read()["platform"]["forkedFrom"], origin);
    new.post("/forks", json!({ "name": "x", "snapshotId": snapshot }))
        .fresh_key()
        .send()
        .error(404, "not_found");

    source.request("DELETE", "").send().data(200);
    assert_eq!([old.sh("cat file"), new.sh("cat file")], ["old", "new"]);
}

#[test]
fn a_source_with_an_unfinished_run_is_busy() {
    let berm = Setup::containers().start();
    let source = berm.environment();
    let run = source.submit(json!({ "command": "sleep 100" }));
    let fork = || source.post("/forks", json!({ "name": "x" })).key("fork").send();
    fork().error(409, "environment_busy");
    berm.post(&format!("/v1/runs/{}/cancel", text(&run["id"])), json!({})).send().expect(200);
    source.sh("true");
    fork().expect(201);
}

#[test]
fn a_runs_diff_lists_what_it_changed_less_ignored_files() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh("touch edited removed same; echo 'out/' >.gitignore");
    let run = environment
        .run("echo 1 >edited; rm removed; touch same 'new é'; mkdir out; touch out/a /etc/b; exit 1");
    assert_eq!(column(&run["diff"]["files"], "path"), ["edited", "new é", "removed"]);
    assert_eq!(column(&run["diff"]["files"], "change"), ["modified", "added", "deleted"]);
    assert_eq!(column(&environment.get("/checkpoints").data(200), "kind"), ["run", "run", "initial"]);
    assert_eq!(environment.fork().run("true")["diff"]["files"], json!([]));
}
