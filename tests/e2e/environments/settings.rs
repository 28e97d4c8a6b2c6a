//! Variables, the default user, the lifetime, and files outside the working folder.

use berm_harness::{Setup, bash, column, text, wait_until};
use serde_json::json;

use super::start;

#[test]
fn variables_and_the_user_hold_for_runs_processes_terminals_and_forks() {
    let berm = Setup::containers().start();
    let environment = berm.environment_with(
        json!({ "name": "x", "env": { "A": "a", "B": "b" }, "user": "editor", "ttlSeconds": 9999 }),
    );
    let report = "echo $A$B $(id -un) $HOME";
    assert_eq!(environment.sh(&format!("touch mine; {report}")), "ab editor /home/editor");
    assert_eq!(
        environment.spawn(json!({ "command": report })).output("follow=true"),
        "ab editor /home/editor\n"
    );
    environment
        .terminal(&format!("command={}", berm_harness::encode(report)))
        .unwrap()
        .await_output("ab editor");
    let run = |body| environment.settled(&environment.submit(body));
    assert_eq!(
        run(json!({ "command": report, "env": { "B": "own" }, "user": "0" }))["output"],
        "aown root /root\n"
    );

    // A user has its groups, and set-id programs such as `sudo` work.
    let prepare = "usermod -aG staff editor; install -m 4755 /usr/bin/id /usr/local/bin/as-root";
    assert_eq!(run(json!({ "command": prepare, "user": "root" }))["exitCode"], 0);
    assert_eq!(environment.sh("id -Gn; as-root -un"), "editor staff\nroot");
    assert_eq!(run(json!({ "command": "cat", "stdin": "é\nno end" }))["output"], "é\nno end");
    assert_eq!(berm.database.sql("SELECT count(stdin) FROM runs"), ["0"]);
    assert!(text(&run(json!({ "command": "true", "user": "ghost" }))["error"]["message"]).contains("ghost"));

    let child = environment.fork();
    assert_eq!(child.sh(report), "ab editor /home/editor");
    assert_eq!(child.read()["expiresAt"], json!(null));
    let change = |body| child.request("PATCH", "").json(&body).send().data(200);
    assert_eq!(change(json!({ "env": { "A": "new" } }))["user"], "editor");
    assert_eq!(change(json!({ "user": null }))["env"], json!({ "A": "new" }));
    assert_eq!(child.sh(report), "new root /root");

    // The harness can write its Session's folder, whichever user it runs as.
    environment
        .request("PATCH", "")
        .json(&json!({ "harness": { "command": "tee $BERM_SESSION_DIR/log" } }))
        .send();
    assert_eq!(run(json!({ "prompt": "hello" }))["exitCode"], 0);

    let unknown = berm.environment_with(json!({ "name": "y", "user": "ghost" }));
    wait_until("the failure", || unknown.read()["status"] == "error");
    assert!(text(&unknown.read()["platform"]["initialCheckpointError"]).contains("ghost"));
}

#[test]
fn an_environment_is_deleted_at_the_end_of_its_lifetime_unless_that_is_changed() {
    let (berm, kept) = start();
    let set_lifetime = |seconds| kept.request("PATCH", "").json(&json!({ "ttlSeconds": seconds })).send();
    set_lifetime(json!(0)).error(400, "invalid_request");
    assert!(set_lifetime(json!(4)).data(200)["expiresAt"].is_string());
    assert_eq!(set_lifetime(json!(null)).data(200)["expiresAt"], json!(null));

    let brief = berm.environment_with(json!({ "name": "brief", "ttlSeconds": 5 }));
    let run = brief.submit(json!({ "command": "sleep 1000" }));
    assert_eq!(berm.job_ended(text(&run["jobId"]))["status"], "cancelled");
    brief.get("").error(404, "not_found");
    assert_eq!(kept.sh("echo here"), "here");
}

#[test]
fn absolute_paths_reach_the_whole_volume_and_cannot_break_the_system() {
    let (berm, environment) = start();
    let put = |path: &str| {
        environment.request("PUT", &format!("/files/{path}")).json(&json!({ "content": "x" })).send()
    };
    assert_eq!(put("tmp/a?absolute=true").data(200)["path"], "/tmp/a");
    put("%2Fhome/editor/new/b?absolute=true").data(200);
    assert_eq!(environment.sh("cat /tmp/a; stat -c ' %U' /home/editor/new/b"), "x editor");
    assert_eq!(environment.get("/files//tmp/a?absolute=true").data(200)["content"], "x");
    environment.get("/files/tmp/a").error(404, "not_found");
    let listed = environment.get("/files?absolute=true&path=/home&glob=/home/*/new/*").data(200);
    assert_eq!(column(&listed, "path"), ["/home/editor/new/b"]);
    assert_eq!(
        column(&environment.get("/files?absolute=true&glob=**/authority.pem").data(200), "path").len(),
        0
    );
    environment.request("DELETE", "/files/tmp/a?absolute=true").send().data(200);

    environment.sh("ln -s /run/berm/mcp.json /leak");
    for path in ["proc/1/environ", "run/berm/mcp.json", "leak", "dev/null", "etc/../run/x"] {
        environment
            .get(&format!("/files/{}?absolute=true", berm_harness::encode(path)))
            .error(400, "invalid_path");
    }
    berm.app().get("/files/etc/passwd?absolute=true").error(400, "invalid_request");

    let folder = tempfile::tempdir().unwrap();
    bash(
        &folder,
        "mkdir -m 700 tmp bin run; touch {tmp,bin,run}/tool; for name in tmp bin run; do tar cf $name.tar $name; done",
    );
    let import = |name: &str, query: &str| {
        let archive = std::fs::read(folder.path().join(name)).unwrap();
        environment
            .request("PUT", &format!("/archive?absolute=true{query}"))
            .body("application/x-tar", archive)
            .send()
    };
    import("tmp.tar", "&replace=true").error(400, "invalid_request");
    import("bin.tar", "").error(400, "invalid_archive");
    import("run.tar", "").error(400, "invalid_archive");
    import("tmp.tar", "").data(200);
    assert_eq!(environment.sh("stat -c %a /tmp; readlink /bin"), "1777\nusr/bin");
    std::fs::write(folder.path().join("export"), environment.get("/archive?absolute=true&path=/tmp").bytes)
        .unwrap();
    assert_eq!(bash(&folder, "tar tf export | xargs"), "tmp/ tmp/tool");
}
