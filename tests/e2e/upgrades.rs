//! What a release has stored opens whole, and a migration disturbs no running process.

use std::fs;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use berm_harness::{
    App, Client, Cluster, Environment, Setup, bash, column, output_of, source, text, wait_until,
};
use serde_json::{Value, json};

use crate::cli::User;

/// Fields that tell of the present, or of the default image that the recording leaves out.
const CHANGING_FIELDS: [&str; 2] = ["runtime", "digest"];

/// Requires that `new` has each value of `old`. Today's answers may have more fields.
#[track_caller]
fn require_within(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(fields), Value::Object(_)) => {
            for (name, value) in fields.iter().filter(|(name, _)| !CHANGING_FIELDS.contains(&name.as_str())) {
                require_within(value, &new[name], &format!("{place}.{name}"));
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (old_item, new_item) in old.iter().zip(new) {
                require_within(old_item, new_item, place);
            }
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

/// Reads and retries get what they got from the release.
fn require_same_answers(berm: &Cluster, release: &Path, is_wanted: impl Fn(&Value) -> bool) {
    for line in fs::read_to_string(release.join("answers.jsonl")).unwrap().lines() {
        let recorded: Value = line.parse().unwrap();
        if !is_wanted(&recorded) {
            continue;
        }
        let method = text(&recorded["method"]);
        let path = text(&recorded["path"]);
        let key = text(&recorded["key"]);
        let body = text(&recorded["body"]);
        let mut request = berm.request(method, path);
        // A recorded request with a key is a retry of a write.
        if !key.is_empty() {
            let body: Value = body.parse().unwrap();
            request = request.key(key).json(&body);
        }
        let reply = request.send();
        assert!(reply.status < 300, "{path}: {}", reply.body);
        if recorded["sha256"].is_null() {
            require_within(&recorded["json"], &reply.body, path);
        } else {
            fs::write(berm.folder().join("answer"), reply.bytes).unwrap();
            assert_eq!(bash(berm.folder(), "sha256sum <answer | cut -c1-64"), recorded["sha256"], "{path}");
        }
    }
}

fn environment_named(client: &Client, name: &str) -> Environment {
    let found = client.get(&format!("/v1/environments?name={name}")).data(200);
    let id = column(&found, "id").remove(0);
    Environment { client: client.clone(), path: format!("/v1/environments/{id}"), id }
}

#[test]
fn all_that_release_438060e_stored_opens_whole() {
    let release = source("tests/formats/release-438060e");
    let berm = Setup::containers().upgraded_from(release.clone()).start();
    require_same_answers(&berm, &release, |_| true);
    let succeeded = berm.get("/v1/jobs?status=succeeded&limit=100").data(200);
    for job in succeeded.as_array().unwrap() {
        // A Run is deleted with its Environment, as it was in the release.
        let is_deleted_run = job["kind"] == "run"
            && berm.get(&format!("/v1/environments/{}", text(&job["environmentId"]))).status == 404;
        assert_eq!(job["result"].is_object(), !is_deleted_run, "{job}");
        assert!(job["httpStatus"].is_u64(), "{job}");
    }
    assert!(output_of(&mut berm.berm(&["verify"])).ends_with("checkpoints can be restored."));
    assert_eq!(environment_named(&berm, "tiny").get("/files/hello").data(200)["content"], "from the image\n");
    assert_eq!(environment_named(&berm, "child").sh("cat a"), "child\nqueued");

    let work = environment_named(&berm, "work");
    let look = "cat a /etc/b count; readlink link; stat -c %a a; wc -c <text; od -An -tx1 binary";
    assert_eq!(work.sh(look), "one\ntwo\nkept\nonce\na\n750\n102400\n 00 01");
    assert_eq!(work.sh("grep -o tool-key-value $BERM_MCP_CONFIG"), "[secret:TOOL_KEY]");
    let session = work.get("/sessions").data(200)[0]["id"].take();
    let resumed = work.submit(json!({ "prompt": "Act.", "sessionId": session }));
    assert_eq!(work.settled(&resumed)["output"], "Plan. Act.");

    // The release kept nothing of a large file to make a patch from.
    let user = User::new(&berm);
    let changed_files =
        user.sh("berm run work 'echo last >>large'; berm env diff work --json | jq -r '.files[].path'");
    assert_eq!(changed_files, "large");
    // The patch turns a local copy of the old file into the file that the Environment now has.
    user.sh("(yes row || true) | head -c 2M >large; berm env diff work | git apply; berm env pull work large - | cmp - large");
    let rolled_back = user.sh("berm env rollback work first; berm run work 'cat a; ls | xargs'");
    assert_eq!(rolled_back, "one\na binary large link");

    let id = column(&berm.get("/api/apps").expect(200)["results"], "id").remove(0);
    let app = App { client: Client::clone(&berm), path: format!("/api/apps/{id}"), id };
    assert_eq!(app.sh("cat price; git fsck; echo sk-of-the-release"), "12\n[secret:API_KEY]");
    let commits = app.get("/commits").expect(200)["results"].take();
    let commits = commits.as_array().unwrap();
    let first_price = commits.iter().find(|commit| commit["message"] == "Set a price").unwrap();
    app.restore(first_price);
    assert_eq!(app.sh("cat price"), "10");

    // In the release's batch, two tasks were done, and the third had run but was not collected.
    user.sh(&format!("cp -r {release:?}/batch {release:?}/tasks .; echo 'tail -1 a | tee result' >>tasks"));
    user.fails("berm batch work tasks --out batch", 1, "3 of 4 tasks exited with 0");
    assert_eq!(user.sh("cat batch/*/output | xargs; git apply batch/3/patch; cat result"), "1 2 3 two\n3");
}

#[test]
fn what_release_438060e_stored_is_sealed_in_the_background_and_its_plain_form_stays_for_the_grace() {
    let release = source("tests/formats/release-438060e");
    let berm = Setup::containers().upgraded_from(release.clone()).start();
    let store = berm.folder().join("store");
    let plain_objects = || {
        let others = "find * -type f ! -name '*.sealed' ! -name store.json ! -path '*/packs/*'";
        bash(&store, &format!("{{ {others}; grep -rl bermpk1 accounts || true; }} | sort"))
    };
    let has_plain_objects = || berm.database.sql("SELECT has_plain_objects FROM installation") == ["t"];
    // The recording is older than the retention of its records, and than the grace period.
    berm.database.sql(
        "UPDATE idempotency_keys SET created_at = now(); UPDATE events SET created_at = now(); UPDATE images SET needed_at = now();
         UPDATE jobs SET finished_at = now() WHERE finished_at IS NOT NULL",
    );
    wait_until("the queued jobs", || {
        berm.database.sql("SELECT 1 FROM jobs WHERE finished_at IS NULL").is_empty()
    });
    let plain_before = plain_objects();
    crate::fleet::collect(&berm);
    assert_eq!(plain_objects(), plain_before);
    assert!(has_plain_objects());

    berm.database.sql("UPDATE objects SET condemned_at = condemned_at - interval '2 days'");
    bash(&store, "find images templates runs -name '*.sealed' -exec touch -d '2 days ago' {} +");
    crate::fleet::collect(&berm);
    assert_eq!(plain_objects(), "");
    assert!(!has_plain_objects());

    assert!(output_of(&mut berm.berm(&["verify"])).ends_with("checkpoints can be restored."));
    require_same_answers(&berm, &release, |recorded| !recorded["sha256"].is_null());
    crate::fleet::clear_cache(&berm, 1);
    assert_eq!(environment_named(&berm, "work").sh("cat a /etc/b"), "one\ntwo\nkept");
}

/// Uses most of the API's statements, so that each connection has them prepared.
fn work_a_round(berm: &Cluster, app: &App, environment: &Environment) {
    app.sh("date +%N >file");
    app.commit("Change");
    app.request("PUT", "/secrets/KEY").json(&json!({ "value": "some value" })).send().expect(200);
    environment.sh("date +%N >file");
    environment.fork().request("DELETE", "").send().expect(200);
    for list in ["", "/commits", "/secrets", "/events", "/logs", "/deployments"] {
        app.get(list).expect(200);
    }
    for list in ["", "/runs", "/checkpoints", "/sessions", "/mcp-servers", "/events", "/usage"] {
        environment.get(list).expect(200);
    }
    for list in ["jobs", "environments", "images", "workers", "tokens", "projects", "queue", "balance"] {
        berm.get(&format!("/v1/{list}")).expect(200);
    }
}

#[test]
fn a_migration_that_adds_columns_disturbs_no_running_process() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let environment = berm.environment();
    let waiting = berm.environment();
    let run = waiting.submit(json!({ "command": "until [ -e go ]; do sleep 0.1; done; echo undisturbed" }));
    wait_until("the Run to start", || berm.job(text(&run["jobId"]))["status"] == "running");
    work_a_round(&berm, &app, &environment);

    let is_migrated = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for table in berm.database.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") {
                berm.database.sql(&format!("ALTER TABLE {table} ADD COLUMN x text"));
            }
            is_migrated.store(true, SeqCst);
        });
        wait_until("the migration", || {
            // The flag is read first, so that the last round runs wholly after the migration.
            let was_migrated = is_migrated.load(SeqCst);
            work_a_round(&berm, &app, &environment);
            was_migrated
        });
    });
    waiting.request("PUT", "/files/go?immediate=true").send().expect(200);
    assert_eq!(waiting.settled(&run)["output"], "undisturbed\n");
    let restarts = berm.database.sql("SELECT kind FROM events WHERE kind IN ('cold_restart', 'state_lost')");
    assert_eq!(restarts, [""; 0]);
}

#[test]
fn a_migration_that_waits_for_a_table_lets_requests_pass_and_ends_once_it_is_free() {
    let berm = Setup::containers().workers(0).start();
    let environment = berm.environment();
    // Undo migration 2, so that `berm migrate` has to alter `runs` again.
    berm.database.sql(
        "ALTER TABLE runs DROP output_parts, DROP output_tail, DROP output_incomplete, DROP patch_error, DROP diff_bytes;
         DELETE FROM _sqlx_migrations WHERE version = 2;
         CREATE TABLE let_go ()",
    );
    // Holds a lock on `runs` until `let_go` has a row, for at most three minutes.
    let hold = "DO $$ BEGIN LOCK runs IN ACCESS SHARE MODE;
        FOR tries IN 1..1800 LOOP EXIT WHEN EXISTS (SELECT FROM let_go); PERFORM pg_sleep(0.1); END LOOP; END $$";
    let count_locks = |is_granted: bool| {
        let select =
            format!("SELECT 1 FROM pg_locks WHERE relation = 'runs'::regclass AND granted = {is_granted}");
        berm.database.sql(&select).len()
    };
    std::thread::scope(|scope| {
        scope.spawn(|| berm.database.sql(hold));
        wait_until("the table to be held", || count_locks(true) > 0);
        let migration = scope.spawn(|| output_of(&mut berm.berm(&["migrate"])));
        wait_until("the migration to wait", || count_locks(false) > 0);
        // This query would hang if the migration kept its place in the lock's queue.
        berm.database.sql("SELECT count(*) FROM runs");
        assert!(!migration.is_finished());
        berm.database.sql("INSERT INTO let_go DEFAULT VALUES");
    });
    environment.get("/runs").expect(200);
    environment.request("DELETE", "").send().expect(200);
}

#[test]
fn no_statement_returns_every_column() {
    // Finds `*` or `table.*` in a list of columns. grep exits with 1 when it finds nothing.
    let stars = r"grep -rnE --include='*.rs' '(SELECT|RETURNING|,) (\w+\.)?\*( FROM|,|.$)' crates/core/src || [ $? = 1 ]";
    assert_eq!(bash(source(""), stars), "");
}

/// Stored memory holds the agent that started its guest, and a later worker must still understand that agent.
#[test]
fn the_agents_messages_change_only_with_the_protocols_version() {
    // Prints each type that is serialized, and the greeting, without comments and spaces.
    let script = r"cat agent/mod.rs agent/processes.rs builds/mod.rs files.rs filesystem.rs |
        sed -n '/^pub const GREETING/p; /^#\[derive(.*Serialize/,/^}/p' | sed 's|//.*||' | tr -d ' \n' | sha256sum";
    assert_eq!(
        &bash(source("crates/protocol/src"), script)[..16],
        "2d6e49e08ea42cfc",
        "The messages have changed. If an agent of the last release would misread them, raise the version in \
         GREETING, and say in the changelog that stored memory is lost. Then put the new hash here."
    );
}
