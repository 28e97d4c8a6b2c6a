//! The release archive and the Debian package.

use std::fs;
use std::path::Path;
use std::process::Command;

use berm_harness::{Dev, bash, binary, is_alone, output_of, run_examples, source};
use rustix::process::Signal;

fn make_release(folder: &Path) {
    output_of(Command::new(source("ops/release")).arg(binary()).current_dir(folder));
    bash(folder, "sha256sum -c berm*.sha256");
}

#[test]
fn what_a_release_archive_installs_runs_the_main_job_without_the_checkout() {
    if !is_alone("--mount", "true") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let checkout = source("").canonicalize().unwrap();
    make_release(folder.path());
    bash(&folder, "tar -xf berm-*.tar.gz; berm-*/install prefix; rm -r berm-*");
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

/// A command in `root`, which sees none of the host's files, programs or variables.
fn inside(root: &Path, program: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "bash"]).arg(source("tests/harness/enter-root")).arg(root).arg(program);
    command
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn the_debian_package_runs_the_tutorial_in_a_clean_root() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("root");
    let make_root = format!(
        "chmod 755 .; cp {images:?}/debian-13-keys.asc .; bash {images:?}/debian.sh
        mmdebstrap --quiet --variant=apt --include=ca-certificates,mount --aptopt=apt.conf --keyring=keys.gpg trixie root - <sources.list",
        images = source("ops/images")
    );
    bash(&folder, &make_root);
    make_release(&root.join("tmp"));
    let sh = |script: &str| output_of(inside(&root, "bash").args(["-ec", script]));
    // As in Debian's container images, `policy-rc.d` keeps the packages from starting their services.
    sh("echo 'exit 101' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends /tmp/berm_*.deb git");
    assert_eq!(sh("command -v berm cargo npm; dpkg --verify berm"), "/usr/bin/berm");
    assert_eq!(sh("stat -c %a /etc/berm/berm.env; ls /usr/lib/systemd/system | grep -c ^berm-"), "600\n3");

    let mut command = inside(&root, "berm");
    command.args(["dev", "--listen", "127.0.0.1:0"]);
    let dev = Dev::start(command, &root.join("var/lib/berm"));
    let tutorial = fs::read_to_string(root.join("usr/share/doc/berm/docs/tutorial.md")).unwrap();
    run_examples(&tutorial, "# → ", &mut inside(&root, "bash"));
    dev.end(Signal::INT);

    sh("apt-get purge -qq berm; test ! -e /usr/bin/berm -a -s /var/lib/berm/master.key");
}
