use serde_json::json;

use super::setup;

#[test]
fn files_and_git_are_served_and_restored() {
    let berm = setup().start();
    let app = berm.app();
    let content = "a line\n".repeat(100_000);
    app.write("d/f", content.as_bytes()).send().expect(200);
    assert_eq!(app.list("content=A+LINE&path=d"), ["d/f"]);
    assert_eq!(app.git("status"), "?? d/f\n");
    let commit = app.commit("Add");
    let archive = app.get("/archive").bytes;
    app.request("DELETE", "/files/d/f").send().expect(200);
    app.restore(&commit);
    assert_eq!(app.bytes("d/f"), content.as_bytes());
    let imported = app.request("PUT", "/archive").body("application/zstd", archive).send().expect(200);
    assert_eq!(imported["files"], 1);
}

#[test]
fn a_rollback_brings_files_back_and_a_fork_has_no_trace_of_a_session() {
    let berm = setup().start();
    let body = json!({ "name": "x", "resources": { "diskMiB": 64, "memoryMiB": 512 }, "harness": { "command": "cat >$BERM_SESSION_DIR/h; echo 1 >f" } });
    let environment = berm.environment_with(body);
    let queued = environment.submit(json!({ "prompt": "said-in-private" }));
    let run = environment.settled(&queued);
    environment.sh("echo 2 >f");
    environment
        .post("/rollbacks", json!({ "snapshotId": run["checkpoint"]["snapshotId"] }))
        .send()
        .expect(200);
    // Root in a MicroVM can read the volume's device.
    let search = "cat f; grep -rlas 'said-in-privat[e]' /run/berm/state /dev/vdb | wc -l";
    assert_eq!(environment.fork().sh(search), "1\n0");
    assert_ne!(environment.sh(search), "1\n0");
}
