//! Checkpoints and forks.

use berm_harness::{Setup, bash, column, in_parallel, output_of, text, wait_until};
use serde_json::json;

#[test]
fn a_checkpoint_stores_what_changed_and_a_fork_stores_nothing() {
    let berm = Setup::containers().start();
    let stored_bytes = || {
        let rows = berm.database.sql("SELECT coalesce(sum(bytes), 0) FROM objects");
        rows[0].parse::<u64>().unwrap()
    };
    let added_by = |step: &dyn Fn()| {
        let before = stored_bytes();
        step();
        stored_bytes() - before
    };
    let environment = berm.environment();
    let added_by_script = |script: &str| {
        added_by(&|| {
            environment.sh(script);
        })
    };
    let new_file = added_by_script("head -c 64M /dev/urandom >large");
    assert!(new_file > 64 << 20);
    let small = added_by_script("dd if=/dev/urandom of=large bs=1M count=1 seek=9 conv=notrunc");
    assert!((1 << 20..2 << 20).contains(&small), "{small}");
    let deleted_file = added_by_script("head -c 32M /dev/urandom >passing; sync; rm passing");
    assert!(deleted_file < 1 << 20);

    environment.sh("true");
    let added_by_checkpoint = added_by(&|| {
        environment.post("/checkpoints", json!({})).send().data(201);
    });
    assert_eq!(added_by_checkpoint, 0);
    let added_by_fork = added_by(&|| {
        environment.fork();
    });
    assert_eq!(added_by_fork, 0);
}

#[test]
fn a_fork_of_a_checkpoint_has_the_files_of_that_time() {
    let berm = Setup::containers().start();
    let source = berm.environment();
    let snapshot = source.run("echo old >file")["checkpoint"]["snapshotId"].take();
    source.sh("echo new >file");
    source.stop();
    let events = source.events();

    let old = source.fork_with(json!({ "name": "old", "snapshotId": snapshot }));
    let new = source.fork();
    assert_eq!(source.events(), events, "a fork woke its source");
    let origin =
        json!({ "environmentId": source.id, "mode": "checkpoint", "snapshotId": snapshot, "revision": 2 });
    assert_eq!(old.read()["platform"]["forkedFrom"], origin);
    new.post("/forks", json!({ "name": "x", "snapshotId": snapshot }))
        .fresh_key()
        .send()
        .error(404, "not_found");

    source.request("DELETE", "").send().data(200);
    assert_eq!(old.sh("cat file"), "old");
    assert_eq!(new.sh("cat file"), "new");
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
    let prompt_run = source.submit(json!({ "prompt": "private" }));
    source.settled(&prompt_run);
    let credential = json!({ "name": "c", "domains": ["a.example"], "headers": { "A": "b" } });
    source.post("/egress-credentials", credential).send().expect(201);
    let server = source
        .post("/mcp-servers", json!({ "name": "m", "command": "tool", "credentials": { "KEY": "hush" } }))
        .send()
        .data(201);
    // Edits since the last Run are among the current files.
    source.request("PUT", "/files/agents.md").json(&json!({ "content": "Be brief." })).send().expect(200);

    let child = source.fork_with(json!({ "name": "child", "labels": { "b": "2" } }));
    let child_object = child.read();
    let source_object = source.read();
    super::resource::require_shape(&child_object);
    for field in ["projectId", "image", "isolation", "resources", "networkPolicy", "harness"] {
        assert_eq!(child_object[field], source_object[field]);
    }
    assert_eq!(text(&child_object["status"]), "ready");
    assert_eq!(child_object["labels"], json!({ "b": "2" }));
    assert_eq!(
        child_object["platform"]["forkedFrom"],
        json!({ "environmentId": source.id, "mode": "current", "revision": 2 })
    );

    // The child has no history and no credentials.
    let source_checkpoints = column(&source.get("/checkpoints").data(200), "id");
    let child_checkpoint = text(&child_object["platform"]["initialCheckpointSnapshotId"]).to_owned();
    assert!(!source_checkpoints.contains(&child_checkpoint));
    for path in ["/runs", "/sessions", "/egress-credentials"] {
        assert_eq!(child.get(path).data(200), json!([]), "{path}");
    }
    let usage = child.get("/usage").data(200);
    for hour in usage.as_array().unwrap() {
        assert_eq!(hour["runningSeconds"], 0.0);
        assert_eq!(hour["storedBytes"], 0);
    }
    let copied_server = child.get("/mcp-servers").data(200)[0].take();
    assert_ne!(copied_server["id"], server["id"]);
    assert_eq!(copied_server["command"], "tool");
    assert_eq!(copied_server["secretNames"], json!([]));
    assert_eq!(
        child.sh("cat agents.md; find /run/berm/state -name history; grep hush $BERM_MCP_CONFIG; true"),
        "Be brief."
    );
    let forks = berm.get(&format!("/v1/environments?forkedFrom={}", source.id)).data(200);
    assert_eq!(column(&forks, "name"), ["child"]);

    let initial_snapshot = &source_object["platform"]["initialCheckpointSnapshotId"];
    let initial = source.fork_with(json!({ "name": "x", "snapshotId": initial_snapshot }));
    assert_eq!(initial.sh("ls"), "");
}

#[test]
fn a_fork_is_refused_with_each_documented_status_and_a_retry_gets_the_same_child() {
    let mut berm = Setup::containers().start();
    let source = berm.environment();
    source.sh("true");
    let path = format!("{}/forks", source.path);
    let body = json!({ "name": "x" });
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
#[ignore = "slow: ops/test slow runs it"]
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
#[ignore = "slow: ops/test slow runs it"]
fn a_volume_that_scattered_writes_have_split_is_compacted_and_loses_nothing() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh("head -c 64M /dev/urandom >/data");
    // A script that writes nine bytes at each of 2,000 random offsets, and prints the file's checksum.
    let scatter = |seed| {
        let places = format!("import os, random; random.seed({seed}); f = os.open('/data', os.O_WRONLY)");
        format!(
            "python3 -c \"{places}; [os.pwrite(f, os.urandom(9), random.randrange(1 << 26)) for _ in range(2000)]\"; sha256sum /data"
        )
    };
    // The second Run writes while the first Run's checkpoint is compacted.
    let runs = [environment.run(&scatter(1)), environment.run(&scatter(2))];
    let extents = || {
        let volumes = berm.volumes(1, "live");
        let count_extents = format!("filefrag -v {} | wc -l", volumes[0].display());
        bash("/", &count_extents).parse::<u32>().unwrap()
    };
    wait_until("the compaction", || extents() < 800);
    environment.stop();
    for run in runs {
        let child =
            environment.fork_with(json!({ "name": "x", "snapshotId": run["checkpoint"]["snapshotId"] }));
        assert_eq!(child.run("sha256sum /data")["output"], run["output"]);
    }
    output_of(&mut berm.berm(&["verify"]));
}
