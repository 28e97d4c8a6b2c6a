use berm_harness::{Internet, encode, slowness};
use serde_json::json;

use super::setup;
use crate::network::{add_credential, await_refusal, set_policy};

#[test]
fn git_and_npm_fail_under_block_all_until_their_names_are_listed() {
    let internet = Internet::start();
    let berm = internet.behind(setup()).start();
    let environment = berm.environment();
    set_policy(&environment, "block-all", &[]);
    let clone = "git -c http.sslCAInfo=/tmp/ca.pem clone -q https://git.test/project.git";
    let install = "npm install --fetch-retries 0 --silent --no-audit --no-update-notifier --cafile /tmp/ca.pem --registry https://registry.test/npm greeting";
    environment.sh(&format!("{}; ! {clone} && ! {install}", internet.certificate_command()));
    for name in ["git.test", "registry.test"] {
        await_refusal(&environment, "policy", name);
    }
    assert!(!internet.was_asked("git.test"));

    set_policy(&environment, "block-all", &["git.test", "registry.test"]);
    let fetch_and_use =
        format!("{clone} && {install} && project/run && grep -o 'from npm' node_modules/greeting/index.js");
    assert_eq!(environment.sh(&fetch_and_use), "two\nfrom npm");
}

#[test]
fn a_connection_carries_any_bytes_outlasts_a_pause_and_is_reset_when_it_is_denied() {
    let internet = Internet::start();
    let berm = internet.behind(setup()).set("HIBERNATE_SECONDS", 3600).start();
    let environment = berm.environment();
    let port = internet.echo(2, "");
    // Opens a connection to the echo server as descriptor 3, and requires 4 MiB to come back unchanged.
    let echo = format!(
        "head -c 4M /dev/urandom >data; exec 3<>/dev/tcp/a.test/{port}; cat data >&3 & head -c 4M <&3 | cmp - data"
    );
    // A background job keeps the connection. The job sends what is written to `in`, puts the answer in
    // `out`, and reports the connection's error in `end`.
    environment
        .sh(&format!("{echo} && mkfifo in out end && {{ (cat in >&3; head -1 <&3 >out; cat <&3 2>end) & }}"));
    environment.await_state("paused");
    assert_eq!(environment.sh("echo again >in; cat out"), "again");

    add_credential(&environment, &["git.test"]);
    set_policy(&environment, "block-all", &[]);
    assert_eq!(
        environment.sh("cat end; curl -sS https://git.test/guarded"),
        "cat: -: Connection reset by peer\nadmitted"
    );
}

#[test]
fn a_preview_production_and_a_terminal_are_reached() {
    let berm = setup().set("SERVER_SECONDS", 60 * slowness()).start();
    let app = berm.app();
    app.install_mirror("1");
    app.request("PUT", "/secrets/KEY").json(&json!({ "value": "hush" })).send().expect(200);
    let visitor = app.preview();
    assert_eq!(visitor.get("/").expect(200)["env"]["KEY"], "hush");
    assert_eq!(visitor.get("/write").bytes, b"confined");
    app.deploy().send().expect(200);
    assert_eq!(app.production().get("/").expect(200)["version"], "1+");

    let environment = berm.environment();
    let query = format!("rows=50&command={}", encode("read line; stty size; seq $line"));
    let mut terminal = environment.terminal(&query).unwrap();
    terminal.type_in("2000\n");
    assert_eq!(terminal.finish(), (Some(0), "exited".into()));
    // The terminal echoes the typed line, and then shows its size and the numbers.
    let mut expected = String::from("2000\r\n50 80\r\n");
    for number in 1..=2000 {
        expected += &format!("{number}\r\n");
    }
    assert_eq!(String::from_utf8_lossy(&terminal.output), expected);
}
