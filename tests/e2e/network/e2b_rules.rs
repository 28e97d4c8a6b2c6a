//! E2B's network rules.

use berm_harness::{Internet, Setup};
use serde_json::{Value, json};

use super::MATERIAL;

#[test]
fn addresses_domains_and_header_rules_apply_at_once_and_forks_keep_them() {
    // An address in 127.0.0.0/8 would be the guest's own.
    let Some(internet) = Internet::start_alone([198, 51, 100, 7].into()) else { return };
    let berm = internet.behind(Setup::containers()).start();
    let sandbox = berm.e2b_sandbox(json!({ "allow_internet_access": false }));
    let address = internet.address;
    let script = format!(
        "for host in a.test b.test {address}; do curl -sf -o /dev/null $host/hello && echo $host; done; true"
    );
    let reached = || sandbox.sh(&script).replace(&address.to_string(), "address");
    let update = |rules: Value| sandbox.control("PUT", "/network").json(&rules).send().expect(204);
    assert_eq!(reached(), "");

    update(json!({}));
    assert_eq!(reached(), "a.test\nb.test\naddress");
    update(json!({ "denyOut": ["0.0.0.0/0"], "allowOut": ["A.test", address] }));
    assert_eq!(reached(), "a.test\naddress");
    update(json!({ "denyOut": ["198.51.100.0/24"], "allowOut": [address] }));
    assert_eq!(reached(), "a.test\nb.test\naddress");

    // Denying a range also closes the connections that were made by name.
    let mut download = sandbox.start("curl -sS --limit-rate 1M -o /tmp/large a.test/large");
    download.next();
    berm_harness::wait_until("the download", || sandbox.sh("test -s /tmp/large; echo $?") == "0");
    update(json!({ "denyOut": ["198.51.100.0/24"] }));
    let exit_code = download.find_map(|message| message["event"]["end"]["exitCode"].as_i64());
    assert!(exit_code.is_some_and(|code| code != 0));
    assert_eq!(reached(), "");
    assert_eq!(sandbox.environment().fork().sh(&script), "");

    let rules = json!({ "*.a.test": [{ "transform": { "headers": { "Authorization": MATERIAL } } }] });
    update(json!({ "rules": rules }));
    assert_eq!(sandbox.sh("curl -sS https://x.a.test/guarded"), "admitted");
}
