//! Order, waiting, cancelling and the limits of the queue.

use berm_harness::{Client, Pid, Reply, Setup, column, in_parallel, text, wait_until};
use serde_json::json;

fn cancel(berm: &Client, job: &str) -> Reply {
    berm.post(&format!("/v1/jobs/{job}/cancel"), json!({})).send()
}

#[test]
fn a_sandboxs_jobs_run_one_at_a_time_as_accepted() {
    let mut berm = Setup::containers().start();
    let apis = [berm.start_api("second"), berm.clone()];
    let app = berm.app();
    for number in 0..30 {
        // If two commands overlap, `mkdir lock` fails and a number is missing from `order`.
        let script = format!("mkdir lock && sleep 0.0$((RANDOM % 4)) && echo {number} >>order; rmdir lock");
        let body = json!({ "command": script });
        apis[number % 2].post(&format!("{}/commands", app.path), body).queue();
        if number % 10 == 5 {
            app.post("/stop", json!({})).queue();
        }
    }
    assert_eq!(app.sh("seq 0 29 | diff - order"), "");
}

#[test]
fn sandboxes_do_not_wait_for_each_other() {
    let berm = Setup::containers().start();
    let slow = berm.app().command("sleep 100").queue();
    assert_eq!(berm.app().sh("echo quick"), "quick");
    assert!(berm.job(&slow)["finishedAt"].is_null());
    assert_eq!(cancel(&berm, &slow).data(200)["status"], "cancelled");
}

#[test]
fn an_async_request_gets_its_job_whose_result_is_the_usual_answer() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let request = || app.command("sleep 1; echo hi; exit 7").key("k");
    let accepted = request().header("Prefer", "wait=5, Respond-Async").send();
    let job = accepted.data(202);
    assert_eq!(accepted.header("location"), format!("/v1/jobs/{}", text(&job["id"])));
    assert_eq!(job["kind"], "command");
    assert_eq!(job["appId"], app.id);
    assert_eq!(job["result"], json!(null));

    let job = berm.get(&format!("{}?wait=60", accepted.header("location"))).data(200);
    assert_eq!(job["status"], "succeeded");
    assert_eq!(job["httpStatus"], 200);
    assert_eq!(job["attempts"], 1);
    assert_eq!(job["workerId"], berm.get("/v1/workers").data(200)[0]["id"]);
    let usual_answer = request().send().expect(200);
    assert_eq!(job["result"], usual_answer);
    assert_eq!(job["result"]["exit_code"], 7);
    let too_long_a_wait = berm.get(&format!("{}?wait=61", accepted.header("location")));
    assert!(too_long_a_wait.error(400, "invalid_request").contains("wait"));
}

#[test]
fn a_wait_that_runs_out_is_504_and_the_work_goes_on() {
    let mut berm = Setup::containers().start();
    berm.set("WAIT_SECONDS", 1);
    let impatient_api = berm.start_api("impatient");
    let app = berm.app();
    let ahead = app.command("sleep 100").queue();
    let command = json!({ "command": "echo late", "timeout_seconds": 5 });
    let late = impatient_api.post(&format!("{}/commands", app.path), command).send();
    late.error(504, "request_timeout");
    cancel(&berm, &ahead).expect(200);
    assert_eq!(berm.ended(late.header("location"))["result"]["output"], "late\n");
}

#[test]
fn a_cancelled_job_that_waited_never_runs() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let ahead = app.command("sleep 100").queue();
    let behind = app.command("touch ran").queue();
    let cancelled = cancel(&berm, &behind).data(200);
    assert_eq!(cancelled["status"], "cancelled");
    assert_eq!(cancelled["attempts"], 0);
    cancel(&berm, &ahead).expect(200);
    assert_eq!(app.sh("ls"), "");

    let done = app.command("true").send();
    assert_eq!(cancel(&berm, done.header("job-id")).data(200)["status"], "succeeded");
}

#[test]
fn a_cancel_is_heard_while_a_commands_end_waits_for_its_processes_to_stop_multiplying() {
    let berm = Setup::containers().start();
    // The shell exits, and leaves 320 sleepers and a loop that keeps starting more.
    let script = "for _ in {1..320}; do sleep 100 & done; while :; do sleep 101 & sleep 0.2; done &";
    let job = berm.app().command(script).queue();
    let is_orphaned_loop = |process: &Pid| {
        let children = process.children();
        children.iter().filter(|child| child.command_line() == "sleep 101 ").count() > 1
    };
    // The loop becomes a child of the guest's first process once the shell has exited.
    let is_waiting = |guest: &Pid| guest.children().iter().any(is_orphaned_loop);
    wait_until("the shell to exit", || berm.guests(1).iter().any(is_waiting));
    cancel(&berm, &job).expect(200);
    assert_eq!(berm.job_ended(&job)["result"]["status"], "cancelled");
}

#[test]
fn a_cancelled_run_still_settles_its_diff_and_checkpoint() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    let run = environment.submit(json!({ "command": "touch begun; exec sleep 100" }));
    berm.await_sleep();
    berm.post(&format!("/v1/runs/{}/cancel", text(&run["id"])), json!({})).send().expect(200);
    let run = environment.settled(&run);
    assert_eq!(run["status"], "cancelled");
    assert_eq!(run["checkpoint"]["status"], "ready");
    assert_eq!(column(&run["diff"]["files"], "path"), ["begun"]);
}

#[test]
fn with_no_worker_async_jobs_and_runs_wait_for_one() {
    let mut berm = Setup::containers().workers(0).start();
    let app = berm.app();
    let environment = berm.environment();
    let job = app.command("echo app").queue();
    let run = environment.submit(json!({ "command": "echo run" }));
    assert_eq!(environment.read()["status"], "updating");
    assert_eq!(berm.get(&format!("/v1/jobs/{job}?wait=1")).data(200)["status"], "queued");
    berm.start_worker(1);
    assert_eq!(berm.job_ended(&job)["result"]["output"], "app\n");
    assert_eq!(environment.settled(&run)["output"], "run\n");
}

#[test]
fn a_job_that_never_starts_fails_by_its_deadline() {
    let berm = Setup::containers().workers(0).set("QUEUE_SECONDS", 1).start();
    let job = berm.job_ended(&berm.app().command("true").queue());
    assert_eq!(job["status"], "failed");
    assert_eq!(job["error"]["code"], "capacity_unavailable");
}

#[test]
fn a_thousand_jobs_may_wait_and_a_delete_ends_them_all() {
    let berm = Setup::containers().workers(0).start();
    let app = berm.app();
    let first = app.command("true").key("first").queue();
    // 999 more jobs fill the queue.
    in_parallel(3, |_| {
        for _ in 0..333 {
            app.command("true").queue();
        }
    });
    let refused = app.command("true").header("Prefer", "respond-async").send();
    refused.error(429, "too_many_jobs");
    assert!(refused.header("retry-after").parse::<u32>().is_ok());
    assert_eq!(app.command("true").key("first").queue(), first);

    assert_eq!(app.request("DELETE", "").send().expect(200), json!({ "id": app.id, "deleted": true }));
    assert_eq!(berm.job(&first)["status"], "cancelled");
}

#[test]
fn jobs_are_listed_by_filter_and_page() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let environment = berm.environment();
    environment.sh("true");
    app.sh("true");
    app.stop();
    let kinds = |query: &str| column(&berm.get(&format!("/v1/jobs?{query}")).data(200), "kind");
    assert_eq!(kinds(&format!("appId={}", app.id)), ["stop", "command"]);
    assert_eq!(kinds(&format!("environmentId={}&kind=run&status=succeeded", environment.id)), ["run"]);
    assert!(kinds("status=failed").is_empty());

    let page = berm.get(&format!("/v1/jobs?appId={}&limit=1", app.id)).expect(200);
    let cursor = text(&page["nextCursor"]);
    let last = berm.get(&format!("/v1/jobs?appId={}&limit=1&cursor={}", app.id, cursor)).expect(200);
    assert_eq!(column(&last["data"], "kind"), ["command"]);
    assert_eq!(last["nextCursor"], json!(null));
}
