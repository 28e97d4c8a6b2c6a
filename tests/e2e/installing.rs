//! The release archive.

use std::process::Command;

use berm_harness::{Dev, bash, binary, is_alone, output_of, source};
use rustix::process::Signal;

#[test]
fn what_a_release_archive_installs_runs_the_main_job_without_the_checkout() {
    if !is_alone("--mount", "true") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let checkout = source("").canonicalize().unwrap();
    let archive = output_of(Command::new(source("ops/release")).arg(binary()).current_dir(&folder));
    let install =
        format!("sha256sum -c {archive}.sha256; tar -xf {archive}; berm-*/install prefix; rm -r berm-*");
    bash(&folder, &install);
    // An empty file system hides the checkout, in this test's own mount namespace.
    bash("/", &format!("mount -t tmpfs hidden {checkout:?}"));

    let mut command = Command::new(folder.path().join("prefix/bin/berm"));
    command
        .args(["dev", "--driver", "container", "--listen", "127.0.0.1:0", "--data-dir", "data"])
        .current_dir(&folder);
    let dev = Dev::start(command, &folder.path().join("data"));
    assert!(dev.try_its_example().contains("GNU/Linux"));
    let environment = dev.environment();
    environment.sh("echo one >a; echo two >/etc/b");
    assert_eq!(environment.fork().sh("cat a /etc/b"), "one\ntwo");
    dev.app_with(serde_json::json!({ "name": "web" })).sh("test -s public/index.html");
    assert_eq!(dev.get("/console").status, 200);
    assert_eq!(dev.get("/console/main.js").status, 200);
    dev.end(Signal::INT);
}
