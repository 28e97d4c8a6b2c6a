//! A worker whose disk fills up.

use berm_harness::{Cluster, Setup, bash, is_alone, microvm_driver, text};
use serde_json::json;

use super::verify;

/// `mkfs` makes the filesystem of 512 MiB that the worker's folder is on. Returns `None` once the test
/// has passed in a namespace of its own.
fn on_small_disk(mkfs: &str, setup: Setup) -> Option<Cluster> {
    let mount = format!(
        "disk=$(mktemp); truncate -s 512M $disk; {mkfs} -q $disk; mount -o loop $disk /mnt; rm $disk"
    );
    if !is_alone("--mount", &mount) {
        return None;
    }
    let mut berm = setup.set("DISK_RESERVE_MIB", 32).workers(0).start();
    std::os::unix::fs::symlink("/mnt", berm.worker_folder(1)).unwrap();
    berm.start_worker(1);
    Some(berm)
}

fn fill_the_disk(mkfs: &str) {
    let complaints = ["restarting the sandbox", "a checkpoint failed", "filesystem has failed"];
    let Some(berm) = on_small_disk(mkfs, Setup::containers().expecting(&complaints)) else { return };
    let environment = berm.environment();
    let bystander = berm.environment();
    let write_data = "head -c 4M /dev/urandom >data; sha1sum data";
    let sums_before = [environment.sh(write_data), bystander.sh(write_data)];

    let run = environment.run("yes | head -c 700M >data; sync");
    assert_eq!(run["checkpoint"]["status"], "failed", "{run}");
    assert!(text(&run["error"]["message"]).contains("disk of the sandbox's worker is full"), "{run}");
    verify(&berm);
    let sums_after = [environment.sh("sha1sum data"), bystander.sh("sha1sum data")];
    assert_eq!(sums_after, sums_before);
    let free_mib: u32 = bash("/mnt", "df --output=avail -m . | tail -1").trim().parse().unwrap();
    assert!(free_mib > 200);
}

#[test]
fn a_full_xfs_gives_a_clear_error_and_damages_no_checkpoint() {
    fill_the_disk("mkfs.xfs");
}

#[test]
fn a_full_ext4_gives_a_clear_error_and_damages_no_checkpoint() {
    fill_the_disk("mkfs.ext4");
}

#[test]
fn on_full_disks_the_account_that_fills_them_makes_room_for_another() {
    let setup = Setup::containers().set("TURN_SECONDS", 1).set("CACHE_MIB", 1).set("HIBERNATE_SECONDS", 3600);
    let Some(mut berm) = on_small_disk("mkfs.xfs", setup) else { return };
    berm.stop_worker(1);
    berm.set("DISK_RESERVE_MIB", 250);
    berm.start_worker(1);
    let hog = berm.environment();
    hog.sh("yes | head -c 230M >/data");
    berm_harness::wait_until("the disk to be full", || {
        berm.database.sql("SELECT spare_disk_mib FROM workers") == ["0"]
    });

    let other = berm.stranger();
    let job = other.app().command("true").queue();
    assert_eq!(other.job_ended(&job)["status"], "succeeded");
    assert_eq!(hog.events().last().unwrap(), "stopped:turn");
}

#[test]
fn a_guest_whose_memory_would_fill_the_disk_stays_paused_until_it_must_stop_with_its_files() {
    let setup = Setup::new(&microvm_driver()).set("HIBERNATE_SECONDS", 1).expecting(&["the disk lacks"]);
    let Some(mut berm) = on_small_disk("mkfs.xfs", setup) else { return };
    let environment = berm.environment();
    environment.sh("echo kept | tee file /dev/shm/file");
    let refusal =
        environment.post("/checkpoints", json!({ "memory": true })).send().error(503, "checkpoint_failed");
    assert!(refusal.contains("room for the memory"), "{refusal}");
    assert_eq!(environment.sh("cat /dev/shm/file"), "kept");

    berm.stop_worker(1);
    berm.start_worker(1);
    assert_eq!(environment.events().last().unwrap(), "stopped:hibernation_failed");
    assert_eq!(environment.sh("cat file"), "kept");
}
