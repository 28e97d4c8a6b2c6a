//! Checkpoints, forks and rollbacks with memory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use berm_harness::{
    Bucket, Cluster, Environment, Fate, Internet, Setup, Spawned, column, encode, output_of, text, wait_for,
};
use serde_json::{Value, json};

use super::setup;
use crate::fleet::{clear_cache, collect};

const MEMORY_MIB: usize = 512;
/// Answers each line of its input with the number of lines so far, which is only in its memory.
const LINE_COUNTER: &str = "while read -r; do echo count $((++n)); done";

fn small_environment(berm: &Cluster) -> Environment {
    berm.environment_with(json!({ "name": "source", "resources": { "memoryMiB": MEMORY_MIB } }))
}

fn spawn_counter(environment: &Environment) -> Spawned<'_> {
    environment.spawn(json!({ "name": "counter", "command": LINE_COUNTER, "stdin": true, "restart": true }))
}

/// Gives the counter a line, and returns its answer.
#[track_caller]
fn count(environment: &Environment) -> u32 {
    let counter = environment.process_named("counter");
    let before = counter.output("");
    counter.write("\n", "").expect(200);
    let answer = || counter.output("").strip_prefix(&before)?.trim().strip_prefix("count ")?.parse().ok();
    wait_for("the next count", answer)
}

fn fork_with_memory(source: &Environment, checkpoint: Option<&Value>) -> Environment {
    source.fork_with(json!({ "name": "child", "memory": true, "snapshotId": checkpoint.map(|it| &it["id"]) }))
}

#[track_caller]
fn refused_fork(source: &Environment, checkpoint: Option<&Value>, status: u16, code: &str) {
    let body = json!({ "name": "x", "memory": true, "snapshotId": checkpoint.map(|it| &it["id"]) });
    source.post("/forks", body).fresh_key().send().error(status, code);
}

#[test]
fn processes_go_on_in_forks_and_after_a_rollback_from_the_store_alone() {
    let berm = setup().set("GRACE_SECONDS", 0).start();
    let source = small_environment(&berm);
    let counter = spawn_counter(&source);
    let files_only = source.post("/checkpoints", json!({})).send().data(201);
    source.sh("echo one | tee file /dev/shm/file");
    assert_eq!(count(&source), 1);
    output_of(&mut berm.cli(&["env", "checkpoint", "source", "saved", "--memory"]));
    let saved = source.get("/checkpoints").data(200)[0].take();
    assert_eq!([&saved["memory"], &files_only["memory"]], [true, false]);
    assert_eq!(count(&source), 2);
    source.sh("echo two | tee file /dev/shm/file");

    let child = fork_with_memory(&source, None);
    assert_eq!([count(&child), count(&child), count(&source)], [3, 4, 3]);
    assert_ne!(child.process_named("counter").id, counter.id);
    let look = "cat file /dev/shm/file; getent hosts $(hostname) >/dev/null && hostname";
    assert_eq!(child.sh(look), format!("two\ntwo\n{}", child.id.replace('_', "-").to_lowercase()));
    // Without memory, a fork starts the service anew.
    let plain = source.fork();
    assert_eq!(count(&plain), 1);
    plain.request("DELETE", "").send().expect(200);

    refused_fork(&source, Some(&files_only), 409, "no_memory");
    let to_files_only = json!({ "snapshotId": files_only["id"], "memory": true });
    source.post("/rollbacks", to_files_only).send().error(409, "no_memory");

    counter.signal("SIGKILL").expect(200);
    counter.ended();
    let later = spawn_counter(&source);
    output_of(&mut berm.cli(&["env", "rollback", "source", "saved", "--memory"]));
    assert_eq!([counter.read()["status"].take(), later.read()["status"].take()], ["running", "lost"]);
    assert_eq!(source.sh("cat file /dev/shm/file"), "one\none");
    counter.write("\n", "").expect(200);
    counter.await_output("count 1\ncount 2\n");

    // The child's initial checkpoint keeps the memory when its source is gone.
    source.request("DELETE", "").send().expect(200);
    child.stop();
    collect(&berm);
    collect(&berm);
    clear_cache(&berm, 1);
    let initial = json!({ "id": child.read()["platform"]["initialCheckpointSnapshotId"] });
    let grandchildren = [(); 2].map(|()| fork_with_memory(&child, Some(&initial)));
    let [first, second] = grandchildren.each_ref().map(|fork| fork.sh("cat /proc/sys/kernel/random/uuid"));
    assert_ne!(first, second);
    for fork in grandchildren {
        assert_eq!(count(&fork), 3);
        assert_eq!(fork.read()["runtime"]["coldRestarts"], 0);
        fork.stop();
    }
    assert!(output_of(&mut berm.berm(&["verify"])).ends_with("checkpoints can be restored."));
}

#[test]
fn connections_and_terminals_end_inside_the_guest_too() {
    let internet = Internet::start();
    let berm = internet.behind(setup()).start();
    let source = small_environment(&berm);
    let reading = "exec 3<>/dev/tcp/a.test/80; printf 'GET /hello HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n' >&3; cat <&3 2>&1";
    source.spawn(json!({ "name": "reader", "command": reading })).await_output("hello");
    let mut terminal =
        source.terminal(&format!("command={}", encode("echo open; exec tail -f /dev/null"))).unwrap();
    terminal.await_output("open");
    let child = fork_with_memory(&source, None);
    for environment in [&source, &child] {
        let reader = environment.process_named("reader");
        assert_eq!(reader.ended()["exitCode"], 1);
        assert!(reader.output("").contains("reset by peer"));
        environment.sh("timeout 60 sh -c 'while pgrep -x tail; do sleep 0.2; done'");
        environment.stop();
    }
}

/// Which of the `values` are anywhere in the RAM of the only guest, as its host sees it.
fn found_in_ram<'a>(berm: &Cluster, values: &[&'a str]) -> Vec<&'a str> {
    let [vmm] = &berm.guests(1)[..] else { panic!("there must be one guest") };
    let maps = fs::read_to_string(format!("/proc/{}/maps", vmm.id)).unwrap();
    let start_if_ram = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|bound| u64::from_str_radix(bound, 16));
        let (start, end) = (bounds.next()?.ok()?, bounds.next()?.ok()?);
        (line.contains(" rw-p ") && end - start == (MEMORY_MIB as u64) << 20).then_some(start)
    };
    let mut ram = vec![0; MEMORY_MIB << 20];
    let start = maps.lines().find_map(start_if_ram).unwrap();
    File::open(format!("/proc/{}/mem", vmm.id)).unwrap().read_exact_at(&mut ram, start).unwrap();
    let dump = berm.folder().join("ram");
    fs::write(&dump, ram).unwrap();
    let is_found = |value: &&str| {
        std::process::Command::new("rg").args(["-qaF", value]).arg(&dump).status().unwrap().success()
    };
    values.iter().copied().filter(is_found).collect()
}

#[test]
fn a_forks_memory_has_no_secret_or_session_of_its_source() {
    let berm = setup().set("HIBERNATE_SECONDS", 3600).start();
    let source = small_environment(&berm);
    let of_run = "run-51c9e0d47ab2";
    let of_process = "process-7d02b6f1c8";
    let of_mcp_server = "mcp-e83a5c19d640";
    let prompt = "prompt-2f6b90a7c3e1";
    let public = "public-a41d77e05b";
    let values = [of_run, of_process, of_mcp_server, prompt, public];

    source.sh(&format!("echo {public} >/dev/shm/file; sleep 9000 &"));
    let holder =
        source.spawn(json!({ "command": "echo $KEY; sleep 9000", "secretEnv": { "KEY": of_process } }));
    holder.await_output("[secret:KEY]");
    let with_secrets = source.post("/checkpoints", json!({ "memory": true })).send().data(201);
    refused_fork(&source, Some(&with_secrets), 409, "secrets_in_memory");
    holder.signal("SIGKILL").expect(200);
    holder.ended();

    let server = json!({ "name": "tool", "command": "tool", "credentials": { "KEY": of_mcp_server } });
    source.post("/mcp-servers", server).send().expect(201);
    let harness = json!({ "harness": { "command": "cat >$BERM_SESSION_DIR/history" } });
    source.request("PATCH", "").json(&harness).send().expect(200);
    let session = source.post("/sessions", json!({})).send().data(201);
    let prompted = source.submit(json!({ "prompt": prompt, "sessionId": session["id"] }));
    assert_eq!(source.settled(&prompted)["exitCode"], 0);
    let leaving = "echo $KEY; cat $BERM_MCP_CONFIG; mkfifo /tmp/end; cat /tmp/end &";
    source.settled(&source.submit(json!({ "command": leaving, "secretEnv": { "KEY": of_run } })));
    assert_eq!(found_in_ram(&berm, &[of_run, of_mcp_server, prompt]).len(), 3);
    source.await_state("paused");
    refused_fork(&source, None, 409, "secrets_in_memory");
    let ending = json!({ "command": "echo $KEY >/tmp/end; sleep 1", "secretEnv": { "KEY": of_run } });
    source.settled(&source.submit(ending));

    let child = fork_with_memory(&source, None);
    source.stop();
    child.post("/start", json!({})).send().expect(200);
    assert_eq!(found_in_ram(&berm, &values), [public]);
    assert_eq!(child.sh("pgrep -cx sleep"), "1");
    assert_eq!(column(&child.get("/processes").data(200), "id"), [""; 0]);
    child.stop();
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_guest_goes_on_when_the_store_refuses_its_memory_and_keeps_memory_that_cannot_be_fetched() {
    let bucket = Bucket::start();
    let settings = setup().with_small_image().set("HIBERNATE_SECONDS", 1).expecting(&[r#""level":"WARN""#]);
    let berm = bucket.behind(settings).start();
    let source = small_environment(&berm);
    let counter = spawn_counter(&source);
    assert_eq!(count(&source), 1);

    // The pause and the hibernation each store the volume first, with a manifest.
    let mut manifests = 0;
    bucket.tap.on_steps(move |step| {
        manifests += usize::from(step.starts_with("PUT") && step.contains("/manifests/"));
        if manifests >= 2 && step.starts_with("PUT") && step.contains("/packs/") {
            Fate::Refuse(403)
        } else {
            Fate::Pass
        }
    });
    source.sh("echo one >file");
    source.post("/checkpoints", json!({ "memory": true })).send().error(503, "checkpoint_failed");
    bucket.tap.pass_all();
    assert_eq!(count(&source), 2);

    source.sh("echo two >file");
    let saved = source.post("/checkpoints", json!({ "memory": true })).send().data(201);
    counter.signal("SIGKILL").expect(200);
    source.stop();
    clear_cache(&berm, 1);
    let child = source.fork_with(json!({ "name": "child", "snapshotId": saved["id"], "memory": true }));
    child.stop();
    clear_cache(&berm, 1);
    bucket.tap.on_steps(|step| if step.starts_with("GET") { Fate::Refuse(403) } else { Fate::Pass });
    let initial = text(&child.read()["platform"]["initialCheckpointSnapshotId"]).to_owned();
    child.post("/rollbacks", json!({ "snapshotId": initial, "memory": true })).send().expect(200);
    child.post("/start", json!({})).send().error(503, "start_failed");
    bucket.tap.pass_all();
    assert_eq!(count(&child), 3);
    assert_eq!(child.sh("cat file"), "two");
    child.stop();
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn e2bs_templates_snapshots_and_forks_keep_running_processes() {
    assert_eq!(setup().start().pytest("current", &["test_memory.py"]), "1 passed");
}

#[test]
fn a_container_says_that_it_has_no_memory_checkpoints() {
    let berm = Setup::containers().start();
    let source = berm.environment();
    source.post("/checkpoints", json!({ "memory": true })).send().error(422, "needs_microvm");
    refused_fork(&source, None, 422, "needs_microvm");
    let rollback = json!({ "snapshotId": source.post("/checkpoints", json!({})).send().data(201)["id"], "memory": true });
    source.post("/rollbacks", rollback).send().error(422, "needs_microvm");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn the_manuals_example_works() {
    let berm = setup().start();
    let page = fs::read_to_string(berm_harness::source("docs/users/memory.md")).unwrap();
    berm_harness::run_examples(&page, "berm env create", &mut berm.shell());
}
