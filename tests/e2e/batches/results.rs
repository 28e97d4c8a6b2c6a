//! What a task gets, and what it leaves.

use berm_harness::{Internet, Setup, bash, column, text};
use serde_json::json;

use super::{Batch, commands, environment_count};
use crate::network::{MATERIAL, add_credential, start_with};

#[test]
fn a_check_grades_each_task_outside_its_patch_and_all_results_outlive_the_forks() {
    let berm = Setup::containers().start();
    let base = berm.environment();
    let other_base = berm.environment();
    base.sh("echo out >.gitignore; echo 0 >answer");
    other_base.sh("echo 42 >answer");
    let recipe = json!({
        "env": { "WANTED": "42" },
        "check": "mkdir -p out; printf '\\0\\377' >out/graded; echo junk >out/a.tmp; touch by-check
            echo checking $BERM_TASK_ID; [ $(cat answer) = $WANTED ]",
        "collect": ["out"],
        "exclude": ["*.tmp"],
    });
    let tasks = json!([
        { "id": "right", "command": "echo 42 >answer\necho $KEY | tee b.tmp" },
        { "id": "wrong", "command": "echo 42 >answer", "env": { "WANTED": "7" } },
        { "id": "crashed", "command": "echo 42 >answer; exit 3" },
        { "id": "slow", "command": "sleep 600", "timeoutSeconds": 5 },
        { "id": "elsewhere", "command": "true", "base": other_base.id },
    ]);
    let options = json!({ "secretEnv": { "KEY": "hush-51c7e2" } });
    let batch = Batch::create(&berm, &base, json!({ "recipe": recipe, "options": options, "tasks": tasks }));
    base.sh("echo later >answer");
    assert_eq!(batch.finish(), "passed failed failed failed passed");
    assert_eq!(environment_count(&berm), 2);

    let codes = |number| json!([batch.task(number)["exitCode"], batch.task(number)["checkExitCode"]]);
    assert_eq!([1, 2, 3, 4].map(codes), [json!([0, 0]), json!([0, 1]), json!([3, 0]), json!([null, 1])]);
    assert_eq!(batch.output(1), "[secret:KEY]\n");
    assert_eq!(batch.text_of(2, "checkRunId", "output"), "checking wrong\n");
    let patch = batch.text_of(1, "runId", "diff");
    assert!(patch.ends_with("-0\n+42\n") && patch.matches("diff --git").count() == 1, "{patch}");

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("archive"), batch.get("/tasks/1/files").bytes).unwrap();
    let unpack = "tar -xf archive; find out -type f; od -An -tx1 out/graded";
    assert_eq!(bash(&folder, unpack), "out/graded\n 00 ff");
    assert_eq!(batch.task(1)["collectedFiles"], 1);
    assert_eq!(column(&batch.get("/tasks?status=passed").data(200), "id"), ["right", "elsewhere"]);
    berm.require_nowhere_in_rows("hush-51c7e2");
}

#[test]
fn a_kept_fork_has_its_tasks_files_and_outlives_the_batch_whose_checkpoints_and_results_go() {
    let berm = Setup::containers().start();
    let base = berm.environment();
    let body = json!({ "options": { "keep": true }, "tasks": commands(&["echo mine >file"]) });
    let batch = Batch::create(&berm, &base, body);
    assert_eq!(batch.finish(), "passed");
    batch.send("PATCH", "", json!({ "keep": false })).data(200);
    batch.send("POST", "/tasks", json!({ "tasks": commands(&["echo added"]) })).data(200);
    assert_eq!(batch.finish(), "passed passed");
    let [kept, deleted] = [batch.task(1), batch.task(2)];
    let checkpoint = text(&batch.get("").data(200)["snapshotId"]).to_owned();
    let is_listed = || column(&base.get("/checkpoints").data(200), "id").contains(&checkpoint);
    assert!(is_listed());

    berm.request("DELETE", &batch.path).send().data(200);
    batch.get("").error(404, "not_found");
    assert!(!is_listed());
    berm.get(&format!("/v1/runs/{}", text(&deleted["runId"]))).error(404, "not_found");
    let file = berm.get(&format!("/v1/environments/{}/files/file", text(&kept["environmentId"])));
    assert_eq!(file.data(200)["content"], "mine\n");
}

#[test]
fn a_fork_has_its_bases_credentials_only_if_they_are_lent_and_only_while_its_task_runs() {
    let internet = Internet::start();
    let (berm, base) = start_with(&internet, Setup::containers());
    add_credential(&base, &["a.test"]);
    let ask = "curl -so /dev/null -w '%{http_code}' https://a.test/guarded";
    let run = |options| {
        let batch = Batch::create(&berm, &base, json!({ "options": options, "tasks": commands(&[ask]) }));
        batch.finish();
        batch
    };
    assert_eq!(run(json!({})).output(1), "401");
    let lending = run(json!({ "lendCredentials": true, "keep": true }));
    assert_eq!(lending.output(1), "200");

    let runs = format!("/v1/environments/{}/runs", text(&lending.task(1)["environmentId"]));
    let later = berm.post(&runs, json!({ "command": ask })).fresh_key().send().data(202);
    assert_eq!(base.settled(&later)["output"], "401");
    berm.require_nowhere(MATERIAL);
}
