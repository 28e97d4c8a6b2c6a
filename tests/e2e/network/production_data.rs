//! `$BERM_DATA`, the folder of production that outlasts a deployment.

use std::sync::atomic::{AtomicBool, Ordering};

use berm_harness::{App, Cluster, Setup, in_parallel, wait_until};
use serde_json::json;

use super::start_mirror;

/// Adds one to the count in production's data. Returns the version that answered and the count, such as `v2: 7`.
#[track_caller]
fn count(app: &App) -> String {
    let reply = app.production().get("/count").expect(200);
    format!("v{}: {}", berm_harness::text(&reply["version"]), reply["count"])
}

fn deploy(app: &App, version: &str) -> berm_harness::Reply {
    app.write("version", version.as_bytes()).send().expect(200);
    app.deploy().send()
}

#[test]
fn the_data_survives_deploys_failures_rollbacks_and_unpublishing_and_the_rest_of_the_disk_does_not() {
    let (berm, app) = start_mirror(Setup::containers().workers(2));
    let first = app.deploy().send().expect(200);
    assert_eq!(count(&app), "v1: 1");
    assert_eq!(app.preview().get("/count").expect(200)["count"], 1);
    app.production().get("/write").expect(200);

    deploy(&app, "2").expect(200);
    assert_eq!(count(&app), "v2: 2");
    deploy(&app, "vandal").error(422, "build_failed");
    assert_eq!(count(&app), "v2: 3");
    app.post("/deployments", json!({ "commit_id": first["commit_id"] })).send().expect(200);
    // `/write` had changed the first deployment's file `version`.
    assert_eq!(count(&app), "v1: 4");

    app.post("/unpublish", json!({})).send().expect(200);
    app.production().get("/count").expect(404);
    deploy(&app, "vandal").error(422, "build_failed");
    deploy(&app, "3").expect(200);
    assert_eq!(count(&app), "v3: 5");

    // What the old server writes as it ends is kept.
    app.production().get("/count-at-exit").expect(200);
    deploy(&app, "4").expect(200);
    assert_eq!(count(&app), "v4: 7");

    // Data that would not fit is refused before the old server is touched.
    let instance = || app.production().get("/").expect(200)["instance"].take();
    let before = instance();
    app.production().get("/overfill").expect(200);
    assert!(deploy(&app, "5").error(422, "build_failed").contains("takes 2049 MiB"));
    assert_eq!(instance(), before);

    app.request("DELETE", "").send().expect(200);
    wait_until("the guests to end", || berm.guests(1).is_empty() && berm.guests(2).is_empty());
}

#[test]
fn through_deploys_no_request_fails_and_each_write_counts_once() {
    let (_berm, app) = start_mirror(Setup::containers().workers(2));
    app.deploy().send().expect(200);
    let visitor = app.production();
    let done = AtomicBool::new(false);
    let visit = || {
        let mut counts = Vec::new();
        while !done.load(Ordering::SeqCst) && counts.len() < 20_000 {
            counts.push(visitor.get("/count").expect(200)["count"].as_u64().unwrap());
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        counts
    };
    let deploy_all = || {
        for (version, status) in [("2", 200), ("vandal", 422), ("3", 200)] {
            deploy(&app, version).expect(status);
        }
    };
    let mut counts = std::thread::scope(|scope| {
        let visits = scope.spawn(|| in_parallel(3, |_| visit()));
        let deployed = scope.spawn(deploy_all).join();
        done.store(true, Ordering::SeqCst);
        deployed.unwrap();
        visits.join().unwrap().concat()
    });
    // A second writer, or a lost write, would repeat a count.
    counts.sort();
    assert_eq!(counts, Vec::from_iter(1..=counts.len() as u64));
    assert_eq!(count(&app), format!("v3: {}", counts.len() + 1));
}

/// Waits until a checkpoint holds all that production has written. One that is already under way may miss those
/// writes, so this waits for two. Each needs a write of its own, because an unchanged disk makes no checkpoint.
fn wait_until_production_is_saved(berm: &Cluster, app: &App) {
    let checkpoint = || berm.database.sql("SELECT checkpoint_id FROM sandboxes WHERE profile = 'production'");
    for _ in 0..2 {
        let before = checkpoint();
        app.production().get("/touch").expect(200);
        wait_until("a checkpoint", || checkpoint() != before);
    }
}

#[test]
fn the_data_survives_the_loss_of_its_worker_even_in_the_middle_of_a_deploy() {
    let setup = Setup::containers().set("CHECKPOINT_SECONDS", 1).lease(5);
    let (mut berm, app) = start_mirror(setup.expecting(&["the worker is lost", "lease has lapsed"]));
    app.deploy().send().expect(200);
    assert_eq!(count(&app), "v1: 1");
    wait_until_production_is_saved(&berm, &app);
    berm.wipe_worker(1, false);
    berm.start_worker(2);
    assert_eq!(count(&app), "v1: 2");

    app.write("berm.toml", b"start = 'echo begun; sleep 3; node mirror.mjs'").send().expect(200);
    app.write("version", b"2").send().expect(200);
    let job = app.deploy().queue();
    wait_until("the new server's start", || app.log("source=production").contains(&"begun".into()));
    berm.wipe_worker(2, false);
    berm.start_worker(3);
    assert_eq!(berm.job_ended(&job)["result"]["status"], "live");
    assert_eq!(count(&app), "v2: 3");
}
