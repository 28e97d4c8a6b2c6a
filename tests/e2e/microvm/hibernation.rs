use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use berm_harness::{Cluster, Internet, Setup, output_of, text, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::counter::Counter;
use crate::network::set_policy;

fn setup() -> Setup {
    super::setup().set("HIBERNATE_SECONDS", 1)
}

fn hibernating(berm: &Cluster) -> Counter {
    let counter = Counter::start(berm);
    counter.await_hibernation();
    counter
}

/// The folder of the only memory image on worker 1.
fn memory_image(berm: &Cluster) -> PathBuf {
    let mut images = fs::read_dir(berm.worker_folder(1).join("memory")).unwrap();
    images.next().unwrap().unwrap().path()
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
fn a_counter_carries_on_from_disk_and_the_clock_is_right() {
    let berm = setup().start();
    let counter = hibernating(&berm);
    assert!(berm.guests(1).is_empty());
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
fn a_missing_or_damaged_memory_image_leads_to_one_cold_restart() {
    let berm = setup().expecting(&["the memory image cannot be used"]).start();
    let counter = hibernating(&berm);
    fs::remove_dir_all(memory_image(&berm)).unwrap();
    require_cold_restart(&counter, 1, "it is missing");

    counter.await_hibernation();
    let files = fs::read_dir(memory_image(&berm)).unwrap().flatten();
    let largest = files.max_by_key(|file| file.metadata().unwrap().len()).unwrap().path();
    fs::File::options().write(true).open(largest).unwrap().write_all_at(b"damage", 20 << 20).unwrap();
    require_cold_restart(&counter, 2, "it is damaged");
    assert_eq!(counter.environment.read()["platform"]["workspaceRevision"], 3);
}

#[test]
fn a_memory_image_from_another_vmm_version_leads_to_one_cold_restart() {
    let mut berm = setup().expecting(&["the memory image cannot be used"]).start();
    let counter = hibernating(&berm);
    berm.stop_worker(1);

    // The same program stands in for the earlier version, by the name in the image's seal.
    let seal = memory_image(&berm).join("seal.json");
    let mut content: serde_json::Value = serde_json::from_slice(&fs::read(&seal).unwrap()).unwrap();
    content["platform"] = text(&content["platform"]).replacen('.', ".99.", 1).into();
    fs::write(seal, content.to_string()).unwrap();
    berm.start_worker(1);
    require_cold_restart(&counter, 1, "another version of the VMM");
}

#[test]
fn a_memory_image_is_never_used_twice() {
    let mut berm = setup().start();
    let counter = hibernating(&berm);
    let image = memory_image(&berm);
    let copy = berm.folder().join("copy");
    output_of(std::process::Command::new("cp").arg("-a").arg(&image).arg(&copy));
    counter.environment.submit(json!({ "command": "echo new >file" }));
    counter.environment.post("/start", json!({})).send().expect(200);
    berm.kill_worker(1);

    // Put back the image that the guest has already woken from.
    fs::rename(copy, image).unwrap();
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
fn a_hibernating_environment_waits_for_its_worker_until_it_is_needed() {
    let mut berm = setup().lease(10).expecting(&["the worker is lost"]).start();
    let counter = hibernating(&berm);
    berm.kill_worker(1);
    berm.start_worker(2);
    wait_until("the loss", || berm.get("/v1/workers").data(200)[1]["status"] == "lost");
    assert_eq!(counter.environment.read()["runtime"]["state"], "paused");
    require_cold_restart(&counter, 1, "worker was lost");
}

#[test]
fn a_stop_a_delete_and_long_idleness_each_free_the_memory_image() {
    let berm = setup().set("MEMORY_IMAGE_SECONDS", 20).start();
    let stopped = hibernating(&berm).environment;
    let deleted = hibernating(&berm).environment;
    let idle = hibernating(&berm).environment;
    let images = berm.worker_folder(1).join("memory");
    // Only the owner may reach the memory images.
    let mode = fs::metadata(&images).unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0);
    stopped.stop();
    deleted.request("DELETE", "").send().expect(200);
    idle.await_state("stopped");
    wait_until("the images to go", || is_empty(&images));
    assert_eq!(stopped.sh("test -s count && pgrep -cx sleep; true"), "0");
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}

#[test]
fn production_wakes_from_disk_with_the_same_server() {
    let berm =
        setup().set("APP_IDLE_SECONDS", 2).set("SERVER_SECONDS", 60 * berm_harness::slowness()).start();
    let app = berm.app();
    app.install_mirror("1");
    app.deploy().send().expect(200);
    let instance = || app.production().get("/").expect(200)["instance"].take();
    let before = instance();
    wait_until("the memory to be on disk", || {
        berm.database.sql("SELECT state FROM sandboxes WHERE profile = 'production'") == ["hibernated"]
    });
    assert_eq!(instance(), before);
}

#[test]
fn a_worker_that_is_ending_hands_over_a_hibernating_sandbox_once_a_job_wants_it() {
    let mut berm = setup().set("DRAIN_SECONDS", 3600).start();
    let counter = Counter::start(&berm);
    // This App's long command keeps worker 1 from finishing its drain.
    let slow = berm.app();
    let job = slow.command("sleep 110").queue();
    wait_until("the command to start", || berm.job(&job)["status"] == "running");
    berm.start_worker(2);
    berm.worker(1).pid.signal(Signal::TERM);
    counter.await_hibernation();
    counter.environment.sh("test -s count");
    assert!(counter.environment.events().contains(&"stopped:shutdown".into()));
    let cancelled = berm.post(&format!("/v1/jobs/{job}/cancel"), json!({})).send().data(200);
    assert_eq!(cancelled["workerId"], berm.worker_id(1));
}
