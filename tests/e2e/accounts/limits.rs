//! The limits that an operator sets.

use std::time::Instant;

use berm_harness::{Setup, in_parallel, wait_until};
use serde_json::json;

use super::{await_job_field, hold, release};
use crate::cli::User;

#[test]
fn the_limit_on_sandboxes_holds_under_races_and_on_every_surface() {
    let mut berm = Setup::containers().start();
    let apis = [berm.start_api("second"), berm.clone()];
    let app = berm.app();
    let source = berm.environment();
    source.sh("true");
    let sandbox = berm.e2b_sandbox(json!({}));
    assert!(
        berm.operate("account limits test --sandboxes 6").starts_with("sandboxes\t6\t3\nmemory-mib\tnone\t")
    );
    sandbox.control("POST", "/fork").json(&json!({ "count": 4 })).send().expect(409);

    let fork_path = format!("{}/forks", source.path);
    let replies = in_parallel(16, |number| {
        let path = if number % 4 < 2 { &fork_path } else { "/v1/environments" };
        apis[number % 2].post(path, json!({ "name": "x" })).fresh_key().send()
    });
    let (created, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 201);
    assert_eq!(created.len(), 3);
    for reply in refused {
        assert!(reply.error(409, "limit_reached").contains("may have 6 sandboxes"));
    }
    berm.post("/api/apps", json!({ "name": "x" })).send().error(409, "limit_reached");
    app.deploy().send().error(409, "limit_reached");
    berm.post("/v1/builds", json!({ "name": "x", "dockerfile": "FROM default" }))
        .send()
        .error(409, "limit_reached");
    berm.e2b("POST", "/sandboxes").json(&json!({ "templateID": "base" })).send().expect(409);
    assert_eq!(berm.get("/v1/limits").data(200)["used"]["sandboxes"], 6);
    berm.stranger().app();

    berm.operate("account limits test --sandboxes 0");
    assert_eq!(source.sh("echo works"), "works");
    app.request("DELETE", "").send().expect(200);
    berm.operate("account limits test --sandboxes none");
    berm.app();
}

#[test]
fn work_past_the_running_memory_or_cpus_waits_and_says_why_and_idle_sandboxes_make_room() {
    let berm = Setup::containers().start();
    let [first, second] = [berm.environment(), berm.environment()];
    for environment in [&first, &second] {
        environment.sh("true");
        environment.stop();
    }
    berm.operate("account limits test --memory-mib 3000");
    let large = json!({ "name": "x", "resources": { "memoryMiB": 4096 } });
    assert!(berm.post("/v1/environments", large).send().error(409, "limit_reached").contains("4096 MiB"));

    let holding = hold(&first);
    await_job_field(&berm, &holding, "status", "running");
    let behind = first.submit(json!({ "command": "true" }));
    await_job_field(&berm, &behind, "waitingFor", "earlier_job");
    let user = User::new(&berm);
    std::thread::scope(|scope| {
        let running = scope.spawn(|| user.sh(&format!("berm run {} 'echo ran' 2>notes", second.id)));
        wait_until("the client to say why", || {
            user.sh("cat notes 2>&1 || true").contains("all the memory of its limit")
        });
        assert!(user.sh("berm job list --status queued").contains("account_memory"));
        assert_eq!(berm.stranger().app().sh("echo other"), "other");

        berm.operate("account limits test --memory-mib none --cpus 1");
        wait_until("the new reason", || user.sh("cat notes").contains("all the CPUs of its limit"));
        let listing = scope.spawn(|| user.sh(&format!("berm env files {} 2>read-notes", second.id)));
        wait_until("a read to say why", || user.sh("cat read-notes 2>&1 || true").contains("all the CPUs"));
        release(&first);
        assert_eq!(running.join().unwrap(), "ran");
        listing.join().unwrap();
    });
    assert_eq!(first.events().last().unwrap(), "stopped:capacity");

    // Under a limit that is smaller than the sandbox, its files can still be read.
    berm.operate("account limits test --memory-mib 128");
    first.post("/runs", json!({ "command": "true" })).fresh_key().send().error(409, "limit_reached");
    first.get("/files/go").expect(200);
}

#[test]
fn at_the_limit_on_stored_bytes_new_work_is_refused_until_something_is_deleted() {
    let berm = Setup::containers().start();
    let [large, small] = [berm.environment(), berm.environment()];
    let app = berm.app();
    small.sh("touch file");
    assert!(berm.operate("account limits test --stored-gib 1").contains("stored-gib\t1\t"));
    // The command takes only whole GiB.
    berm.database.sql("UPDATE accounts SET limit_stored_bytes = 4 << 20");
    large.sh("head -c 6M /dev/urandom >/data");

    let run = || small.post("/runs", json!({ "command": "true" })).fresh_key().send();
    assert!(run().error(409, "limit_reached").contains("may store 4 MiB"));
    for refused in [
        small.post("/forks", json!({ "name": "x" })).fresh_key(),
        small.request("PUT", "/files/new"),
        app.command("true"),
        berm.post("/v1/builds", json!({ "name": "x", "dockerfile": "FROM default" })),
    ] {
        refused.send().error(409, "limit_reached");
    }
    assert_eq!(small.terminal("").err(), Some(409));
    small.get("/files/file").expect(200);
    small.request("DELETE", "/files/file").send().expect(200);

    large.request("DELETE", "").send().expect(200);
    berm.database.sql("UPDATE accounts SET storage_checked_at = 'epoch'");
    wait_until("the space to be freed", || run().status == 202);
}

#[test]
fn the_request_rate_is_shared_by_all_api_processes_and_surfaces_and_the_client_waits() {
    let mut berm = Setup::containers().start();
    let apis = [berm.start_api("second"), berm.clone()];
    let other = berm.stranger();
    let sandbox = berm.e2b_sandbox(json!({}));
    berm.operate("account limits test --requests-per-second 3");

    let began = Instant::now();
    let replies: Vec<_> = (0..120).map(|number| apis[number % 2].get("/api/me")).collect();
    let seconds_touched = began.elapsed().as_secs() as usize + 2;
    let (served, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert!((3..=3 * seconds_touched).contains(&served.len()), "{} in {seconds_touched} s", served.len());
    assert!(refused[0].error(429, "rate_limited").contains("3 requests"));
    assert_eq!(refused[0].header("retry-after"), "1");
    wait_until("E2B's routes to be refused", || sandbox.read("/etc/passwd").status == 429);
    for _ in 0..10 {
        other.get("/api/me").expect(200);
    }
    let limits = User::new(&berm).sh("for n in 1 2 3 4 5 6; do berm limits --json; done | jq -sc '.[5]'");
    assert_eq!(limits.parse::<serde_json::Value>().unwrap()["limits"]["requestsPerSecond"], 3);
}
