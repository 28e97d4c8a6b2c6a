//! A VMM that boots a guest, and fails at a later step.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use berm_harness::{Setup, output_of, wait_until};

/// Puts a wrapper around the real QEMU on `PATH`. The wrapper fails at once if its arguments match the
/// shell pattern `refused`. The returned folder holds the wrapper, and must outlive the cluster.
fn qemu_that_refuses(refused: &str) -> (tempfile::TempDir, Setup) {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("qemu-system-x86_64");
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in {refused}) echo cannot load; exit 1;; esac\nexec /usr/bin/qemu-system-x86_64 \"$@\""
    );
    fs::write(&program, script).unwrap();
    for path in [folder.path(), &program] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    (folder, Setup::new("qemu").variable("PATH", path))
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn with_a_vmm_that_cannot_restore_the_doctor_names_the_step_and_sandboxes_boot() {
    // QEMU restores a guest with `-incoming`.
    let (_programs, setup) = qemu_that_refuses("*-incoming*|*kvm*");
    let berm = setup.set("HIBERNATE_SECONDS", 0).start();
    let report = output_of(&mut berm.berm(&["doctor"]));
    let line = report.lines().find(|line| line.starts_with("warn   QEMU")).unwrap();
    assert!(line.contains("cold boot, because the step `restore` failed"), "{report}");
    assert!(line.contains("cannot load"), "{report}");

    let environment = berm.environment();
    environment.sh("echo kept >file");
    wait_until("a stop in place of a hibernation", || environment.read()["runtime"]["state"] == "stopped");
    assert_eq!(environment.fork().sh("cat file"), "kept");
}

#[test]
fn a_start_falls_back_to_a_boot_when_only_its_own_restore_fails() {
    // Only the restore of a guest with 2048 MiB fails, which is the App's size.
    let (_programs, setup) = qemu_that_refuses("*2048M*-incoming*|*kvm*");
    let berm = setup.expecting(&["its warm start failed"]).start();
    assert_eq!(berm.app().sh("echo booted"), "booted");
    berm.worker(1).await_entry("a guest boots, because its warm start failed: the step `restore` failed");
}
