use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use berm_harness::{Cluster, Internet, Setup, text, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::counter::Counter;
use crate::fleet::{clear_cache, collect};
use crate::network::set_policy;

fn setup() -> Setup {
    super::setup().set("HIBERNATE_SECONDS", 1)
}

fn hibernating(berm: &Cluster) -> Counter {
    let counter = Counter::start(berm);
    counter.await_hibernation();
    wait_until("the VMM to end", || berm.guests(1).is_empty());
    counter
}

/// Of the packs that hold only the memory of a hibernation.
fn largest_memory_pack(berm: &Cluster) -> PathBuf {
    let paths = berm.database.sql("SELECT path FROM objects WHERE free_for IS NOT NULL ORDER BY bytes DESC");
    berm.folder().join("store").join(&paths[0])
}

/// The next Run finds the saved files and no process, after one restart whose event has `cause`.
#[track_caller]
fn require_cold_restart(counter: &Counter, count: usize, cause: &str) {
    let environment = &counter.environment;
    // Prints any line of `count` that is out of sequence, and then the number of `sleep` processes.
    assert_eq!(environment.sh("awk '$1 != NR' count; test -s count && pgrep -cx sleep; true"), "0");
    assert_eq!(environment.read()["runtime"]["coldRestarts"], count);
    let events = environment.get("/events?limit=100").data(200);
    let restarts: Vec<_> =
        events.as_array().unwrap().iter().filter(|event| event["kind"] == "cold_restart").collect();
    assert_eq!(restarts.len(), count, "{restarts:?}");
    assert!(text(&restarts[0]["message"]).contains(cause), "{restarts:?}");
}

#[test]
fn a_counter_carries_on_from_the_store_and_the_clock_is_right() {
    let berm = setup().start();
    let counter = hibernating(&berm);
    assert_eq!(counter.environment.read()["runtime"]["state"], "paused");
    counter.environment.fork().sh("test -s count");
    counter.await_hibernation();

    std::thread::sleep(Duration::from_secs(3));
    counter.require_counting();
    counter.await_hibernation();
    let run = counter.environment.run("echo $EPOCHREALTIME");
    let seconds_at = |field: &str| {
        let time: SystemTime = text(&run[field]).parse::<chrono::DateTime<chrono::Utc>>().unwrap().into();
        time.duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
    };
    let host_window = seconds_at("startedAt") - 1.0..seconds_at("finishedAt") + 1.0;
    let guest_time: f64 = text(&run["output"]).trim().parse().unwrap();
    assert!(host_window.contains(&guest_time), "{run}");
    counter.require_counting();
    assert_eq!(counter.environment.read()["runtime"]["coldRestarts"], 0);
}

#[test]
fn paused_and_running_environments_resume_after_everything_has_restarted() {
    let internet = Internet::start();
    let mut berm = internet.behind(setup()).set("HIBERNATE_SECONDS", 3600).lease(20).start();
    let mut counters = [Counter::start(&berm), Counter::start(&berm)];
    for counter in &counters {
        set_policy(&counter.environment, "block-all", &["a.test"]);
    }
    counters[0].environment.await_state("paused");
    counters[1].environment.post("/start", json!({})).send().expect(200);

    berm.restart_everything();
    for counter in &mut counters {
        counter.environment.client = berm.clone();
        assert_eq!(counter.environment.events().last().unwrap(), "hibernated:shutdown");
        counter.require_counting();
        // The policy still holds: curl exits with 6 because `b.test` does not resolve.
        assert_eq!(counter.environment.sh("curl -s a.test/hello b.test/hello; echo $?"), "hello\n6");
        assert_eq!(counter.environment.read()["runtime"]["coldRestarts"], 0);
    }
}

#[test]
fn stored_memory_that_is_missing_damaged_or_of_another_vmm_leads_to_one_cold_restart() {
    let berm =
        setup().expecting(&["the stored memory cannot be used", "cannot be read from the store"]).start();
    let counter = hibernating(&berm);
    fs::remove_file(largest_memory_pack(&berm)).unwrap();
    clear_cache(&berm, 1);
    require_cold_restart(&counter, 1, "cannot be read from the store");

    counter.await_hibernation();
    berm.database.sql("UPDATE sandboxes SET memory = jsonb_set(memory, '{platform}', '\"QEMU 1.0\"')");
    require_cold_restart(&counter, 2, "it was saved by QEMU 1.0");

    berm.database.sql("DELETE FROM objects WHERE free_for IS NOT NULL");
    counter.await_hibernation();
    let pack = fs::File::options().write(true).open(largest_memory_pack(&berm)).unwrap();
    pack.write_all_at(b"damage", 1 << 20).unwrap();
    clear_cache(&berm, 1);
    require_cold_restart(&counter, 3, "is damaged in the store");
}

#[test]
fn stored_memory_is_never_used_twice() {
    let mut berm = setup().start();
    let counter = hibernating(&berm);
    counter.environment.submit(json!({ "command": "echo new >file" }));
    counter.environment.post("/start", json!({})).send().expect(200);
    // The store and the worker's cache still have the memory that the guest woke from.
    berm.kill_worker(1);
    berm.start_worker(1);
    wait_until("the restart", || counter.environment.events().last().unwrap() == "running:recovery");
    assert_eq!(counter.environment.sh("cat file; pgrep -cx sleep; true"), "new\n0");
}

#[test]
fn a_restore_that_does_not_answer_keeps_its_job_and_starts_no_second_guest() {
    let berm = setup().start();
    let counter = hibernating(&berm);
    let run = counter.environment.submit(json!({ "command": "echo x >>n" }));
    let vmm = wait_for("a VMM", || berm.guests(1).pop());
    vmm.signal(Signal::STOP);
    for _ in 0..30 {
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(berm.guests(1), vec![vmm.clone()]);
        assert_eq!(berm.job(text(&run["jobId"]))["status"], "queued");
    }
    vmm.signal(Signal::CONT);
    assert_eq!(counter.environment.settled(&run)["exitCode"], 0);
    counter.require_counting();
    assert_eq!(counter.environment.sh("cat n"), "x");
    assert_eq!(counter.environment.read()["runtime"]["coldRestarts"], 0);
}

#[test]
fn a_hibernated_environment_outlives_its_worker_and_that_workers_disk() {
    let mut berm = setup().expecting(&["the worker is lost"]).start();
    let counter = hibernating(&berm);
    berm.wipe_worker(1, false);
    // The lost worker would otherwise be given the sandbox until its lease has run out.
    berm.database.sql("UPDATE workers SET status = 'lost'");
    berm.start_worker(2);
    counter.require_counting();
    assert_eq!(counter.environment.read()["runtime"]["coldRestarts"], 0);
}

#[test]
fn memory_is_not_billed_and_is_freed_by_a_stop_a_delete_or_long_idleness() {
    let berm = setup().set("MEMORY_IMAGE_SECONDS", 3600).set("GARBAGE_SECONDS", 3600).start();
    let [stopped, deleted, idle] = [(); 3].map(|()| hibernating(&berm).environment);
    let kept_mib = || {
        collect(&berm);
        let query = "SELECT coalesce(sum(bytes), 0)::bigint >> 20 FROM objects WHERE condemned_at IS NULL";
        berm.database.sql(query)[0].parse::<u64>().unwrap()
    };
    let billed_bytes =
        || berm.database.sql("SELECT sum(stored_bytes) FROM sandboxes")[0].parse::<i64>().unwrap();
    assert!(kept_mib() > 15);
    assert!(billed_bytes() < 5 << 20);

    // A checkpoint shares most of its memory with the hibernation before it, which is then billed too.
    deleted.sh("true");
    deleted.post("/checkpoints", json!({ "memory": true })).send().expect(201);
    let at_first = billed_bytes();
    collect(&berm);
    assert!(billed_bytes() > at_first.max(10 << 20));

    stopped.stop();
    deleted.request("DELETE", "").send().expect(200);
    berm.database.sql("UPDATE sandboxes SET active_at = now() - interval '2 h'");
    idle.await_state("stopped");
    assert!(kept_mib() < 5);
    assert!((1..5 << 20).contains(&billed_bytes()));
    assert_eq!(stopped.sh("test -s count && pgrep -cx sleep; true"), "0");
}

#[test]
fn a_service_that_was_paused_for_lack_of_credit_stays_hibernated() {
    let berm = setup().set("ENV_IDLE_SECONDS", 1).start();
    let environment = berm.environment_with(json!({ "name": "x", "resources": { "memoryMiB": 512 } }));
    environment.spawn(json!({ "command": "sleep 9000", "restart": true }));
    environment.stop();
    berm.database.sql("UPDATE accounts SET price_per_running_hour = 1, price_per_gib_month = 0");
    environment.get("/files").expect(200);
    let counter = Counter { environment };
    counter.await_hibernation();
    std::thread::sleep(Duration::from_secs(2));
    assert!(counter.environment.events().ends_with(&["paused:no_credit".into(), "hibernated:idle".into()]));
}

#[test]
fn production_wakes_from_the_store_with_the_same_server() {
    let berm =
        setup().set("APP_IDLE_SECONDS", 2).set("SERVER_SECONDS", 60 * berm_harness::slowness()).start();
    let app = berm.app();
    app.install_mirror("1");
    app.deploy().send().expect(200);
    let instance = || app.production().get("/").expect(200)["instance"].take();
    let before = instance();
    wait_until("the memory to be stored", || {
        berm.database.sql("SELECT state FROM sandboxes WHERE profile = 'production'") == ["hibernated"]
    });
    assert_eq!(instance(), before);
}
