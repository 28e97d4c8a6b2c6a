//! Lost workers, epochs, and a store that fails.

use std::fs;

use berm_harness::{Setup, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

fn short_lease() -> Setup {
    Setup::containers().lease(3).expecting(&["the worker is lost", "lease has lapsed"])
}

#[test]
fn a_lost_workers_sandbox_restarts_elsewhere_from_its_last_checkpoint() {
    let mut berm = short_lease().start();
    let dirty = berm.app();
    let clean = berm.app();
    for app in [&dirty, &clean] {
        app.sh("echo saved >file");
        app.post("/commits", json!({ "message": "Save" })).send().expect(200);
    }
    dirty.sh("echo unsaved >file");
    berm.kill_worker(1);
    berm.start_worker(2);

    for (app, event) in [(&dirty, "state_lost:worker_lost"), (&clean, "cold_restart:worker_lost")] {
        wait_until("the restart", || app.events().last().unwrap() == "running:recovery");
        assert_eq!(app.events()[3], event);
        assert_eq!(app.sh("cat file"), "saved");
    }
    assert_eq!(berm_harness::column(&berm.get("/v1/workers").data(200), "status"), ["ready", "lost"]);
}

#[test]
fn a_worker_that_comes_back_in_time_keeps_what_is_on_its_disk() {
    let mut berm = Setup::containers().start();
    let app = berm.app();
    app.sh("echo unsaved >file; sync file .");
    berm.kill_worker(1);
    berm.start_worker(1);
    wait_until("the restart", || app.events().last().unwrap() == "running:recovery");
    assert_eq!(app.sh("cat file"), "unsaved");
}

#[test]
fn a_frozen_worker_that_wakes_has_its_writes_refused_and_ends_its_copy() {
    let mut berm = short_lease().start();
    let environment = berm.environment();
    environment.sh("echo saved >file");
    let stale = environment.submit(json!({ "command": "(exec sleep 100); echo stale >file" }));
    let sleep = berm.await_sleep();
    berm.worker(1).pid.signal(Signal::STOP);
    // Ending the sleep lets the Run finish, unseen by its worker.
    sleep.signal(Signal::TERM);
    berm.start_worker(2);
    assert_eq!(environment.settled(&stale)["status"], "interrupted");
    assert_eq!(environment.sh("cat file; echo new >file"), "saved");

    let checkpoints = environment.get("/checkpoints").data(200);
    berm.worker(1).pid.signal(Signal::CONT);
    wait_until("the stale copy to end", || berm.guests(1).is_empty());
    assert_eq!(environment.settled(&stale)["status"], "interrupted");
    assert_eq!(environment.get("/checkpoints").data(200), checkpoints);
    assert_eq!(environment.fork().sh("cat file"), "new");
}

#[test]
fn after_a_failed_upload_the_next_checkpoint_holds_the_changes_of_both() {
    let mut berm =
        Setup::containers().expecting(&["a checkpoint failed", "cannot be read from the store"]).start();
    let environment = berm.environment();
    environment.sh("true");

    // A file in place of the folder of manifests makes each upload fail.
    let account = berm.database.sql("SELECT id FROM accounts").remove(0);
    let manifests = berm.folder().join(format!("store/accounts/{account}/manifests"));
    let away = berm.folder().join("away");
    fs::rename(&manifests, &away).unwrap();
    fs::write(&manifests, "not a folder").unwrap();

    let failed = environment.run("head -c 1M /dev/urandom >one; sha256sum one >sums");
    assert_eq!(failed["status"], "failed");
    assert_eq!(failed["checkpoint"]["status"], "failed");
    environment.post("/stop", json!({})).send().error(503, "checkpoint_failed");
    fs::remove_file(&manifests).unwrap();
    fs::rename(away, manifests).unwrap();

    environment.sh("echo 2 >two");
    let child = environment.fork();
    berm.stop_worker(1);
    berm.start_worker(2);
    assert_eq!(child.sh("sha256sum -c sums; cat two"), "one: OK\n2");
}

#[test]
fn a_damaged_chunk_is_a_clear_error_and_never_wrong_bytes() {
    let mut berm = Setup::containers().expecting(&["did not start"]).start();
    let app = berm.app();
    app.sh("head -c 2M /dev/urandom >data");
    berm.stop_worker(1);

    // Flip a bit in the middle of the largest object in the store.
    let largest = berm.database.sql("SELECT path FROM objects ORDER BY bytes DESC").remove(0);
    let pack = berm.folder().join("store").join(largest);
    let mut bytes = fs::read(&pack).unwrap();
    bytes[1 << 20] ^= 1;
    fs::write(pack, bytes).unwrap();

    berm.start_worker(2);
    let message = app.command("cat data").send().error(503, "start_failed");
    assert!(message.contains("is damaged in the store"));
    app.request("DELETE", "").send().expect(200);
}

#[test]
fn a_recovered_volume_outlives_a_start_that_fails_for_another_reason() {
    let cache = tempfile::tempdir().unwrap();
    let mut berm = Setup::containers()
        .set("CACHE_DIR", cache.path().display())
        .expecting(&["cannot be read from the store"])
        .start();
    let app = berm.app();
    app.sh("echo precious >file; sync");
    berm.kill_worker(1);

    // With the image in neither the store nor the cache, the next start fails.
    let images = berm.folder().join("store/images");
    let away = berm.folder().join("away");
    fs::rename(&images, &away).unwrap();
    fs::remove_dir_all(cache.path().join("images")).unwrap();
    berm.start_worker(1);
    app.await_status("failed");

    fs::rename(away, images).unwrap();
    app.await_status("running");
    assert_eq!(app.sh("cat file"), "precious");
}

#[test]
fn a_sandbox_that_is_deleted_while_it_backs_off_leaves_nothing() {
    let mut berm = Setup::containers().expecting(&["restarting the sandbox"]).start();
    let environment = berm.environment();
    // Repeated deaths of the guest make the sandbox back off.
    for _ in 0..3 {
        let run = environment.submit(json!({ "command": "echo begun; sleep 100" }));
        let output_path = format!("/v1/runs/{}/output", text(&run["id"]));
        wait_until("the Run", || !berm.get(&output_path).bytes.is_empty());
        berm.guests(1)[0].signal(Signal::KILL);
        environment.settled(&run);
        wait_until("the restart", || {
            berm.database.sql("SELECT 1 FROM jobs WHERE finished_at IS NULL").is_empty()
        });
    }
    assert!(!environment.read()["runtime"]["error"].is_null());
    environment.request("DELETE", "").send().expect(200);
    wait_until("its volume to go", || berm.volumes(1, "live").is_empty());
    berm.stop_worker(1);
}
