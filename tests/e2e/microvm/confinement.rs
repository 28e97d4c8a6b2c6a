use std::fs;
use std::path::Path;

use berm_harness::{Pid, refusal_of, wait_until};
use serde_json::json;

use super::setup;

/// A limit of the cgroups that a process is in. `files` names the limit's file in cgroup v2 and in v1.
fn limit(process: u32, files: [&str; 2]) -> String {
    let cgroups = fs::read_to_string(format!("/proc/{process}/cgroup")).unwrap();
    // Each line is `ID:CONTROLLER:/NAME`.
    let memberships = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    let folders: Vec<_> = memberships
        .map(|(controller, name)| Path::new("/sys/fs/cgroup").join(controller).join(name))
        .collect();
    let read = |file: &&str| folders.iter().find_map(|folder| fs::read_to_string(folder.join(file)).ok());
    let content = files.iter().find_map(read).unwrap();
    content.split_whitespace().next().unwrap().into()
}

#[test]
fn each_vmm_has_its_own_user_no_privileges_a_filter_and_limits() {
    let berm = setup().start();
    let apps = [berm.app(), berm.app()];
    for app in &apps {
        app.sh("true");
    }
    let vmms = berm.guests(1);
    assert_ne!(vmms[0].status("Uid"), vmms[1].status("Uid"));
    for vmm in &vmms {
        let user_ids = vmm.status("Uid");
        let group_ids = vmm.status("Gid");
        let has_root_id = user_ids.split('\t').chain(group_ids.split('\t')).any(|id| id == "0");
        assert!(!has_root_id);
        let status = ["Groups", "CapPrm", "NoNewPrivs", "Seccomp"].map(|name| vmm.status(name));
        assert_eq!(status, ["", "0000000000000000", "1", "2"]);
        // cloud-hypervisor adds its own filter thread by thread.
        let filters = |thread: &Pid| thread.status("Seccomp_filters").parse::<u32>().unwrap();
        assert!(vmm.threads().iter().any(|thread| filters(thread) >= 2));
        assert_eq!(limit(vmm.id, ["memory.max", "memory.limit_in_bytes"]), (2592u64 << 20).to_string());
        assert_eq!(limit(vmm.id, ["cpu.max", "cpu.cfs_quota_us"]), "150000");
        assert_eq!(fs::read(format!("/proc/{}/environ", vmm.id)).unwrap(), b"");
    }
}

#[test]
fn a_guest_that_floods_its_console_costs_the_worker_nothing_and_still_answers() {
    let berm = setup().start();
    let environment = berm.environment();
    environment.sh("true");
    let before = berm.worker(1).pid.peak_mib();
    let flood = environment.submit(json!({ "command": "yes flood >/dev/ttyS0", "timeoutSeconds": 3 }));
    assert_eq!(environment.settled(&flood)["status"], "timed_out");
    assert_eq!(environment.sh("echo alive"), "alive");
    assert!(berm.worker(1).pid.peak_mib() < before + 16);
    assert!(!berm.worker(1).log().contains("flood"));
}

#[test]
fn a_vmm_dies_with_its_worker_and_the_next_sweeps_up() {
    let mut berm = setup().start();
    let app = berm.app();
    app.sh("true");
    let vmms = berm.guests(1);
    let entries = fs::read_dir(berm.worker_folder(1).join("vmms")).unwrap();
    let vmm_folders: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    berm.kill_worker(1);
    wait_until("the VMMs to die", || !vmms.iter().any(|vmm| vmm.is_alive()));
    berm.start_worker(1);
    assert!(!vmm_folders.is_empty());
    assert!(!vmm_folders.iter().any(|folder| folder.exists()));
    wait_until("the restart", || app.events().last().unwrap() == "running:recovery");
}

#[test]
fn a_worker_that_comes_back_with_the_container_driver_never_takes_up_a_microvm() {
    let mut berm = setup().start();
    let app = berm.app();
    app.sh("touch unsaved");
    berm.kill_worker(1);
    let mut as_container = berm.berm(&["worker", "--driver", "container", "--worker-dir"]);
    let message = refusal_of(as_container.arg(berm.worker_folder(1)));
    assert!(message.contains("the driver that it had"));
    berm.start_worker(1);
    wait_until("the restart", || app.events().last().unwrap() == "running:recovery");
}

#[test]
fn a_guest_that_sends_its_worker_random_bytes_is_restarted_and_harms_no_other() {
    let berm = setup().expecting(&["restarting the sandbox"]).start();
    let hostile = berm.environment();
    let bystander = berm.environment();
    let quiet = bystander.submit(json!({ "command": "sleep 3; echo done" }));
    // System call 438, pidfd_getfd, takes a copy of the agent's own line to the worker.
    let run = hostile.run(
        r#"python3 -c '
import ctypes, os, random, time
for number in os.listdir("/proc/1/fd"):
    if os.readlink(f"/proc/1/fd/{number}").startswith(("/dev/vport", "socket:")):
        line = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), int(number), 0)
        try:
            os.write(line, random.Random(1).randbytes(4 << 20))
        except OSError:
            pass
time.sleep(100)'"#,
    );
    assert_eq!(run["status"], "interrupted", "{run}");
    assert!(hostile.events().contains(&"state_lost:guest_lost".into()));
    assert_eq!(hostile.sh("echo back"), "back");
    assert_eq!(bystander.settled(&quiet)["output"], "done\n");
}
