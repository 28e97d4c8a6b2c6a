//! `berm batch`.

use berm_harness::{Fate, Setup, source, wait_until};
use rustix::process::Signal;

use super::User;
use super::interruptions::tapped;

#[test]
fn each_task_gets_a_fork_and_leaves_its_status_output_and_patch() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    // Three tasks, which succeed, fail and time out. The file has a byte order mark, CRLF and a blank line.
    user.sh(r"berm env create base --harness 'tr a-z A-Z'; berm run base 'echo 0 >answer'; echo 0 >answer
        printf '\xef\xbb\xbfecho 1 >>answer; xargs <answer\r\n\r\necho 2 >>answer; exit 3\r\nsleep 600' >tasks");
    user.fails("berm batch base tasks --out results --timeout 5", 1, "1 of 3");
    let statuses = r#"jq -r '"\(.status) \(.exitCode) \(.changedFiles)"' results/*/status.json"#;
    assert_eq!(user.sh(statuses), "completed 0 1\ncompleted 3 1\ntimed_out null 0");
    assert_eq!(user.sh("cat results/1/output; git apply results/2/patch; xargs <answer"), "0 1\n0 2");
    assert_eq!(user.sh("berm env list --json | jq length"), "1");

    // The base and the task file both change. Only the new task runs, on the base's original files.
    user.sh("berm run base 'echo later >answer'; cp -a results before; echo 'cat answer' >tasks; echo 'echo 1 >>answer; xargs <answer' >>tasks");
    let rerun = "berm batch base tasks --out results --json | jq -c 'map(.number)'; diff -r {before,results}/1; cat results/4/output";
    assert_eq!(user.sh(rerun), "[1,4]\n0");

    let input = r#"echo '$(no) "script"' | berm batch base - --out input --command 'echo "$TASK"' --keep >/dev/null; cat input/1/output"#;
    assert_eq!(user.sh(input), r#"$(no) "script""#);
    user.sh(&input.replace("--keep", ""));
    assert_eq!(user.sh("berm run $(jq -r . input/1/environment.json) cat answer"), "later");
    assert_eq!(
        user.sh("echo plan | berm batch base - --out prompts --prompt >/dev/null; cat prompts/1/output"),
        "PLAN"
    );
    user.fails("berm batch base tasks --out prompts", 125, "another --command, --prompt");
    user.fails("berm batch base tasks --out results -e A=1", 125, "--env");
    user.fails("berm batch base tasks --out .", 125, "has other files");
    let orphaned = "berm env delete base; echo new >>tasks; berm batch base tasks --out results >&2";
    user.fails(orphaned, 125, "the base cannot be forked");
}

#[test]
fn killed_at_any_request_and_started_again_it_repeats_nothing() {
    const TASKS: usize = 6;
    let berm = Setup::containers().start();
    let (tap, user) = tapped(&berm);
    // The table `seen` records every accepted Run, including the Runs of deleted forks.
    berm.database.sql(
        "CREATE TABLE seen (run text);
         CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO seen VALUES (NEW.id); RETURN NEW; END $$;
         CREATE TRIGGER see AFTER INSERT ON runs FOR EACH ROW EXECUTE FUNCTION see()",
    );
    user.sh(&format!("berm env create base; seq {TASKS} >tasks"));
    let batch = "berm batch base tasks --out results -j 2 --command 'echo $TASK | tee -a log'";
    let mut kills = 0;
    // Each attempt is interrupted one request later than the last, until an attempt finishes.
    for allowed in 3.. {
        let mut process = user.start(batch);
        let mut count = 0;
        let pid = process.pid.clone();
        tap.on_steps(move |_| {
            count += 1;
            if count == allowed {
                pid.signal(if allowed % 3 == 0 { Signal::INT } else { Signal::KILL });
            }
            Fate::Pass
        });
        wait_until("its end", || !process.pid.is_alive());
        if process.end(Signal::KILL).success() {
            break;
        }
        kills += 1;
        assert!(kills < 100, "{}", process.log());
    }
    assert!(kills > 5, "{kills}");
    assert_eq!(user.sh("cat results/*/output | xargs"), "1 2 3 4 5 6");
    assert_eq!(berm.database.sql("SELECT * FROM seen").len(), TASKS);
    assert_eq!(berm.get("/v1/environments").data(200).as_array().unwrap().len(), 1);
}

#[test]
fn no_more_run_at_once_than_were_asked_for_and_a_folder_has_one_batch() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh("berm env create base; seq 5 >tasks");
    let batch = "berm batch base tasks --out results -j 3 --command 'until [ -e go ]; do sleep 0.1; done'";
    let mut process = user.start(batch);
    let running = || berm.get("/v1/jobs?kind=run&status=running").data(200);
    wait_until("three Runs", || running().as_array().unwrap().len() == 3);
    user.fails(batch, 125, "already using");
    assert_eq!(process.end(Signal::INT).code(), Some(130));
    assert_eq!(user.sh("berm env list --json | jq length"), "4");
    let counts =
        "berm batches list --json | jq -r '.[0] | \"\\(.status) \\(.tasks.queued) \\(.tasks.cancelled)\"'";
    assert_eq!(user.sh(counts), "paused 2 0");

    // A CI system ends a job with SIGTERM.
    let mut process = user.start(batch);
    wait_until("the batch to go on", || user.sh(counts) == "running 2 0");
    assert_eq!(process.end(Signal::TERM).code(), Some(130));
    wait_until("the batch's end", || user.sh(counts) == "finished 0 5");
    user.fails(&format!("{batch} --results-only"), 1, "0 of 5");
    assert_eq!(user.sh("grep -c '<error' results/junit.xml; berm env list --json | jq length"), "5\n1");
    assert_eq!(user.sh(counts), "finished 0 5");
}

#[test]
fn a_refused_line_leaves_the_batch_running_and_a_collected_link_cannot_leave_the_results() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    let batch = "berm batch base tasks --jsonl -o results -j1 --collect out";
    user.sh(&format!(
        r#"berm env create base; echo '{{"command": "sleep 600"}}' >tasks; {batch} -d
        echo '{{"id": "b", "prompt": "mkdir out; cd out; touch real; ln -s real near; ln -s /etc/passwd far"}}' >>tasks"#
    ));
    user.fails(batch, 125, "line 2");
    assert_eq!(user.sh("berm batches list --json | jq -r '.[0].status'"), "running");

    user.sh(&format!("sed -i s/prompt/command/ tasks; berm batches cancel $({batch} -d) 1"));
    user.fails(&format!("{batch} --results-only"), 1, "far\" is left out");
    assert_eq!(user.sh("ls results/2/files/out | xargs"), "near real");
}

#[test]
fn a_detached_evaluation_is_collected_later_with_its_checks_files_and_summaries() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh(r#"berm env create base; berm env create other; berm run other 'echo 1 >n'
        printf '\xef\xbb\xbf%s\r\n\r\n' '{"id": "a<&>", "command": "echo $N >n\necho two", "env": {"N": "2"}}' \
            '{"id": 7, "command": "echo -e \"\\\\e\"", "base": "other"}' >tasks"#);
    let batch = "berm batch base tasks --jsonl -o results --check 'cp n seen; echo is $(<n); [ $(<n) = 2 ]' --collect seen";
    let id = user.sh(&format!("{batch} --detach"));
    wait_until("the end", || berm.get(&format!("/v1/batches/{id}?wait=5")).data(200)["status"] == "finished");

    user.fails(batch, 1, "This folder's batch forks the checkpoint");
    assert_eq!(
        user.sh("cd results; cat 1/{output,check-output,files/seen} 2/files/seen | xargs"),
        "two is 2 2 1"
    );
    let summary = r#"jq -r '"\(.id) \(.outcome) \(.check.exitCode) \(.attempt)"' results/summary.jsonl"#;
    assert_eq!(user.sh(summary), "a<&> passed 0 1\n7 failed 1 1");
    let junit = r#"python3 -c 'import xml.etree.ElementTree as xml
for case in xml.parse("results/junit.xml").iter("testcase"): print(case.get("name"), [mark.text.split()[1:] for mark in case])'"#;
    assert_eq!(user.sh(junit), "a<&> []\n7 [['is', '1']]");

    // Resuming a retry does not retry again.
    user.sh(&format!("{batch} --retry-failed --detach"));
    wait_until("the end", || berm.get(&format!("/v1/batches/{id}?wait=5")).data(200)["status"] == "finished");
    user.fails(&format!("{batch} --retry-failed"), 1, "1 of 2");
    assert_eq!(user.sh(summary), "a<&> passed 0 1\n7 failed 1 2");
    user.fails(&format!("rm -r results/1; {batch}"), 1, "1 of 2");
    assert_eq!(user.sh(summary), "a<&> passed 0 2\n7 failed 1 2");

    for (line, cause) in [
        (r#"{"id": "7", "command": "true"}"#, "line 2 repeats the id \"7\" of line 1"),
        (r#"{"command": "true", "base": "nosuch"}"#, "line 2"),
        (r#"{"prompt": "hello"}"#, "line 2"),
    ] {
        let first = r#"{"id": "7", "command": "true"}"#;
        user.fails(
            &format!("printf '%s\\n' '{first}' '{line}' | berm batch base - --jsonl -o $(mktemp -dp .)"),
            125,
            cause,
        );
    }
    assert_eq!(berm.database.sql("SELECT count(*) FROM batch_tasks"), ["2"]);
}

#[test]
fn a_folder_of_version_1_opens() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh(&format!(
        "cp -r {:?} results; echo 'echo hi | tee note' >tasks",
        source("tests/formats/batch-v1")
    ));
    let again = "berm batch base tasks --out results --json | jq -c '.[] | [.number, .exitCode]'";
    assert_eq!(user.sh(again), "[1,0]");
    user.fails(
        &format!("sed -i 's/\"version\": 2/\"version\": 3/' results/batch.json; {again}"),
        125,
        "later version",
    );
}

#[test]
fn an_interrupted_folder_of_version_1_resumes_and_repeats_nothing() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    // Task 1 is done, task 2 has its Run, task 3 has only its fork, and task 4 has nothing.
    user.sh(&format!(
        r#"cp -r {:?} results; mkdir results/{{2,3}}; printf '%s\n' 'echo hi | tee note' 'echo '{{2,3,4}} >tasks
        base=$(berm env create base --json | jq .id); saved=$(berm env checkpoint base saved --json | jq .id)
        jq --rawfile lines tasks ".environmentId = $base | .snapshotId = $saved | .tasks = (\$lines / \"\n\")[:4]" \
            results/batch.json >plan; mv plan results/batch.json
        for task in 2 3; do
            berm env fork base fork-$task --label batch=$(jq -r .id results/batch.json) --label task=$task --json |
                jq .id >results/$task/environment.json
        done
        berm run --detach fork-2 'sleep 2; echo begun earlier'"#,
        source("tests/formats/batch-v1")
    ));
    user.sh("berm batch base tasks --out results");
    assert_eq!(
        user.sh("cat results/*/output | xargs; berm env list --json | jq length"),
        "hi begun earlier 3 4\n1"
    );
}

#[test]
fn a_batch_that_berm_cannot_run_exits_unlike_one_whose_task_failed() {
    let berm = Setup::containers().workers(0).start();
    User::new(&berm).fails("echo true | berm batch nosuch - -o r", 125, "nosuch");
}

#[test]
fn a_task_whose_patch_is_too_long_fails_the_batch_and_keeps_its_fork() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh(
        "berm env create base; printf '%s\\n' 'seq 200000 >big.sql' 'head -c 60M /dev/urandom >noise' >tasks",
    );
    user.fails("berm batch base tasks --out results", 125, "over its limit of 64 MiB");
    user.sh("git apply results/1/patch; seq 200000 | cmp - big.sql; test ! -e results/2/patch");
    assert_eq!(
        user.sh("jq -r '\"\\(.kept) \\(.error.code)\"' results/*/status.json"),
        "false null\ntrue diff_failed"
    );

    let fork = user.sh("jq -r . results/2/environment.json");
    user.fails(&format!("berm env diff {fork}"), 1, "`noise` cannot be in the patch");
    assert_eq!(user.sh(&format!("berm run {fork} 'wc -c <noise'")), (60 << 20).to_string());
    user.fails("berm batch base tasks --out results", 125, "results of 1 of them");
}
