use std::fs;

use berm_harness::{Environment, column, wait_for, wait_until};
use serde_json::json;

use super::setup;

#[test]
fn an_apps_files_outlive_a_stop_which_commits_them() {
    let berm = setup().start();
    let app = berm.app();
    assert_eq!(app.status(), "stopped");
    app.sh("echo hello >note; echo '*.log' >.gitignore; echo ignored >a.log; echo gone >/tmp/x");
    assert_eq!(app.status(), "running");
    app.stop();
    assert!(berm.guests(1).is_empty());

    let commits = app.get("/commits").expect(200)["results"].take();
    assert_eq!(column(&commits, "created_by"), ["system"; 2]);
    let expected = format!("hello\nignored\n{}", column(&commits, "commit_sha")[0]);
    assert_eq!(app.sh("cat note a.log; git status --short; ls /tmp; git rev-parse HEAD"), expected);
    let created = ["created:request"];
    let start = ["starting:request", "running:request"];
    let stop = ["stopping:request", "stopped:request"];
    assert_eq!(app.events(), [&created[..], &start[..], &stop[..], &start[..]].concat());
}

#[test]
fn a_fork_has_the_whole_root_and_then_goes_its_own_way() {
    let berm = setup().start();
    let source = berm.environment();
    let run = source.run("echo work >file; echo setting >/etc/tool.conf");
    assert_eq!(run["diff"]["files"], json!([{ "path": "file", "change": "added" }]));
    assert_eq!(run["checkpoint"]["status"], "ready");
    assert_eq!(run["revision"], 1);

    let child = source.fork();
    assert_eq!(child.sh("cat file /etc/tool.conf; echo child | tee file >/etc/tool.conf"), "work\nsetting");
    assert_eq!(source.sh("cat file /etc/tool.conf; echo source >file"), "work\nsetting");
    assert_eq!(child.sh("cat file /etc/tool.conf"), "child\nchild");
}

#[test]
fn sandboxes_come_back_whole_from_the_store_alone() {
    let mut berm = setup().start();
    let app = berm.app();
    let environment = berm.environment();
    let fill = "head -c 8M /dev/urandom >data; mkdir -p a/empty; ln -s nowhere a/link; ln data a/twin; chmod 751 data";
    let describe = "find . ~ -name .git -prune -o -printf '%p %y %m %U %n %l\\n' | sort; sha256sum data; stat -c %y data";
    let app_before = app.sh(&format!("{fill}; {describe}"));
    let environment_before = environment.sh(&format!("{fill}; rm /usr/bin/curl; chown 7:8 a; {describe}"));
    app.stop();
    berm.stop_worker(1);
    fs::remove_dir_all(berm.worker_folder(1)).unwrap();

    berm.start_worker(1);
    assert_eq!(app.sh(describe), app_before);
    assert_eq!(environment.sh(describe), environment_before);
    assert_eq!(app.sh("git fsck --strict; git status --short"), "");
    environment.sh("test ! -e /usr/bin/curl");
}

#[test]
fn unsynced_writes_of_a_busy_sandbox_are_checkpointed_by_themselves() {
    let mut berm = setup().set("CHECKPOINT_SECONDS", 1).lease(3).expecting(&["is lost", "lapsed"]).start();
    let app = berm.app();
    let hash = app
        .sh("head -c 8M /dev/urandom >data; sha256sum data; while :; do date +%N >>log; sleep 0.05; done &");
    let checkpoints = || {
        let rows = berm.database.sql("SELECT coalesce(max(seq), 0) FROM checkpoints");
        rows[0].parse::<u32>().unwrap()
    };
    let before = checkpoints();
    wait_until("two more checkpoints", || checkpoints() >= before + 2);
    assert_eq!(berm.database.sql("SELECT kind FROM jobs"), ["command"]);

    berm.kill_worker(1);
    berm.start_worker(2);
    wait_until("the recovery", || app.events().contains(&"state_lost:worker_lost".into()));
    // `grep` prints any line of the log that is not a whole timestamp.
    assert_eq!(app.sh("sha256sum data; grep -vE '^[0-9]{9}$' log; test -s log"), hash);
}

/// Root can make cgroups below its command's, and in a MicroVM can move to any other.
#[test]
fn the_writes_of_a_process_that_has_left_its_cgroup_are_kept() {
    let berm = setup().set("HIBERNATE_SECONDS", 3600).start();
    let own = "/run/berm/cgroup/$(basename $(grep ^0:: /proc/self/cgroup))/below";
    let mut hideouts = vec![own];
    if berm_harness::driver() != "container" {
        hideouts.extend(["/run/berm/cgroup/beside", "/sys/fs/cgroup", "/sys/fs/cgroup/outside"]);
    }
    let environment = berm.environment();
    let lines = |sandbox: &Environment| sandbox.get("/files/log").data(200)["lineCount"].as_u64().unwrap();
    for hideout in hideouts {
        // A background writer moves itself to the cgroup `hideout`, and appends to `log` without end.
        environment.sh(&format!(
            "rm -f log; (cgroup={hideout}; mkdir -p $cgroup; echo $BASHPID >$cgroup/cgroup.procs || exit
                while :; do echo line >>log; sync log; sleep 0.1; done) & until [ -s log ]; do sleep 0.1; done"
        ));
        // The read wakes the sandbox, and the writer goes on writing after the checkpoint.
        lines(&environment);
        environment.post("/checkpoints", json!({})).send().data(201);
        let at_checkpoint = lines(&environment);
        let seen = wait_for("more lines", || Some(lines(&environment)).filter(|seen| *seen > at_checkpoint));
        assert!(lines(&environment.fork()) >= seen, "{hideout}");

        // A pause freezes the writer, so nothing is written after the pause's checkpoint.
        environment.sh("true");
        environment.await_state("paused");
        let query = format!("SELECT unsaved FROM sandboxes WHERE owner_id = '{}'", environment.id);
        assert_eq!(berm.database.sql(&query), ["f"]);
        let at_pause = lines(&environment.fork());
        environment.stop();
        assert_eq!(lines(&environment), at_pause, "{hideout}");
    }
}
