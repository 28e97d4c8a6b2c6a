//! A worker whose disk fills up.

use berm_harness::{Setup, bash, is_alone, text};

use super::verify;

/// `mkfs` makes the filesystem of 512 MiB that the worker's folder is on.
fn fill_the_disk(mkfs: &str) {
    let mount = format!(
        "disk=$(mktemp); truncate -s 512M $disk; {mkfs} -q $disk; mount -o loop $disk /mnt; rm $disk"
    );
    if !is_alone("--mount", &mount) {
        return;
    }
    let complaints = ["restarting the sandbox", "a checkpoint failed", "filesystem has failed"];
    let mut berm = Setup::containers().set("DISK_RESERVE_MIB", 32).workers(0).expecting(&complaints).start();
    std::os::unix::fs::symlink("/mnt", berm.worker_folder(1)).unwrap();
    berm.start_worker(1);
    let (environment, bystander) = (berm.environment(), berm.environment());
    let sums = [&environment, &bystander].map(|it| it.sh("head -c 4M /dev/urandom >data; sha1sum data"));

    let run = environment.run("yes | head -c 700M >data; sync");
    assert_eq!(run["checkpoint"]["status"], "failed", "{run}");
    assert!(text(&run["error"]["message"]).contains("disk of the sandbox's worker is full"), "{run}");
    verify(&berm);
    assert_eq!([&environment, &bystander].map(|it| it.sh("sha1sum data")), sums);
    assert!(bash("/mnt", "df --output=avail -m . | tail -1").trim().parse::<u32>().unwrap() > 200);
}

#[test]
fn a_full_xfs_gives_a_clear_error_and_damages_no_checkpoint() {
    fill_the_disk("mkfs.xfs");
}

#[test]
fn a_full_ext4_gives_a_clear_error_and_damages_no_checkpoint() {
    fill_the_disk("mkfs.ext4");
}
