use std::net::TcpListener;

use berm_harness::{driver, text};

use super::setup;

#[test]
fn a_sandbox_sees_nothing_of_the_host_or_of_another() {
    let berm = setup().start();
    let app = berm.app();
    let environment = berm.environment();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let folder = berm.folder().display();
    app.sh("touch /app/mine /tmp/mine /dev/shm/mine; sleep 777 &");
    // In a MicroVM, `/dev/loop-control` belongs to the guest's own kernel.
    let loop_devices = if driver() == "container" { "/dev/loop*" } else { "/dev/loop[0-9]*" };

    // Runs as the guest's root. Each line but `hostname` prints only if something leaks: files,
    // processes, the host's port, variables or network devices.
    let look = format!(
        "ls -d {folder} /app/mine /tmp/mine /dev/shm/mine {loop_devices} /dev/kvm 2>/dev/null
         ps -eo comm | grep -Ex 'sleep|postgres|berm'
         (: </dev/tcp/127.0.0.1/{port}) 2>/dev/null && echo connected
         env | grep -E 'BERM_DATA|postgres|CARGO'
         awk -F: 'NR > 2 {{ print $1 }}' /proc/net/dev | grep -Ev 'lo|tunl0|sit0'
         hostname"
    );
    let hostname = environment.id.replace('_', "-").to_lowercase();
    assert_eq!(environment.sh(&look), hostname);
    assert_eq!(app.sh("pgrep -cx sleep"), "1");
}

#[test]
fn an_app_runs_as_editor_and_an_environment_as_root() {
    let berm = setup().start();
    let app = berm.app();
    assert_eq!(app.sh("whoami; pwd; git status --short --branch"), "editor\n/app\n## main");
    let refused = app.command("touch /etc/x || kill 1").send().expect(200);
    assert_eq!(text(&refused["output"]).matches("Permission denied").count(), 1);
    assert_eq!(refused["exit_code"], 1);
    let tools = "whoami; pwd; for tool in git curl python3 node npm; do command -v $tool >/dev/null || echo no $tool; done";
    assert_eq!(berm.environment().sh(tools), "root\n/workspace");
}
