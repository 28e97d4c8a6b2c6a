//! Rollbacks, and which checkpoints are kept.

use berm_harness::{Environment, Request, column, text};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::start;

fn roll_back(environment: &Environment, snapshot: &Value) -> Request {
    environment.post("/rollbacks", json!({ "snapshotId": snapshot }))
}

#[test]
fn every_kind_of_file_is_as_it_was_in_a_fork_and_after_a_rollback() {
    let (_berm, environment) = start();
    // Hashes every entry's metadata, shows whether curl exists, and tries the virtual environment.
    let describe = "find . /etc/tool -printf '%p %y %m %U:%G %n %T@ %l\\n' | sort | sha1sum; ls /usr/bin/curl 2>&1; venv/bin/python -c 'import pip; print(1)'";
    let setup = "export PYTHONDONTWRITEBYTECODE=1; python3 -m venv venv; mkdir empty /etc/tool; echo a >f; ln f twin; ln -s nowhere link
        chown 12:34 f; chmod 2751 f; touch -d @1234567890.5 f; rm /usr/bin/curl";
    let run = environment.run(&format!("{setup}; {describe}"));
    assert_eq!(run["exitCode"], 0, "{run}");
    assert_eq!(environment.fork().run(describe)["output"], run["output"]);
    environment.sh("rm -r ./* /etc/tool; touch /usr/bin/curl");
    roll_back(&environment, &run["checkpoint"]["snapshotId"]).send().expect(200);
    assert_eq!(environment.run(describe)["output"], run["output"]);
}

#[test]
fn a_rollback_saves_the_present_ends_processes_and_keeps_later_checkpoints() {
    let (berm, environment) = start();
    let checkpoint_with = |number: &str| {
        let run = environment.run(&format!("echo {number} >f; sleep 900 &"));
        run["checkpoint"]["snapshotId"].clone()
    };
    let first = checkpoint_with("1");
    let second = checkpoint_with("2");
    let child = environment.fork();
    environment.request("PUT", "/files/f").json(&json!({ "content": "present" })).send().expect(200);

    let fenced = |revision| {
        environment.post("/rollbacks", json!({ "snapshotId": first, "expectedRevision": revision }))
    };
    fenced(2).send().error(409, "revision_conflict");
    assert_eq!(fenced(3).send().data(200)["platform"]["workspaceRevision"], 4);
    let present = environment.get("/checkpoints?limit=1").data(200)[0].take();
    assert_eq!(text(&present["kind"]), "rollback");
    assert_eq!(present["revision"], 3);
    assert_eq!(environment.sh("cat f; pgrep sleep; true"), "1");
    assert_eq!(child.sh("cat f"), "2");
    for (snapshot, content) in [(&second, "2"), (&present["id"], "present")] {
        roll_back(&environment, snapshot).send().expect(200);
        assert_eq!(environment.sh("cat f"), content);
    }

    // The fence is checked when the rollback's turn comes.
    let revision = environment.read()["platform"]["workspaceRevision"].as_i64().unwrap();
    environment.submit(json!({ "command": "exec sleep 100" }));
    let sleep = berm.await_sleep();
    let late = fenced(revision).queue();
    environment.post("/forks", json!({ "name": "x" })).fresh_key().send().error(409, "environment_busy");
    sleep.signal(Signal::TERM);
    assert_eq!(berm.job_ended(&late)["error"]["code"], "revision_conflict");
    roll_back(&child, &first).send().error(404, "not_found");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn thirty_rollbacks_to_one_checkpoint_end_well_with_a_worker_killed_in_one() {
    let (mut berm, environment) = start();
    let run = environment.run("head -c 4M /dev/urandom >data; sha1sum data");
    for round in 0..30 {
        assert_eq!(environment.run("sha1sum data; head -c 1M /dev/urandom >>data")["output"], run["output"]);
        environment.request("PUT", "/files/unsaved").send().expect(200);
        let job = roll_back(&environment, &run["checkpoint"]["snapshotId"]).queue();
        if round == 15 {
            berm.kill_worker(1);
            berm.start_worker(1);
        }
        assert_eq!(berm.job_ended(&job)["status"], "succeeded");
    }
    assert_eq!(environment.sh("ls"), "data");
}

#[test]
fn the_initial_the_named_the_current_and_the_newest_hundred_are_kept() {
    let (berm, environment) = start();
    let old = environment.run("echo old >f")["checkpoint"]["snapshotId"].take();
    let checkpoint = |body| environment.post("/checkpoints", body).send().data(201)["id"].take();
    let named = checkpoint(json!({ "name": "keep" }));
    for _ in 0..3 {
        environment.request("PUT", "/files/g").send().expect(200);
        environment.stop();
    }
    let mut unnamed = Vec::new();
    for _ in 0..101 {
        unnamed.push(checkpoint(json!({})));
    }
    let kinds = berm.database.sql("SELECT kind || count(*) FROM checkpoints GROUP BY kind ORDER BY kind");
    assert_eq!(kinds, ["auto1", "initial1", "manual101"]);
    roll_back(&environment, &old).send().error(404, "not_found");

    let delete = |id: &Value| environment.request("DELETE", &format!("/checkpoints/{}", text(id))).send();
    delete(&unnamed[0]).error(404, "not_found");
    delete(&unnamed[100]).error(409, "in_use");
    let initial = environment.read()["platform"]["initialCheckpointSnapshotId"].take();
    delete(&initial).error(409, "in_use");
    let child = environment.fork_with(json!({ "name": "x", "snapshotId": named }));
    assert_eq!(delete(&named).data(200), json!({ "id": named, "deleted": true }));
    assert_eq!(child.sh("cat *"), "old");
    assert_eq!(column(&child.get("/checkpoints").data(200), "kind"), ["run", "initial"]);
}
