//! Hosts as systemd sets them up.

use berm_harness::{Setup, is_alone};

#[test]
fn a_container_starts_where_the_cgroups_have_systemds_mount_options() {
    let remount = "for cgroups in $(findmnt -rn -t cgroup,cgroup2 -o TARGET); do
        mount -o remount,bind,nosuid,nodev,noexec $cgroups; done";
    if !is_alone("--mount", remount) {
        return;
    }
    let berm = Setup::containers().start();
    assert_eq!(berm.environment().sh("echo started"), "started");
}
