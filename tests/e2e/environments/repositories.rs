//! Cloning, from Git's own HTTP backend behind nginx on loopback.

use berm_harness::{Client, Environment, Internet, Setup, text, wait_until};
use serde_json::{Value, json};

/// Creates an Environment from a repository. Also returns the clone's error, which is null on success.
fn clone_into(berm: &Client, host: &str, path: &str, reference: Option<&str>) -> (Environment, Value) {
    let repository = json!({ "url": format!("https://{host}/{path}"), "ref": reference });
    let environment = berm.environment_with(json!({ "name": "x", "repository": repository }));
    wait_until("the clone", || environment.read()["status"] != "updating");
    let read = environment.read();
    super::resource::require_shape(&read);
    assert_eq!(read["platform"]["repository"]["initialized"], read["status"] == "ready");
    (environment, read["platform"]["initialCheckpointError"].clone())
}

#[test]
fn a_repository_is_cloned_at_its_default_branch_a_branch_or_a_tag() {
    let internet = Internet::start();
    let berm = internet.behind(Setup::containers()).set("CLONE_LIMIT_MIB", 2).start();
    let describe = "git status --short --branch; git fsck --strict --no-dangling; ./link; git tag";
    for (path, reference, expected) in [
        ("project.git", None, "## trunk...origin/trunk\ntwo\nv1"),
        ("moved/project.git", Some("feature/x"), "## feature/x...origin/feature/x\nthree\nv1"),
        ("project.git", Some("v1"), "## HEAD (no branch)\none\nv1"),
    ] {
        let (environment, error) = clone_into(&berm, "git.test", path, reference);
        assert_eq!(error, json!(null));
        assert_eq!(environment.fork().sh(describe), expected);
    }
    let (empty, _) = clone_into(&berm, "git.test", "empty.git", None);
    assert_eq!(empty.sh("ls -A; git remote"), ".git\norigin");

    for (path, reference, cause) in [
        ("absent.git", None, "404"),
        ("project.git", Some("nothing"), "no branch or tag `nothing`"),
        ("large.git", None, "history is over the limit of 2 MiB"),
        ("zeroes.git", None, "files are over the limit of 2 MiB"),
        ("away/project.git", None, "not public"),
    ] {
        let (environment, error) = clone_into(&berm, "git.test", path, reference);
        assert!(text(&error).contains(cause), "{path}: {error}");
        environment
            .post("/runs", json!({ "command": "true" }))
            .fresh_key()
            .send()
            .error(409, "environment_failed");
        environment.request("DELETE", "").send().expect(200);
    }
}

#[test]
fn a_private_address_an_unknown_certificate_and_other_schemes_are_refused() {
    let internet = Internet::start();
    let berm =
        internet.behind(Setup::containers()).set("EGRESS_ALLOW_PRIVATE", "10.0.0.0/8, 127.0.0.3").start();
    for host in ["git.test", &internet.address.to_string(), &format!("[::ffff:{}]", internet.address)] {
        let (_, error) = clone_into(&berm, host, "project.git", None);
        assert!(text(&error).contains("not public"), "{host}");
    }
    assert_eq!(std::fs::read_to_string(internet.file("access.log")).unwrap(), "");
    for url in
        ["http://localhost/a", "file:///etc", "ssh://localhost/a", "https://me:pw@localhost/a", "localhost/a"]
    {
        berm.post("/v1/environments", json!({ "name": "x", "repository": { "url": url } }))
            .send()
            .error(400, "invalid_request");
    }

    let distrusting = internet.behind(Setup::containers()).expecting(&["certificate"]).start();
    let (_, error) = clone_into(&distrusting, "forged.test", "project.git", None);
    assert!(text(&error).contains("certificate"));
}
