//! Processes: their input, output, signals and limits.

use std::io::Read;

use berm_harness::{Client, Environment, Setup, column, in_parallel, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::start;

#[test]
fn a_process_starts_once_beside_a_run_and_reports_how_it_ended() {
    let (berm, environment) = start();
    let run = environment.submit(json!({ "command": "until [ -e go ]; do sleep 0.05; done" }));
    let body = json!({ "command": "echo x >>count; echo $A; pwd >&2; touch /workspace/go; exit 7", "env": { "A": "a" }, "cwd": "/tmp", "name": "once" });
    let replies = in_parallel(4, |_| environment.post("/processes", body.clone()).key("k").send().data(201));
    assert!(replies.iter().all(|reply| reply["id"] == replies[0]["id"] && reply["pid"].is_u64()));
    assert_eq!(environment.settled(&run)["exitCode"], 0);

    let process = environment.process_named("once");
    let ended = process.ended();
    assert_eq!((text(&ended["status"]), &ended["exitCode"]), ("exited", &json!(7)));
    assert_eq!(process.output("stream=stdout&follow=true"), "a\n");
    assert_eq!(process.output("stream=stderr&offset=1"), "tmp\n");
    assert_eq!(process.output("offset=99"), "");
    assert_eq!(environment.sh("cat /tmp/count"), "x");
    process.signal("TERM").error(409, "process_ended");
    process.write("late", "").error(409, "process_ended");

    let late = environment.spawn(json!({ "command": "sleep 100 & wait", "timeoutSeconds": 1 })).ended();
    assert_eq!((&late["exitCode"], text(&late["error"]["code"])), (&json!(null), "timed_out"));
    assert_eq!(environment.sh("pgrep -cx sleep; true"), "0");

    // A process that did not start is not listed, and does not hold its name.
    for (field, value, cause) in [("cwd", "absent", "does not exist"), ("user", "nobody2", "no user")] {
        let refused =
            environment.post("/processes", json!({ "command": "true", "name": "n", field: value })).send();
        assert!(refused.error(422, "exec_failed").contains(cause));
    }
    assert_eq!(column(&environment.get("/processes").data(200), "status"), ["exited", "exited"]);
    berm.environment().get(&format!("/processes/{}", process.id)).error(404, "not_found");
}

#[test]
fn input_signals_and_terminals_reach_a_process_and_its_children() {
    let (_berm, environment) = start();
    let hasher = environment.spawn(json!({ "command": "wc -c", "stdin": true }));
    assert_eq!(hasher.write(&"x".repeat(3 << 20), "").data(200)["bytes"], 3 << 20);
    hasher.write("", "close=true").data(200);
    assert_eq!(hasher.output("follow=true"), "3145728\n");

    let trapper =
        json!({ "command": "trap 'echo hup' HUP; echo ready; while :; do sleep 100; done", "name": "t" });
    let process = environment.spawn(trapper.clone());
    environment.post("/processes", trapper).send().error(409, "name_taken");
    assert!(process.write("x", "").error(409, "input_refused").contains("closed"));
    process
        .request("POST", "/resize")
        .json(&json!({ "cols": 9, "rows": 9 }))
        .send()
        .error(400, "invalid_request");
    process.signal("PWR").error(400, "invalid_request");
    wait_until("the child", || environment.sh("pgrep -cx sleep; true") == "1");
    // Bash runs its trap only once its child has ended, so the child must have had the signal too.
    process.signal("sighup").data(200);
    process.await_output("ready\nhup\n");
    process.signal("9").data(200);
    assert_eq!(process.ended()["exitCode"], 137);
    assert_eq!(environment.sh("pgrep -cx sleep; true"), "0");

    let script = "stty size; read -r line; stty size >&2; echo \"got $line\"; cat";
    let terminal = environment.spawn(json!({ "command": script, "pty": true, "user": "editor" }));
    terminal.await_output("24 80\r\n");
    terminal.request("POST", "/resize").json(&json!({ "cols": 100, "rows": 30 })).send().data(200);
    terminal.write("hi\n", "close=true").data(200);
    assert_eq!(terminal.output("follow=true"), "24 80\r\nhi\r\n30 100\r\ngot hi\r\n");
}

#[test]
fn a_follower_gets_every_byte_and_a_late_reader_is_told_what_was_dropped() {
    let (_berm, environment) = start();
    let process = environment.spawn(json!({ "command": "echo kept >&2; read; seq 1000000", "stdin": true }));
    let mut follower = process.request("GET", "/output?follow=true").stream();
    process.write("\n", "").data(200);
    let mut followed = String::new();
    follower.read_to_string(&mut followed).unwrap();
    assert!(followed.lines().map(|line| line.parse::<u32>().unwrap()).eq(1..=1_000_000));

    let late = process.request("GET", "/output?offset=10").send();
    let start: usize = late.header("output-offset").parse().unwrap();
    assert_eq!(late.bytes.len(), 1 << 20);
    assert!(late.bytes == followed.as_bytes()[start..]);
    assert_eq!(late.header("dropped-bytes"), (start - 10).to_string());
    assert_eq!(process.output("stream=stderr"), "kept\n");

    environment.stop();
    assert!(process.request("GET", "/output").send().error(404, "not_found").contains("stopped"));
    assert_eq!(environment.read()["runtime"]["state"], "stopped");
}

#[test]
fn a_process_outlives_its_reader_and_the_api_and_keeps_its_sandbox_awake() {
    let mut berm = Setup::containers().set("ENV_IDLE_SECONDS", 1).start();
    let environment = berm.environment();
    let secret = "tok-5be0c1d27a";
    let body =
        json!({ "command": "echo $KEY; cat", "stdin": true, "secretEnv": { "KEY": secret }, "name": "cat" });
    let mut follower = environment.spawn(body).request("GET", "/output?follow=true").stream();
    let mut first_line = [0; 13];
    follower.read_exact(&mut first_line).unwrap();
    assert_eq!(&first_line, b"[secret:KEY]\n");
    berm.end("api", Signal::KILL);
    assert!(follower.read_to_end(&mut Vec::new()).is_err(), "a broken stream looks complete");

    let client: Client = berm.start_api("api");
    let environment = Environment { client, ..environment };
    environment.sh("true");
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(environment.events().iter().filter(|event| event.starts_with("paused")).count(), 0);
    let process = environment.process_named("cat");
    process.write("again", "close=true").data(200);
    assert_eq!(process.output("offset=13&follow=true"), "again");
    environment.await_state("paused");
    berm.require_nowhere(secret);
    assert_eq!(berm.database.sql("SELECT count(secret_env) FROM processes"), ["0"]);
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn many_processes_and_one_that_prints_without_end_leave_memory_bounded() {
    let (berm, environment) = start();
    let neighbour = berm.environment();
    let flood = environment.spawn(json!({ "command": "yes" }));
    wait_until("more output than the agent may hold", || {
        let reply = flood.request("GET", "/output").send();
        reply.header("dropped-bytes").parse::<u64>().unwrap() > 256 << 20
    });
    assert_eq!(neighbour.sh("echo unharmed"), "unharmed");
    flood.signal("KILL").data(200);
    flood.ended();

    // Together they print 256 MiB, of which each stream could keep 1 MiB.
    let chatty = json!({ "command": "head -c 1M /dev/zero; exec sleep 1000" });
    in_parallel(4, |_| (0..64).for_each(|_| drop(environment.spawn(chatty.clone()))));
    assert!(environment.post("/processes", chatty).send().error(409, "limit_reached").contains("256"));
    wait_until("all to have printed", || environment.sh("pgrep -cx sleep; true") == "256");
    let agent_kib: u64 = environment.sh("awk '/^VmHWM/ { print $2 }' /proc/1/status").parse().unwrap();
    assert!(agent_kib < 128 << 10, "{agent_kib} KiB");
    assert!(berm.worker(1).pid.peak_mib() < 200);
}
