//! Idempotency keys: requests with the same key have one effect.

use berm_harness::{Setup, in_parallel, text};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn fifty_requests_with_one_key_through_two_apis_run_once_and_get_one_answer() {
    let mut berm = Setup::containers().start();
    let apis = [berm.start_api("second"), berm.clone()];
    let app = berm.app();
    let path = format!("{}/commands", app.path);
    let body = json!({ "command": "echo x >>n; sleep 1; echo $RANDOM" });
    let replies = in_parallel(50, |number| apis[number % 2].post(&path, body.clone()).key("shared").send());
    for reply in &replies {
        assert_eq!(reply.expect(200), replies[0].body);
        assert_eq!(reply.header("job-id"), replies[0].header("job-id"));
        assert_eq!(reply.header("idempotency-key"), "shared");
    }
    assert_eq!(berm.database.sql("SELECT attempts FROM jobs"), ["1"]);
    assert_eq!(app.sh("cat n"), "x");
}

#[test]
fn a_retry_joins_its_job_after_the_api_died() {
    let mut berm = Setup::containers().start();
    let app = berm.app();
    let path = format!("{}/commands", app.path);
    let body = json!({ "command": "echo x >>n; sleep 1; cat n" });
    let job = berm.start_api("doomed").post(&path, body.clone()).key("k").queue();
    berm.end("doomed", Signal::KILL);
    let retry = berm.post(&path, body).key("k").send();
    assert_eq!(retry.header("job-id"), job);
    assert_eq!(retry.expect(200)["output"], "x\n");
}

#[test]
fn a_key_fits_one_request_however_that_is_spelled() {
    let berm = Setup::containers().start();
    let create = |client: &berm_harness::Client, body: &'static str| {
        client.request("POST", "/api/apps").key("k").body("application/json", body).send()
    };
    let first = create(&berm, r#"{"name": "a", "template_id": "blank"}"#).expect(200);
    // The same JSON, with a byte order mark, other white space, another order and an escape.
    let respelled = "\u{feff}{\r\n\"template_id\":\"blank\",\"name\":\"\\u0061\"}\r\n";
    assert_eq!(create(&berm, respelled).expect(200), first);
    create(&berm, r#"{"name": "b"}"#).error(409, "idempotency_conflict");
    berm.post("/v1/environments", json!({ "name": "a" })).key("k").send().error(409, "idempotency_conflict");
    assert_ne!(create(&berm.stranger(), r#"{"name": "b"}"#).expect(200)["id"], first["id"]);

    // A replay returns the App in its present state.
    berm.post(&format!("/api/apps/{}/start", text(&first["id"])), json!({})).send().expect(200);
    let replayed = create(&berm, r#"{"name": "a", "template_id": "blank"}"#).expect(200);
    assert_eq!(replayed["sandbox_status"], "running");
}

#[test]
fn a_generated_key_is_echoed_and_replays() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let first = app.command("echo $RANDOM$RANDOM").send();
    let generated_key = first.header("idempotency-key");
    let replayed = app.command("echo $RANDOM$RANDOM").key(generated_key).send().expect(200);
    assert_eq!(replayed, first.body);
}

#[test]
fn a_refusal_leaves_the_key_unused_and_a_replay_needs_no_worker() {
    let mut berm = Setup::containers().workers(0).start();
    let app = berm.app();
    app.post("/commands", json!({ "command": "" })).key("k").send().error(400, "invalid_request");
    app.command("echo other").key("k").send().error(503, "execution_unavailable");
    assert_eq!(berm.database.sql("SELECT count(*) FROM jobs"), ["0"]);

    berm.start_worker(1);
    let first = app.command("echo ok").key("k").send().expect(200);
    berm.stop_worker(1);
    assert_eq!(app.command("echo ok").key("k").send().expect(200), first);
}

#[test]
fn runs_and_forks_need_a_key_and_each_surface_bounds_its_length() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    for (path, body) in [("/runs", json!({ "command": "true" })), ("/forks", json!({ "name": "x" }))] {
        let message = environment.post(path, body).send().error(400, "invalid_request");
        assert!(message.contains("Idempotency-Key"));
    }
    for (path, limit, status) in [("/api/apps", 200, 200), ("/v1/environments", 128, 201)] {
        let create = |length| berm.post(path, json!({ "name": "x" })).key(&"k".repeat(length)).send();
        create(limit).expect(status);
        create(limit + 1).error(400, "invalid_request");
        create(0).error(400, "invalid_request");
    }
    let submit = || environment.post("/runs", json!({ "command": "echo x >>n" })).key("run").send().data(202);
    let run = environment.settled(&submit());
    assert_eq!(submit(), run);
    assert_eq!(environment.sh("cat n"), "x");
}
