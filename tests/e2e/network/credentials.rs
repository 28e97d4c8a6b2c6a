//! Headers that the worker adds.

use berm_harness::{text, wait_until};
use serde_json::json;

use super::{MATERIAL, add_credential, await_refusal, set_policy, start};

#[test]
fn a_credential_opens_its_domains_reaches_only_them_over_https_and_stays_outside() {
    let (_internet, berm, environment) = start();
    set_policy(&environment, "block-all", &["b.test"]);
    let credential = add_credential(&environment, &["*.a.test", "git.test"]);
    // curl, Python, Node and git each get the credential without knowing of it.
    let clients = r#"url=https://x.a.test/guarded; curl -sS -H 'Authorization: mine' $url https://x.a.test:8443/guarded
        python3 -c "import urllib.request as r; print(r.urlopen('$url').read().decode(), end='')"
        node -e "fetch('$url').then(r => r.text()).then(t => process.stdout.write(t))" 2>/dev/null
        git clone -q https://git.test/project.git && project/run"#;
    assert_eq!(environment.sh(clients), "admitted\nadmitted\nadmitted\nadmitted\ntwo");
    // Plain HTTP and other domains get no credential. Requests that could leak the credential are refused.
    let elsewhere = "curl -sS x.a.test/who https://b.test/who | xargs
        for trick in -HHost:b.test -XTRACE '--request-target https://b.test/who'; do curl -so /dev/null -w '%{http_code} ' $trick https://x.a.test/who; done";
    assert_eq!(environment.sh(elsewhere), "x.a.test b.test\n403 403 403");
    await_refusal(&environment, "name_mismatch", "x.a.test:443");

    // A fork does not inherit the credential. curl prints 000 when it gets no response.
    let child = environment.fork();
    let ask = "curl -so /dev/null -w '%{http_code}' https://x.a.test/guarded; true";
    assert_eq!(child.sh(ask), "000");
    add_credential(&child, &["x.a.test"]);
    assert_eq!(child.sh(ask), "200");
    environment.request("PATCH", &credential).json(&json!({ "enabled": false })).send().expect(200);
    assert_eq!(environment.sh(ask), "000");

    // The brackets keep the pattern from matching a copy of this script.
    let search = "grep -rls 'ghp-5d1e8c0[a]' /etc /run /tmp /root /workspace /proc/[0-9]*/environ; true";
    assert_eq!(environment.sh(search), "");
    berm.require_nowhere(MATERIAL);
}

#[test]
fn an_origin_with_the_wrong_certificate_gets_no_request_and_other_protocols_pass() {
    let (internet, _berm, environment) = start();
    add_credential(&environment, &["forged.test", "a.test"]);
    let answer = environment.sh("curl -ksS -w '%{http_code}' https://forged.test/who");
    assert!(answer.contains("invalid peer certificate") && answer.ends_with("502"), "{answer}");
    assert_eq!(std::fs::read_to_string(internet.file("access.log")).unwrap(), "");
    let port = internet.echo(1, "");
    let plain_tcp = format!("exec 3<>/dev/tcp/a.test/{}; echo plain >&3; head -1 <&3", port);
    assert_eq!(environment.sh(&plain_tcp), "plain");
}

#[test]
fn adding_and_deleting_a_credential_reaches_a_connection_that_is_open() {
    let (_internet, berm, environment) = start();
    // Makes three requests on one connection, and waits for the files `a` and `b` between them. When the
    // connection was cut, the script reconnects and prints `again`.
    let script = r#"python3 -uc "
import http.client, os, time
connection = http.client.HTTPSConnection('a.test')
def status():
    connection.request('GET', '/guarded'); response = connection.getresponse(); response.read(); return response.status
for step in 'abc':
    try: print(status())
    except OSError: connection.close(); print('again', status())
    while step != 'c' and not os.path.exists(step): time.sleep(0.05)""#;
    let run = environment.submit(json!({ "command": script }));
    let output_path = format!("/v1/runs/{}/output", text(&run["id"]));
    let await_output =
        |output: &str| wait_until(output, || berm.get(&output_path).bytes == output.as_bytes());
    let go_on =
        |step: &str| environment.request("PUT", &format!("/files/{step}?immediate=true")).send().expect(200);
    await_output("401\n");
    let credential = add_credential(&environment, &["a.test"]);
    go_on("a");
    await_output("401\nagain 200\n");
    environment.request("DELETE", &credential).send().expect(200);
    go_on("b");
    assert_eq!(environment.settled(&run)["output"], "401\nagain 200\n401\n");
}
