//! What only a MicroVM promises.

use std::collections::HashSet;
use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use berm_harness::{Setup, in_parallel, microvm_driver};

fn setup() -> Setup {
    Setup::new(&microvm_driver())
}

#[test]
fn a_command_runs_under_the_guests_own_kernel() {
    let berm = setup().start();
    let app = berm.app();
    for file in ["/proc/version", "/proc/sys/kernel/random/boot_id", "/proc/cmdline"] {
        assert_ne!(app.sh(&format!("cat {file}")), fs::read_to_string(file).unwrap().trim(), "{file}");
    }
    // Kernel threads show only outside any process namespace.
    assert_eq!(app.sh("cat /proc/2/comm"), "kthreadd");
    let worker_mounts = fs::read_to_string(format!("/proc/{}/mounts", berm.worker(1).pid.id)).unwrap();
    assert!(
        !worker_mounts.lines().any(|mount| mount.contains("/run/berm/")),
        "the host mounts a guest's disk"
    );
}

#[test]
fn guests_from_one_snapshot_have_the_time_and_their_own_randomness() {
    let berm = setup().start();
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let apps = in_parallel(8, |_| berm.app());
    let random = in_parallel(8, |number| apps[number].sh("od -An -N16 -tx8 /dev/urandom"));
    assert_eq!(random.iter().collect::<HashSet<_>>().len(), 8);
    let (before, time, after) = (now(), apps[0].sh("echo $EPOCHREALTIME").parse().unwrap(), now());
    assert!((before - 1.0..after + 1.0).contains(&time), "{before} {time} {after}");
}

#[test]
fn a_guest_also_boots_without_a_snapshot() {
    let berm = setup().set("WARM_START", false).start();
    let app = berm.app();
    assert_eq!(app.sh("echo cold | tee file"), "cold");
}
