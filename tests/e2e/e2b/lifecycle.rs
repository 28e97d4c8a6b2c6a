//! A sandbox's life, as the engine and its other surfaces see it.

use std::io::Write;
use std::net::TcpStream;

use berm_harness::{E2bSandbox, column, frame, in_parallel, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{serve_headers, setup, start};

#[test]
fn a_keyed_create_makes_one_sandbox_however_often_it_is_sent() {
    let mut berm = setup().start();
    let create =
        || berm.e2b("POST", "/v2/sandboxes").key("once").json(&json!({ "timeout": 600 })).send().expect(201);
    let replies = in_parallel(4, |_| create());
    assert!(replies.iter().all(|reply| *reply == replies[0]));
    let sandbox = E2bSandbox::of(&berm, replies[0].clone());
    let deadline = || sandbox.control("GET", "").send().expect(200)["endAt"].take();
    let first_deadline = deadline();
    create();
    assert_eq!(deadline(), first_deadline);

    let fork =
        || sandbox.control("POST", "/fork").key("twice").json(&json!({ "count": 2 })).send().expect(201);
    assert_eq!(fork(), fork());
    assert_eq!(column(&berm.e2b("GET", "/v2/sandboxes").send().expect(200), "sandboxID").len(), 3);

    // Without a key, the SDK must not try again by itself.
    berm.stop_worker(1);
    let refused = berm.e2b("POST", "/v2/sandboxes").send();
    assert_eq!((refused.status, refused.header("should-retry")), (503, "false"));
}

#[test]
fn a_sandbox_is_an_environment_and_each_change_is_a_job() {
    let berm = setup().set("ENV_IDLE_SECONDS", 1).start();
    let sandbox = berm.e2b_sandbox(json!({ "metadata": { "team": "blue", "not a label": "x" } }));
    let environment = sandbox.environment();
    let shown = environment.read();
    assert_eq!((&shown["labels"], &shown["user"]), (&json!({ "team": "blue" }), &json!("user")));
    assert_eq!(shown["expiresAt"], sandbox.control("GET", "").send().expect(200)["endAt"]);

    sandbox.sh("mkdir -p /workspace/a");
    sandbox
        .agent("POST", "/files?path=/workspace/a/b")
        .body("application/octet-stream", "text")
        .send()
        .expect(200);
    assert_eq!(environment.sh("cat a/b"), "text");
    // Neither a Run's end nor idleness pauses it.
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(environment.read()["runtime"]["state"], "running");

    sandbox.control("POST", "/pause").send().expect(204);
    sandbox.read("/workspace/a/b").expect(502);
    assert_eq!(environment.read()["runtime"]["state"], "paused");
    assert!(environment.read()["expiresAt"].is_null());
    sandbox.control("POST", "/connect").send().expect(201);
    sandbox.control("DELETE", "").send().expect(204);
    environment.get("").error(404, "not_found");
    let kinds = berm
        .database
        .sql("SELECT kind FROM jobs WHERE kind <> 'pause' OR work ->> 'reason' = 'request' ORDER BY seq");
    assert_eq!(kinds, ["initialize", "spawn", "write", "run", "pause", "start", "delete"]);
}

#[test]
fn a_paused_sandbox_is_kept_until_its_retention_ends_and_outlives_its_worker() {
    let (mut berm, sandbox) = start();
    sandbox.sh("echo saved >file");
    sandbox.control("POST", "/pause").send().expect(204);
    berm.wipe_worker(1, true);
    berm.start_worker(1);
    sandbox.control("POST", "/connect").send().expect(201);
    assert_eq!(sandbox.sh("cat file"), "saved");

    sandbox.control("POST", "/pause").send().expect(204);
    sandbox
        .control("PUT", "/paused-retention")
        .json(&json!({ "pausedRetentionSeconds": 3600 }))
        .send()
        .expect(204);
    assert_eq!(
        sandbox.control("GET", "").send().expect(200)["expiresAt"],
        sandbox.environment().read()["expiresAt"]
    );
    berm.database.sql("UPDATE e2b_sandboxes SET ends_at = ends_at - interval '1 hour'");
    wait_until("the sandbox to be deleted", || sandbox.control("GET", "").send().status == 404);
}

#[test]
fn a_process_outlives_the_api_and_is_never_started_again_after_its_worker_dies() {
    let (mut berm, sandbox) = start();
    serve_headers(&sandbox, 8000);
    let mut running = sandbox.start("echo once >>log; sync; exec sleep 1000");
    running.next();
    wait_until("the command to begin", || sandbox.read("log").status == 200);
    berm.end("api", Signal::KILL);
    assert_eq!(running.next(), None);
    let sandbox = E2bSandbox { client: berm.start_api("api"), ..sandbox };
    sandbox.visit(8000, "/").send().expect(200);

    let mut running = sandbox.start("exec sleep 1000");
    running.next();
    berm.kill_worker(1);
    assert_eq!(running.next(), None, "the stream must not end as if it were whole");
    berm.start_worker(1);
    wait_until("the sandbox to be back", || sandbox.read("log").status == 200);
    assert_eq!(sandbox.sh("cat log; pgrep -c sleep; true"), "once\n0");
}

#[test]
fn a_sandbox_that_finds_no_room_is_not_left_behind() {
    let mut berm = setup().set("CAPACITY_MIB", 2048).start();
    berm.set("WAIT_SECONDS", 5);
    let impatient_api = berm.start_api("impatient");
    let first = berm.e2b_sandbox(json!({}));
    let refusal = impatient_api.e2b("POST", "/v2/sandboxes").send().expect(503);
    assert!(text(&refusal["message"]).contains("no room"), "{refusal}");
    assert_eq!(column(&berm.get("/v1/environments").data(200), "name"), [&*first.id]);

    // A paused sandbox gives up its room. If it cannot be resumed, it stays paused, and safe from its deadline.
    first.control("POST", "/pause").send().expect(204);
    let second = berm.e2b_sandbox(json!({}));
    impatient_api.e2b("POST", &format!("/sandboxes/{}/connect", first.id)).send().expect(504);
    assert_eq!(first.control("GET", "").send().expect(200)["state"], "paused");
    second.control("DELETE", "").send().expect(204);
}

#[test]
fn a_resume_that_no_client_saw_never_ends_in_deletion() {
    let mut berm = setup().set("CAPACITY_MIB", 2048).start();
    let first = berm.e2b_sandbox(json!({}));
    first.control("POST", "/pause").send().expect(204);
    berm.e2b_sandbox(json!({}));

    // The resume waits for room, and the API dies meanwhile.
    let address = berm.url.trim_start_matches("http://");
    let mut connection = TcpStream::connect(address).unwrap();
    let headers = format!("Host: {address}\r\nX-API-KEY: {}\r\nContent-Length: 0", berm.token);
    write!(connection, "POST /sandboxes/{}/connect HTTP/1.1\r\n{headers}\r\n\r\n", first.id).unwrap();
    wait_until("the resume", || first.control("GET", "").send().expect(200)["state"] == "running");
    berm.end("api", Signal::KILL);

    berm.database.sql("UPDATE e2b_sandboxes SET ends_at = now() WHERE is_starting");
    let first = E2bSandbox { client: berm.start_api("api"), ..first };
    wait_until("the pause", || first.control("GET", "").send().expect(200)["state"] == "paused");
    berm.database.sql("UPDATE e2b_sandboxes SET ends_at = now()");
    wait_until("the deletions", || first.control("GET", "").send().status == 404);
}

#[test]
fn a_command_that_was_refused_while_it_waited_never_runs() {
    let (berm, sandbox) = start();
    berm.worker(1).pid.signal(Signal::STOP);
    let request = json!({ "process": { "cmd": "touch", "args": ["made"] } });
    let call = sandbox.agent("POST", "/process.Process/Start").header("Connect-Timeout-Ms", "500");
    let messages: Vec<_> = call.frames(frame(&request)).collect();
    berm.worker(1).pid.signal(Signal::CONT);
    assert_eq!(messages[0]["error"]["code"], "deadline_exceeded");
    assert_eq!(sandbox.sh("sleep 0.5; ls"), "");
}
