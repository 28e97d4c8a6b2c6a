//! Commands, prompts, Sessions and patches.

use std::fs;

use berm_harness::{bash, column, text};
use serde_json::json;

use super::start;

#[test]
fn a_run_takes_variables_a_folder_and_a_timeout() {
    let (_berm, environment) = start();
    let run = |body| environment.settled(&environment.submit(body));
    let echoed = run(json!({ "command": "echo \"$A\"; pwd", "env": { "A": "$(x) 'y'" }, "cwd": "/etc" }));
    assert_eq!(echoed["output"], "$(x) 'y'\n/etc\n");
    let lost = run(json!({ "command": "true", "cwd": "absent" }));
    assert_eq!(text(&lost["status"]), "failed");
    assert_eq!(text(&lost["error"]["code"]), "exec_failed");
    let late = run(json!({ "command": "touch begun; sleep 100", "timeoutSeconds": 3 }));
    assert_eq!(text(&late["status"]), "timed_out");
    assert_eq!(text(&late["checkpoint"]["status"]), "ready");
    assert_eq!(late["revision"], 3);
    assert_eq!(column(&late["diff"]["files"], "path"), ["begun"]);
    assert_eq!(environment.get("/runs?limit=1").data(200), json!([late]));

    for body in [
        json!({}),
        json!({ "command": "a", "prompt": "b" }),
        json!({ "prompt": "no harness" }),
        json!({ "command": "a", "timeoutSeconds": 86_401 }),
        json!({ "command": "a", "env": { "A=B": "" } }),
    ] {
        environment.post("/runs", body).fresh_key().send().error(400, "invalid_request");
    }
}

#[test]
fn a_prompt_goes_to_the_harness_whose_history_is_its_sessions_alone() {
    let (berm, environment) = start();
    // The harness appends each prompt to the Session's log, and prints the end of the log.
    let harness = json!({ "command": "cat >>$BERM_SESSION_DIR/log; tail -c 20 $BERM_SESSION_DIR/log" });
    let change = |body| environment.request("PATCH", "").json(&body).send().data(200);
    change(json!({ "harness": harness }));
    assert_eq!(change(json!({ "name": "renamed" }))["harness"], harness);
    let ask = |prompt: &str, session: &serde_json::Value| {
        environment.settled(&environment.submit(json!({ "prompt": prompt, "sessionId": session })))
    };

    let first = ask("a $(b);", &json!(null));
    assert_eq!(first["diff"]["files"], json!([]));
    environment.stop();
    assert_eq!(ask("c", &first["sessionId"])["output"], "a $(b);c");
    let named = environment.post("/sessions", json!({ "name": "second" })).send().data(201);
    let long_prompt = "é".repeat(900_000) + "end";
    assert_eq!(ask(&long_prompt, &named["id"])["exitCode"], 0);
    assert_eq!(
        column(&environment.get("/sessions").data(200), "id"),
        [text(&named["id"]), text(&first["sessionId"])]
    );

    environment
        .post("/rollbacks", json!({ "snapshotId": first["checkpoint"]["snapshotId"] }))
        .send()
        .expect(200);
    assert_eq!(ask("d", &first["sessionId"])["output"], "a $(b);d");
    berm.environment()
        .post("/runs", json!({ "command": "true", "sessionId": named["id"] }))
        .fresh_key()
        .send()
        .error(404, "not_found");
    assert!(change(json!({ "harness": null }))["harness"].is_null());
}

#[test]
fn secret_variables_reach_the_run_and_nothing_else() {
    let (berm, environment) = start();
    let value = "tok-77c1d09be3";
    // This Run keeps the Run with the secret in the queue while the database is searched.
    let ahead = environment.submit(json!({ "command": "until [ -e go ]; do sleep 0.05; done" }));
    // Prints the secret's length, the secret in two pieces, and then 20,000 copies.
    let script = "printf %s ${#KEY}:${KEY::5}; sleep 0.2; echo ${KEY:5}; yes $KEY | head -20000";
    let run = environment.submit(json!({ "command": script, "secretEnv": { "KEY": value } }));
    berm.require_nowhere_in_rows(value);
    environment.request("PUT", "/files/go?immediate=true").send().expect(200);
    environment.settled(&ahead);

    assert!(text(&environment.settled(&run)["output"]).starts_with("14:[secret:KEY]\n[secret:KEY]\n"));
    let output = berm.get(&format!("/v1/runs/{}/output", text(&run["id"]))).bytes;
    assert_eq!(output.len(), 3 + 20_001 * "[secret:KEY]\n".len());
    assert_eq!(environment.sh("echo ${KEY-unset}"), "unset");
    berm.require_nowhere(value);

    // The secret `W` is the word "mode", which a patch's headers also use. The patch must still apply.
    let script = r"echo $KEY >$KEY; printf '\0%s' $KEY >binary";
    let queued = environment.submit(json!({ "command": script, "secretEnv": { "KEY": value, "W": "mode" } }));
    let run = environment.settled(&queued);
    assert_eq!(column(&run["diff"]["files"], "path"), ["binary", "[secret:KEY]"]);
    let folder = tempfile::tempdir().unwrap();
    let patch = berm.get(&format!("/v1/runs/{}/diff", text(&run["id"]))).bytes;
    fs::write(folder.path().join("patch"), patch).unwrap();
    assert_eq!(bash(&folder, "git apply patch; cat ?secret* binary"), "[secret:KEY]\n\0[secret:KEY]");
}

#[test]
fn git_applies_a_runs_patch_also_in_a_fork() {
    let (berm, source) = start();
    let folder = tempfile::tempdir().unwrap();
    let setup =
        r"seq 50 >text; printf 'a\0b' >binary; touch gone mode; ln -s text link; echo '*.log' >.gitignore";
    let change = r"sed -i 's/^2$/two/;$d' text; printf 'no end' >>text; printf '\0c' >>binary; rm gone; chmod +x mode; ln -sf mode link
        mkdir -p 'd é'; seq 100000 >'d é/new file'; head -c 2M /dev/zero >large";
    source.sh(setup);
    let environment = source.fork();
    let run = environment.run(&format!("{change}; touch a.log"));
    assert_eq!(
        column(&run["diff"]["files"], "path"),
        ["binary", "d é/new file", "gone", "large", "link", "mode", "text"]
    );

    let patch = format!("/v1/runs/{}/diff", text(&run["id"]));
    fs::write(folder.path().join("patch"), berm.get(&patch).bytes).unwrap();
    // `ours` gets the patch and `theirs` runs the script. Both folders must end up the same.
    let compare = format!(
        "mkdir ours theirs; (cd ours; {setup}; git apply ../patch); (cd theirs; {setup}; {change}); git diff --no-index ours theirs"
    );
    assert_eq!(bash(&folder, &compare), "");

    let unfinished = environment.submit(json!({ "command": "sleep 100" }));
    berm.get(&format!("/v1/runs/{}/diff", text(&unfinished["id"]))).error(409, "run_unfinished");
    environment.request("DELETE", "").send().data(200);
    berm.get(&patch).error(404, "not_found");
    berm_harness::wait_until("the patch to be deleted", || {
        bash(berm.folder(), "find store/runs -type f").is_empty()
    });
}

#[test]
fn what_still_multiplies_at_the_timeout_is_killed_but_a_steady_background_is_not() {
    let (_berm, environment) = start();
    let run = |command: &str| {
        let job = environment.submit(json!({ "command": command, "timeoutSeconds": 6 }));
        environment.client.job_ended(text(&job["jobId"]))["result"]["status"].take()
    };
    // Starts 300 sleepers, moves to the background, and then adds a process every 10 ms.
    let slow_bomb = "perl -e 'fork or sleep for 1..300; fork and exit; while (select($x, $x, $x, 0.01), 1) { fork or sleep }'";
    assert_eq!(run(slow_bomb), "timed_out");
    // Moves to the background, starts 990 sleepers, and stops multiplying.
    assert_eq!(run("perl -e 'fork and exit; fork or sleep for 1..990'"), "completed");
    berm_harness::wait_until("all to be there", || environment.sh("pgrep -cx perl") == "990");
}
