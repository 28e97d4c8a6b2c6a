//! Which worker gets a sandbox, and who goes first when all are full.

use berm_harness::{App, Client, Setup, text, wait_until};
use serde_json::{Value, json};

/// Runs a command, and returns the id of the worker that ran the command.
fn worker_of(app: &App) -> Value {
    let job = app.command("true").queue();
    app.client.job_ended(&job)["workerId"].take()
}

/// Waits for a job to succeed, and returns its end time. These times sort as text.
fn finished_at(client: &Client, job: &str) -> String {
    let job = client.job_ended(job);
    assert_eq!(job["status"], "succeeded", "{job}");
    text(&job["finishedAt"]).into()
}

#[test]
fn a_sandbox_goes_where_memory_and_cpus_are_free_unless_another_worker_has_its_data() {
    let berm = Setup::containers().set("CAPACITY_MIB", 16_384).workers(2).start();
    let apps = [berm.app(), berm.app()];
    assert_ne!(worker_of(&apps[0]), worker_of(&apps[1]));

    // A fork goes to the worker that has its source's data.
    let source = berm.environment();
    let source_run = source.run("touch f");
    let child_run = source.fork().run("test -e f");
    let child_job = berm.job(text(&child_run["jobId"]));
    let source_job = berm.job(text(&source_run["jobId"]));
    assert_eq!(child_job["workerId"], source_job["workerId"]);

    // A new sandbox avoids the worker whose CPUs are taken.
    let hungry = berm.environment_with(json!({ "name": "x", "resources": { "cpus": 32, "memoryMiB": 128 } }));
    let busy = hungry.post("/start", json!({})).send().data(200)["runtime"]["workerId"].take();
    let cpus = std::thread::available_parallelism().unwrap().get();
    let used = berm.get(&format!("/v1/workers/{}", text(&busy))).data(200);
    assert!(used["used"]["cpus"].as_u64() > Some(32) && used["capacity"]["cpus"] == cpus, "{used}");
    assert_ne!(worker_of(&berm.app()), busy);
}

#[test]
fn a_worker_without_spare_disk_gets_nothing_and_a_new_one_takes_what_waits() {
    let mut berm = Setup::containers().set("DISK_RESERVE_MIB", 1u64 << 40).start();
    let app = berm.app();
    let message = app.command("true").send().error(503, "execution_unavailable");
    assert!(message.contains("disks are full"));
    let job = app.command("true").queue();
    assert_eq!(berm.get(&format!("/v1/jobs/{job}?wait=1")).data(200)["status"], "queued");
    berm.set("DISK_RESERVE_MIB", 0);
    berm.start_worker(2);
    assert_eq!(berm.job_ended(&job)["workerId"], berm.worker_id(2));
}

#[test]
fn one_accounts_backlog_of_sandboxes_does_not_starve_another() {
    let mut berm = Setup::containers().set("CAPACITY_MIB", 2048).workers(0).start();
    // Queues a command and then a stop on a new App, and returns the command's job.
    let queue_on_new_app = |client: &Client| {
        let app = client.app();
        let command = app.command("true").queue();
        app.post("/stop", json!({})).queue();
        command
    };
    let mut backlog = Vec::new();
    for _ in 0..4 {
        backlog.push(queue_on_new_app(&berm));
    }
    let other = berm.stranger();
    let latecomer = queue_on_new_app(&other);
    berm.start_worker(1);
    assert!(finished_at(&other, &latecomer) < finished_at(&berm, &backlog[1]));
}

#[test]
fn a_sandbox_that_is_never_idle_gives_another_account_its_turn() {
    let berm = Setup::containers().set("CAPACITY_MIB", 2048).set("TURN_SECONDS", 1).start();
    let busy = berm.app();
    let other = berm.stranger();
    busy.sh("true");
    // Each command takes half a second, until the file `hurry` exists.
    let mut jobs = Vec::new();
    for n in 0..100 {
        jobs.push(busy.command(&format!("echo {n} >>order; [ -e hurry ] || sleep 0.5")).queue());
    }
    let other_job = other.app().command("true").queue();
    let served = finished_at(&other, &other_job);
    busy.request("PUT", "/files/hurry?immediate=true").send().expect(200);
    assert!(served < finished_at(&berm, &jobs[99]));
    assert!(busy.events().contains(&"stopped:turn".into()));
    busy.sh("seq 0 99 | diff - order");
}

#[test]
fn the_cache_keeps_to_its_limit_and_what_it_drops_comes_from_the_store() {
    let berm = Setup::containers().set("CACHE_MIB", 24).start();
    let environment = berm.environment();
    let mut runs = Vec::new();
    for _ in 0..5 {
        runs.push(environment.run("head -c 8M /dev/urandom >data; sha1sum data"));
    }
    wait_until("the cache to shrink", || (1..=2).contains(&berm.volumes(1, "cached").len()));
    let child =
        environment.fork_with(json!({ "name": "x", "snapshotId": runs[0]["checkpoint"]["snapshotId"] }));
    assert_eq!(child.run("sha1sum data")["output"], runs[0]["output"]);
}

#[test]
fn a_sandbox_that_keeps_crashing_backs_off_and_shows_why() {
    let berm = Setup::containers().expecting(&["restarting the sandbox"]).start();
    let app = berm.app();
    app.sh("echo kept >f; sync");
    let starts = || app.events().iter().filter(|event| event.starts_with("running:")).count();
    for crash in 1..=3 {
        wait_until("the guest", || starts() == crash);
        berm.guests(1)[0].signal(rustix::process::Signal::KILL);
    }
    app.await_status("failed");
    let message = app.command("true").send().error(503, "start_failed");
    assert!(message.contains("crashed 3 times"));
    let error = app.get("").expect(200)["sandbox_error"].take();
    assert!(text(&error["message"]).contains("guest ended"), "{error}");
    assert!(text(&error["retry_at"]) > text(&error["at"]), "{error}");
    app.post("/start", json!({})).send().expect(200);
    assert_eq!(app.sh("cat f"), "kept");
}
