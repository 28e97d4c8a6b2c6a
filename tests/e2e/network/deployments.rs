//! Deployments: building an App's commit, and serving it in production.

use std::sync::atomic::{AtomicBool, Ordering};

use berm_harness::{App, Setup, column, in_parallel, text, wait_until};
use serde_json::json;

use super::start_mirror;

/// The status of each deployment, newest first.
fn statuses(app: &App) -> String {
    column(&app.get("/deployments").expect(200)["results"], "status").join(" ")
}

/// The version that production serves.
fn version(app: &App) -> String {
    text(&app.production().get("/").expect(200)["version"]).into()
}

#[test]
fn a_commit_is_built_apart_without_secrets_and_later_edits_do_not_reach_it() {
    let (berm, app) = start_mirror(Setup::containers());
    app.production().get("/").expect(404);
    app.request("PUT", "/secrets/KEY").json(&json!({ "value": "hush-93b1f7" })).send().expect(200);
    let recipe = "install = 'echo installing ${KEY-bare} $(ls -A | xargs)'\nbuild = 'printf +built >>version'\nstart = 'node mirror.mjs'";
    app.sh(&format!("cat >berm.toml <<'END'\n{recipe}\nEND\necho ignored >.gitignore; touch ignored; echo 'version export-ignore' >.gitattributes"));
    let first = app.deploy().key("k").send().expect(200);
    let replayed = app.deploy().key("k").send().expect(200);
    assert_eq!(replayed, first);
    assert_eq!(app.get("").expect(200)["production"], first);
    let commit = app.get("/commits").expect(200)["results"][0].take();
    assert_eq!(first["status"], "live");
    assert_eq!(first["commit_id"], commit["id"]);
    assert_eq!(first["commit_sha"], commit["commit_sha"]);
    let seen = app.production().get("/").expect(200);
    assert_eq!(seen["version"], "1+built");
    assert_eq!(seen["env"]["KEY"], "hush-93b1f7");
    assert_eq!(seen["env"]["BERM_HOST"], "test.localhost");
    // Neither the build nor the server ran in the App's own sandbox.
    assert_eq!(app.sh("cat version; pgrep node; true"), "1");
    let log = [
        "installing bare .agents .gitattributes .gitignore berm.toml mirror.mjs version",
        "serving 1+built with [secret:KEY]",
    ];
    wait_until("the log", || app.log("source=production") == log);

    app.write("version", b"2").send().expect(200);
    app.deploy().send().expect(200);
    app.restore(&commit);
    app.sh("rm -r .git version");
    assert_eq!(version(&app), "2+built");
    app.post("/deployments", json!({ "commit_id": commit["id"] })).send().expect(200);
    assert_eq!(version(&app), "1+built");
    assert_eq!(statuses(&app), "live superseded superseded");
    // Another App cannot deploy this App's commit.
    berm.app().post("/deployments", json!({ "commit_id": commit["id"] })).send().error(404, "not_found");

    app.request("PUT", "/secrets/KEY").json(&json!({ "value": "rotated" })).send().expect(200);
    assert_eq!(app.production().get("/").expect(200)["env"]["KEY"], "rotated");
    assert!(app.post("/unpublish", json!({})).send().expect(200)["production"].is_null());
    app.production().get("/").expect(404);
    assert_eq!(statuses(&app), "unpublished superseded superseded");
    berm.database.sql("UPDATE deployments SET retire_at = now()");
    wait_until("the sandboxes to go", || berm.guests(1).len() == 1);
    berm.require_nowhere("hush-93b1f7");
}

/// A change to an App that makes its next deploy fail.
struct Breakage {
    file: &'static str,
    content: &'static str,
    /// A part of the error's message.
    cause: &'static str,
    /// The output that the error carries.
    detail: &'static str,
}

#[test]
fn a_steady_stream_of_requests_sees_no_error_through_good_and_failed_deploys() {
    let (_berm, app) = start_mirror(Setup::containers().set("SERVER_SECONDS", 8));
    app.deploy().send().expect(200);
    let visitor = app.production();
    let done = AtomicBool::new(false);
    let breakages = [
        Breakage {
            file: "version",
            content: "unwell",
            cause: "answers `GET /` with 500",
            detail: "serving unwell with undefined\n",
        },
        Breakage {
            file: "berm.toml",
            content: "build = 'echo broken; exit 2'\nstart = 'true'",
            cause: "The build exited with 2",
            detail: "broken\n",
        },
        Breakage {
            file: "berm.toml",
            content: "start = 'echo crashed'",
            cause: "exited before it was ready",
            detail: "crashed\n",
        },
    ];
    let deploy_all = || {
        for Breakage { file, content, cause, detail } in breakages {
            app.write(file, content.as_bytes()).send().expect(200);
            let reply = app.deploy().send();
            assert!(reply.error(422, "build_failed").contains(cause), "{}", reply.body);
            assert_eq!(reply.body["error"]["detail"], detail, "{}", reply.body);
            assert_eq!(app.get("/deployments").expect(200)["results"][0]["error"]["detail"], detail);
        }
        app.request("PUT", "/secrets/OTHER").json(&json!({ "value": "restarts-it" })).send().expect(200);
        app.install_mirror("2");
        app.deploy().send().expect(200);
    };
    // Sends requests until the deploys are done. Returns the versions seen, in order, one byte for each.
    let watch_versions = || {
        let mut seen = Vec::new();
        for _ in 0..2000 {
            // The flag is read first, so that the last request begins after the last deploy.
            let is_last = done.load(Ordering::SeqCst);
            let reply = visitor.get("/slow");
            reply.expect(200);
            seen.extend(reply.bytes);
            if is_last {
                break;
            }
        }
        seen.dedup();
        seen
    };
    std::thread::scope(|scope| {
        let stream = scope.spawn(|| in_parallel(4, |_| watch_versions()));
        let deployed = scope.spawn(deploy_all).join();
        done.store(true, Ordering::SeqCst);
        deployed.unwrap();
        // Each visitor saw version 1, then version 2, and never went back.
        assert_eq!(stream.join().unwrap(), [b"12"; 4]);
    });
    assert_eq!(statuses(&app), "live failed failed failed superseded");
}

#[test]
fn a_build_holds_up_only_other_deploys_and_ends_with_a_cancel_or_its_app() {
    let (berm, app) = start_mirror(Setup::containers());
    let token = berm.post("/v1/tokens", json!({ "name": "x", "appId": app.id })).send().data(201);
    let app = App { client: berm.with_token(text(&token["token"])), ..app };
    app.deploy().send().expect(200);
    app.write("berm.toml", b"build = 'echo begun; sleep 900'\nstart = 'true'").send().expect(200);
    // Queues a deploy, and waits until the log shows that `count` builds have begun.
    let begin_build = |count| {
        let job = app.deploy().queue();
        wait_until("the build", || app.log("").iter().filter(|line| *line == "begun").count() == count);
        job
    };
    let job = begin_build(1);
    assert_eq!(app.sh("echo free"), "free");
    assert_eq!(app.client.job(&job)["appId"], json!(app.id));
    app.deploy().send().error(409, "deployment_unsettled");
    app.post("/unpublish", json!({})).send().error(409, "deployment_unsettled");
    app.client.post(&format!("/v1/jobs/{job}/cancel"), json!({})).send().expect(200);
    assert_eq!(berm.job_ended(&job)["status"], "cancelled");
    assert_eq!(statuses(&app), "failed live");

    let job = begin_build(2);
    let visitor = app.production();
    app.request("DELETE", "").send().expect(200);
    assert_eq!(berm.job(&job)["status"], "cancelled");
    assert_eq!(visitor.get("/").status, 404);
    wait_until("the guests to end", || berm.guests(1).is_empty());
}

#[test]
fn production_pauses_wakes_and_survives_the_loss_of_its_worker_as_a_build_does() {
    let setup = Setup::containers().set("APP_IDLE_SECONDS", 1).set("HIBERNATE_SECONDS", 3600).lease(5);
    let (mut berm, app) = start_mirror(setup.expecting(&["the worker is lost", "lease has lapsed"]));
    app.deploy().send().expect(200);
    let visitor = app.production();
    let instance = app.production().get("/").expect(200)["instance"].take();
    wait_until("the pause", || {
        berm.database.sql("SELECT state FROM sandboxes WHERE profile = 'production'") == ["paused"]
    });
    app.await_status("stopped");
    // A request wakes the same server process, and leaves the App's own sandbox stopped.
    assert_eq!(visitor.get("/").expect(200)["instance"], instance);
    assert_eq!(app.status(), "stopped");

    app.sh("printf 2 >version; echo \"build = 'echo begun; sleep 3'\" >>berm.toml");
    let job = app.deploy().queue();
    wait_until("the build", || app.log("").contains(&"begun".into()));
    berm.kill_worker(1);
    berm.start_worker(2);
    assert_eq!(berm.job_ended(&job)["result"]["status"], "live");

    berm.kill_worker(2);
    berm.start_worker(3);
    assert_eq!(version(&app), "2");
    berm.stop_worker(3);
    visitor.get("/").expect(503);
    berm.start_worker(3);
    assert_eq!(version(&app), "2");
}
