//! Production.

use std::sync::atomic::{AtomicBool, Ordering};

use berm_harness::{App, Setup, column, in_parallel, text, wait_until};
use serde_json::json;

use super::start_mirror;

fn statuses(app: &App) -> String {
    column(&app.get("/deployments").expect(200)["results"], "status").join(" ")
}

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
    assert_eq!(
        (&app.deploy().key("k").send().expect(200), &app.get("").expect(200)["production"]),
        (&first, &first)
    );
    let commit = app.get("/commits").expect(200)["results"][0].take();
    assert_eq!(
        [&first["status"], &first["commit_id"], &first["commit_sha"]],
        [&json!("live"), &commit["id"], &commit["commit_sha"]]
    );
    let seen = app.production().get("/").expect(200);
    assert_eq!(
        [&seen["version"], &seen["env"]["KEY"], &seen["env"]["BERM_HOST"]],
        ["1+built", "hush-93b1f7", "test.localhost"]
    );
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
    assert_eq!((version(&app), statuses(&app)), ("1+built".into(), "live superseded superseded".into()));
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

#[test]
fn a_steady_stream_of_requests_sees_no_error_through_good_and_failed_deploys() {
    let (_berm, app) = start_mirror(Setup::containers().set("SERVER_SECONDS", 8));
    app.deploy().send().expect(200);
    let (visitor, done) = (app.production(), AtomicBool::new(false));
    let deploy_all = || {
        for (file, content, cause, detail) in [
            ("version", "unwell", "answers `GET /` with 500", "serving unwell with undefined\n"),
            (
                "berm.toml",
                "build = 'echo broken; exit 2'\nstart = 'true'",
                "The build exited with 2",
                "broken\n",
            ),
            ("berm.toml", "start = 'echo crashed'", "exited before it was ready", "crashed\n"),
        ] {
            app.write(file, content.as_bytes()).send().expect(200);
            let reply = app.deploy().send();
            assert!(
                reply.error(422, "build_failed").contains(cause) && reply.body["error"]["detail"] == detail,
                "{}",
                reply.body
            );
            assert_eq!(app.get("/deployments").expect(200)["results"][0]["error"]["detail"], detail);
        }
        app.request("PUT", "/secrets/OTHER").json(&json!({ "value": "restarts-it" })).send().expect(200);
        app.install_mirror("2");
        app.deploy().send().expect(200);
    };
    std::thread::scope(|scope| {
        let stream = scope.spawn(|| {
            in_parallel(4, |_| {
                let replies = (0..2000).map(|_| (done.load(Ordering::SeqCst), visitor.get("/slow")));
                let mut seen = Vec::new();
                for (is_last, reply) in replies {
                    reply.expect(200);
                    seen.extend(reply.bytes);
                    if is_last {
                        break;
                    }
                }
                seen.dedup();
                seen
            })
        });
        let deployed = scope.spawn(deploy_all).join();
        done.store(true, Ordering::SeqCst);
        deployed.unwrap();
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
    let build = |count| {
        let job = app.deploy().queue();
        wait_until("the build", || app.log("").iter().filter(|line| *line == "begun").count() == count);
        job
    };
    let job = build(1);
    assert_eq!((app.sh("echo free"), &app.client.job(&job)["appId"]), ("free".into(), &json!(app.id)));
    app.deploy().send().error(409, "deployment_unsettled");
    app.post("/unpublish", json!({})).send().error(409, "deployment_unsettled");
    app.client.post(&format!("/v1/jobs/{job}/cancel"), json!({})).send().expect(200);
    assert_eq!(
        (&berm.job_ended(&job)["status"], statuses(&app)),
        (&json!("cancelled"), "failed live".into())
    );

    let (job, visitor) = (build(2), app.production());
    app.request("DELETE", "").send().expect(200);
    assert_eq!((&berm.job(&job)["status"], visitor.get("/").status), (&json!("cancelled"), 404));
    wait_until("the guests to end", || berm.guests(1).is_empty());
}

#[test]
fn production_pauses_wakes_and_survives_the_loss_of_its_worker_as_a_build_does() {
    let setup = Setup::containers().set("APP_IDLE_SECONDS", 1).set("HIBERNATE_SECONDS", 3600).lease(5);
    let (mut berm, app) = start_mirror(setup.expecting(&["the worker is lost", "lease has lapsed"]));
    app.deploy().send().expect(200);
    let (visitor, instance) = (app.production(), app.production().get("/").expect(200)["instance"].take());
    wait_until("the pause", || {
        berm.database.sql("SELECT state FROM sandboxes WHERE profile = 'production'") == ["paused"]
    });
    app.await_status("stopped");
    assert_eq!((&visitor.get("/").expect(200)["instance"], app.status()), (&instance, "stopped".into()));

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
