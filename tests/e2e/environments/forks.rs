//! Checkpoints and forks.

use berm_harness::{Setup, bash, column, in_parallel, output_of, text, wait_until};
use serde_json::json;

#[test]
fn a_checkpoint_stores_what_changed_and_a_fork_stores_nothing() {
    let berm = Setup::containers().start();
    let stored =
        || berm.database.sql("SELECT coalesce(sum(bytes), 0) FROM objects")[0].parse::<u64>().unwrap();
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

#[test]
fn a_fork_has_its_sources_files_and_setup_and_none_of_its_history_or_credentials() {
    let berm = Setup::containers().start();
    let project = berm.post("/v1/projects", json!({ "name": "p" })).send().data(201);
    let source = berm.environment_with(json!({
        "name": "base", "projectId": project["id"], "labels": { "a": "1" }, "resources": { "memoryMiB": 256 },
        "networkPolicy": { "mode": "block-all", "domainExceptions": ["a.example"] },
        "harness": { "command": "tee $BERM_SESSION_DIR/history" },
    }));
    source.settled(&source.submit(json!({ "prompt": "private" })));
    source
        .post(
            "/egress-credentials",
            json!({ "name": "c", "domains": ["a.example"], "headers": { "A": "b" } }),
        )
        .send()
        .expect(201);
    let server = source
        .post("/mcp-servers", json!({ "name": "m", "command": "tool", "credentials": { "KEY": "hush" } }))
        .send()
        .data(201);
    // Edits since the last Run are among the current files.
    source.request("PUT", "/files/agents.md").json(&json!({ "content": "Be brief." })).send().expect(200);

    let child = source.fork_with(json!({ "name": "child", "labels": { "b": "2" } }));
    let (ours, theirs) = (child.read(), source.read());
    super::resource::require_shape(&ours);
    ["projectId", "image", "isolation", "resources", "networkPolicy", "harness"]
        .iter()
        .for_each(|field| assert_eq!(ours[field], theirs[field]));
    assert_eq!((text(&ours["status"]), &ours["labels"]), ("ready", &json!({ "b": "2" })));
    assert_eq!(
        ours["platform"]["forkedFrom"],
        json!({ "environmentId": source.id, "mode": "current", "revision": 2 })
    );
    assert!(
        !column(&source.get("/checkpoints").data(200), "id")
            .contains(&text(&ours["platform"]["initialCheckpointSnapshotId"]).into())
    );
    ["/runs", "/sessions", "/egress-credentials"]
        .iter()
        .for_each(|path| assert_eq!(child.get(path).data(200), json!([]), "{path}"));
    assert!(
        child
            .get("/usage")
            .data(200)
            .as_array()
            .unwrap()
            .iter()
            .all(|hour| hour["runningSeconds"] == 0.0 && hour["storedBytes"] == 0)
    );
    let copy = child.get("/mcp-servers").data(200)[0].take();
    assert!(copy["id"] != server["id"] && copy["command"] == "tool" && copy["secretNames"] == json!([]));
    assert_eq!(
        child.sh("cat agents.md; find /run/berm/state -name history; grep hush $BERM_MCP_CONFIG; true"),
        "Be brief."
    );
    assert_eq!(
        column(&berm.get(&format!("/v1/environments?forkedFrom={}", source.id)).data(200), "name"),
        ["child"]
    );

    let initial = source
        .fork_with(json!({ "name": "x", "snapshotId": theirs["platform"]["initialCheckpointSnapshotId"] }));
    assert_eq!(initial.sh("ls"), "");
}

#[test]
fn a_fork_is_refused_with_each_documented_status_and_a_retry_gets_the_same_child() {
    let mut berm = Setup::containers().start();
    let source = berm.environment();
    source.sh("true");
    let (path, body) = (format!("{}/forks", source.path), json!({ "name": "x" }));
    for bad in [
        json!({}),
        json!({ "name": " " }),
        json!({ "name": "x".repeat(101) }),
        json!({ "name": "x", "snapshotId": "" }),
        json!({ "name": "x", "snapshotId": "s".repeat(201) }),
    ] {
        source.post("/forks", bad).fresh_key().send().error(400, "invalid_request");
    }
    berm.with_token("").post(&path, body.clone()).fresh_key().send().error(401, "unauthenticated");
    berm.stranger().post(&path, body.clone()).fresh_key().send().error(404, "not_found");
    source
        .request("POST", "/forks")
        .body("text/plain", "{}")
        .fresh_key()
        .send()
        .error(415, "unsupported_media_type");
    let fork = |key| source.post("/forks", body.clone()).key(key).send();
    assert_eq!(fork("k").data(201)["id"], fork("k").data(201)["id"]);

    // Only a source with files that no checkpoint has needs a worker.
    source.request("PUT", "/files/unsaved").send().expect(200);
    berm.kill_worker(1);
    berm.database.sql("UPDATE workers SET status = 'draining'");
    fork("other").error(503, "execution_unavailable");
    berm.start_worker(1);
    fork("other").expect(201);
}

#[test]
fn a_hundred_concurrent_forks_each_run_and_outlive_their_source() {
    let berm =
        Setup::containers().set("CAPACITY_MIB", 128 * 110).set("HIBERNATE_SECONDS", 1).lease(60).start();
    let source =
        berm.environment_with(json!({ "name": "base", "resources": { "memoryMiB": 128, "diskMiB": 256 } }));
    source.sh("echo base >f");
    source.request("PUT", "/files/unsaved").send().expect(200);
    let children = in_parallel(100, |number| {
        let child = source.fork();
        assert_eq!(child.sh(&format!("cat f unsaved; echo {number} >>f")), "base");
        child
    });
    source.request("DELETE", "").send().expect(200);
    in_parallel(100, |number| assert_eq!(children[number].sh("cat f"), format!("base\n{number}")));
}

#[test]
fn a_volume_that_scattered_writes_have_split_is_compacted_and_loses_nothing() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh("head -c 64M /dev/urandom >/data");
    let scatter = |seed| {
        let places = format!("import os, random; random.seed({seed}); f = os.open('/data', os.O_WRONLY)");
        format!(
            "python3 -c \"{places}; [os.pwrite(f, os.urandom(9), random.randrange(1 << 26)) for _ in range(2000)]\"; sha256sum /data"
        )
    };
    // The second writes while the first one's checkpoint is compacted.
    let sums = [1, 2].map(|seed| environment.run(&scatter(seed)));
    let extents = || {
        bash("/", &format!("filefrag -v {} | wc -l", berm.volumes(1, "live")[0].display()))
            .parse::<u32>()
            .unwrap()
    };
    wait_until("the compaction", || extents() < 800);
    environment.stop();
    for run in sums {
        let child =
            environment.fork_with(json!({ "name": "x", "snapshotId": run["checkpoint"]["snapshotId"] }));
        assert_eq!(child.run("sha256sum /data")["output"], run["output"]);
    }
    output_of(&mut berm.berm(&["verify"]));
}
