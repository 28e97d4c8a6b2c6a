//! Policies, and the ways round them.

use berm_harness::{Environment, Internet, Setup, column, text, wait_until};
use serde_json::json;

use super::{await_refusal, set_policy, start, start_with};

/// curl's exit code for each list of arguments: 6 for a name that does not resolve, 22 for an HTTP
/// error, and `cut` for a connection that ends too soon.
fn curl(environment: &Environment, requests: &[&str]) -> String {
    let script = requests
        .iter()
        .map(|request| format!("curl -sf -o /dev/null {request}; echo $?;"))
        .collect::<String>();
    environment.sh(&format!("{{ {script} }} | sed -E 's/^(7|35|52|55|56)$/cut/' | xargs"))
}

#[test]
fn pip_apt_and_an_app_need_no_settings() {
    let (_internet, berm, environment) = start();
    // With no proxy variable, pip and apt each install a package. A name has one address, and UDP has no route.
    let script = "env | grep -i proxy; python3 -m venv v; v/bin/pip install -q --disable-pip-version-check -i https://registry.test/simple greeting; v/bin/python -m greeting
        echo 'deb [trusted=yes] http://registry.test/apt ./' >/etc/apt/sources.list; (apt-get update; apt-get install -y greeting) >log 2>&1 || cat log; cat /usr/share/greeting
        python3 -c 'import socket; print(len(socket.getaddrinfo(\"a.test\", 1, socket.AF_INET, socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)))'
        (echo >/dev/udp/a.test/443) 2>&1 | grep -om1 unreachable";
    assert_eq!(environment.sh(script), "from pip\nfrom apt\n1\nunreachable");
    assert_eq!(berm.app().sh("curl -sS a.test/hello"), "hello");
    assert_eq!(curl(&environment, &["absent.example"]), "6");
}

#[test]
fn both_modes_take_exact_and_wildcard_names_and_a_denied_name_is_not_looked_up() {
    let (internet, _berm, environment) = start();
    let requests = [
        "https://a.test/hello",
        "x.a.test/hello",
        "deep.x.a.test/hello",
        "b.test/hello",
        "x.b.test/hello",
        "xa.test/hello",
    ];
    set_policy(&environment, "block-all", &["*.a.test", "B.test"]);
    assert_eq!(curl(&environment, &requests), "6 0 0 0 6 6");
    assert!(internet.was_asked("b.test"));
    for denied in ["a.test", "x.b.test", "xa.test"] {
        assert!(!internet.was_asked(denied), "{denied}");
    }
    await_refusal(&environment, "policy", "xa.test");
    assert_eq!(curl(&environment.fork(), &requests), "6 0 0 0 6 6");

    set_policy(&environment, "allow-all", &["*.a.test", "b.test"]);
    assert_eq!(curl(&environment, &requests), "0 6 6 6 0 0");
}

#[test]
fn an_address_another_tls_name_and_another_host_are_no_way_round() {
    // In a guest, an address in 127.0.0.0/8 is the guest's own.
    let Some(internet) = Internet::start_alone([198, 51, 100, 7].into()) else { return };
    let (_berm, environment) = start_with(&internet, Setup::containers());
    let by_address = format!("--resolve a.test:443:{} https://a.test/hello", internet.address);
    let tricks = [
        &*by_address,
        "--connect-to ::a.test https://b.test/hello",
        "--connect-to ::a.test https://b.test:8443/hello",
        "-H Host:b.test a.test/hello",
        "private.test/hello",
    ];
    assert_eq!(curl(&environment, &tricks), "0 cut cut 0 6");
    set_policy(&environment, "block-all", &["a.test", "private.test"]);
    assert_eq!(curl(&environment, &tricks), "cut cut cut 22 6");
    // An address that was looked up while its name was allowed is of no use once the name is denied.
    let kept = environment.sh("getent hosts a.test | cut -d' ' -f1");
    set_policy(&environment, "allow-all", &["a.test"]);
    assert_eq!(curl(&environment, &[&by_address, &format!("{kept}/hello")]), "cut cut");

    let bare = format!("{}:443", internet.address);
    for (reason, target) in [
        ("policy", &*bare),
        ("name_mismatch", "a.test:443"),
        ("name_mismatch", "a.test:80"),
        ("private_address", "private.test"),
        ("policy", "a.test:80"),
    ] {
        await_refusal(&environment, reason, target);
    }
    // Only the two requests that succeeded reached the server.
    let access_log = std::fs::read_to_string(internet.file("access.log")).unwrap();
    assert_eq!(access_log.lines().count(), 2);
}

#[test]
fn a_change_ends_the_open_connections_that_it_denies_and_no_others() {
    let (internet, berm, environment) = start();
    let port = internet.echo(2, "hi\n");
    // Opens three connections: 3 to a.test, 4 to b.test, and 5 to b.test with a request for the host a.test.
    // Then waits for 3 and 5 to be cut, and shows that 4 still echoes.
    let script = format!(
        "exec 3<>/dev/tcp/a.test/{port} 4<>/dev/tcp/b.test/{port} 5<>/dev/tcp/b.test/80; read <&3; read <&4
         printf 'HEAD /hello HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n' >&5; read <&5; echo open; cat <&3; cat <&5 >/dev/null; echo still >&4; head -1 <&4"
    );
    let run = environment.submit(json!({ "command": script }));
    let output_path = format!("/v1/runs/{}/output", text(&run["id"]));
    wait_until("the connections", || berm.get(&output_path).bytes == b"open\n");
    set_policy(&environment, "block-all", &["b.test"]);
    assert_eq!(
        environment.settled(&run)["output"],
        "open\ncat: -: Connection reset by peer\ncat: -: Connection reset by peer\nstill\n"
    );
    await_refusal(&environment, "policy", &format!("a.test:{port}"));
}

#[test]
fn connections_are_capped_and_so_are_the_events_of_refusals() {
    let (internet, _berm, environment) = start();
    let port = internet.echo(257, "hi\n");
    // Tries to hold 260 connections open, and counts those that get the server's greeting.
    let script = format!(
        "open() {{ exec {{fd}}<>/dev/tcp/a.test/{port} && read -u $fd; }} 2>/dev/null
        for n in $(seq 260); do open && ((++count)); done; echo $count"
    );
    assert_eq!(environment.sh(&script), "256");
    await_refusal(&environment, "connection_limit", "a connection");
    environment.sh(&format!("until head -1 </dev/tcp/a.test/{port}; do sleep 0.1; done"));

    set_policy(&environment, "block-all", &[]);
    environment.sh("for n in $(seq 100); do getent hosts same.test h$n.test; done; true");
    await_refusal(&environment, "policy", "h28.test");
    let kinds = column(&environment.get("/events?limit=100").data(200), "kind");
    assert_eq!(kinds.iter().filter(|kind| *kind == "egress_refused").count(), 30);
}

#[test]
fn a_worker_behind_a_proxy_relays_and_clones_through_it() {
    let internet = Internet::start();
    let proxy = format!("http://me:s%2Ecret@{}:3128", internet.address);
    let (berm, environment) = start_with(&internet, Setup::containers().set("EGRESS_PROXY", proxy));
    let requests = [
        "https://hidden.example/hello",
        "hidden.example/hello",
        "https://a.test/hello",
        "private.test/hello",
        "https://hidden.example:8443/hello",
    ];
    assert_eq!(curl(&environment, &requests), "0 0 0 6 cut");
    let log = internet.proxy_log();
    assert!(log.contains("CONNECT hidden.example:443"), "{log}");
    assert!(log.contains("GET http://hidden.example/hello"), "{log}");
    assert!(!log.contains(".test"), "{log}");
    super::add_credential(&environment, &["hidden.example"]);
    assert_eq!(environment.sh("curl -sS https://hidden.example/guarded"), "admitted");

    let cloned = berm.environment_with(
        json!({ "name": "x", "repository": { "url": "https://hidden.example/project.git" } }),
    );
    assert_eq!(cloned.sh("./run"), "two");
}
