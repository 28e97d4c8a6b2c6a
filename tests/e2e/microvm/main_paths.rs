//! One pass through all that a driver must do, with few guests, for hosts on which the suites take hours.

use std::fs;

use berm_harness::{Cluster, Internet, Pid, microvm_driver, output_of, text, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::setup;

/// Whether the VMM holds a share of the host's `fs.aio-max-nr`.
fn uses_aio(vmm: &Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/maps", vmm.id)).unwrap().contains("[aio]")
}

fn await_output(berm: &Cluster, run: &Value) {
    let path = format!("/v1/runs/{}/output", text(&run["id"]));
    wait_until("the Run's output", || !berm.get(&path).bytes.is_empty());
}

#[test]
fn a_sandbox_starts_runs_pauses_hibernates_forks_moves_and_recovers() {
    let internet = Internet::start();
    let settings = setup()
        .set("HIBERNATE_SECONDS", 3600)
        .set("DRAIN_SECONDS", 900)
        .expecting(&["restarting the sandbox"]);
    let mut berm = internet.behind(settings).start();
    let report = output_of(&mut berm.berm(&["doctor"]));
    let vmm = if microvm_driver() == "qemu" { "QEMU" } else { "cloud-hypervisor" };
    let is_trial_line = |line: &str| line.contains(vmm) && line.contains("snapshots and restores a guest");
    assert!(report.lines().any(is_trial_line), "{report}");

    let app = berm.app();
    assert_eq!(app.sh("echo kept >file; cat /proc/2/comm"), "kthreadd");
    assert!(!uses_aio(&berm.guests(1)[0]));
    app.stop();
    assert_eq!(app.sh("git show HEAD:file"), "kept");
    app.request("DELETE", "").send().expect(200);
    wait_until("the App's guest to end", || berm.guests(1).is_empty());

    let source = berm.environment();
    // Leaves files on disk, a file in memory and a background process.
    let run = source
        .run("echo one >a; echo two >/etc/b; echo in memory >/dev/shm/c; sleep 9000 & echo $! >/dev/shm/pid");
    assert_eq!(run["diff"]["files"], json!([{ "path": "a", "change": "added" }]));
    let fetch = r"exec 3<>/dev/tcp/a.test/80; printf 'GET /hello HTTP/1.0\r\n\r\n' >&3; tail -1 <&3";
    assert_eq!(source.sh(fetch), "hello");
    source.await_state("paused");

    // A worker that ends stores the memory of its guests.
    berm.stop_worker(1);
    berm.start_worker(1);
    assert_eq!(source.sh("cat /dev/shm/c; cat /proc/$(</dev/shm/pid)/comm"), "in memory\nsleep");
    assert!(source.events().contains(&"hibernated:shutdown".into()), "{:?}", source.events());
    assert_eq!(source.read()["runtime"]["coldRestarts"], 0);

    // A fork with memory gets the process too, and takes it along when its worker is drained in the middle of a Run.
    let twin = source.fork_with(json!({ "name": "twin", "memory": true }));
    let waiting = "echo begun; until [ -e /tmp/go ]; do sleep 1; done; cat /proc/$(</dev/shm/pid)/comm";
    let moved = twin.submit(json!({ "command": waiting, "timeoutSeconds": 9000 }));
    await_output(&berm, &moved);
    let worker = format!("/v1/workers/{}", berm.worker_id(1));
    berm.post(&format!("{worker}/drain"), json!({ "deadlineSeconds": 0 })).send().expect(200);
    wait_until("the drain", || berm.get(&worker).data(200)["status"] == "drained");
    berm.post(&format!("{worker}/undrain"), json!({})).send().expect(200);
    twin.spawn(json!({ "command": "touch /tmp/go" }));
    assert_eq!(twin.settled(&moved)["output"], "begun\nsleep\n");
    twin.request("DELETE", "").send().expect(200);

    // Any other fork gets the files on disk, and nothing from memory.
    let child = source.fork();
    source.stop();
    assert_eq!(child.sh("cat a /etc/b; ls /dev/shm"), "one\ntwo");
    // When the guest is killed during a Run, the Run's output and the saved files survive.
    let doomed = child.submit(json!({ "command": "echo begun; sleep 9000", "timeoutSeconds": 9000 }));
    await_output(&berm, &doomed);
    berm.guests(1)[0].signal(Signal::KILL);
    assert_eq!(child.settled(&doomed)["output"], "begun\n");
    assert_eq!(child.sh("cat a"), "one");
    child.stop();
}
