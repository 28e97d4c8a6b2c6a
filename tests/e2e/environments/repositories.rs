//! Cloning, from Git's own HTTP backend behind nginx on loopback.

use berm_harness::{Client, Environment, Internet, Setup, bash, text, wait_until};
use serde_json::{Value, json};

/// Creates an Environment from a repository. Also returns the clone's error, which is null on success.
fn clone_into(berm: &Client, host: &str, path: &str, reference: Option<&str>) -> (Environment, Value) {
    clone(berm, json!({ "url": format!("https://{host}/{path}"), "ref": reference }))
}

fn clone(berm: &Client, repository: Value) -> (Environment, Value) {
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

#[test]
fn a_private_repository_is_cloned_by_commit_shallow_and_with_submodules_and_its_login_stays_outside() {
    const PASSWORD: &str = "ghp-5d1e8c0a";
    let internet = Internet::start();
    let berm = internet.behind(Setup::containers()).start();
    let id_of = |revision| bash(internet.file("private/app.git"), &format!("git rev-parse {revision}"));
    let private = |mut options: Value| {
        options["url"] = "https://git.test/private/app.git".into();
        options["credentials"] = json!({ "password": PASSWORD });
        clone(&berm, options)
    };
    let describe = "git status --short --branch; git fsck --no-dangling; git log --format=%s | xargs; ls lib";
    for (options, expected) in [
        (
            json!({ "commit": id_of("--short trunk~") }),
            "## HEAD (no branch)\nfirst\nls: cannot access 'lib': No such file or directory",
        ),
        (json!({ "commit": id_of("refs/pull/1/head") }), "## HEAD (no branch)\nproposed lib first"),
        (json!({ "commit": id_of("refs/pull/1/head"), "depth": 2 }), "## HEAD (no branch)\nproposed lib"),
        (json!({ "depth": 1 }), "## trunk...origin/trunk\nlib"),
    ] {
        let (environment, error) = private(options.clone());
        assert_eq!(error, json!(null), "{options}");
        assert_eq!(text(&environment.run(describe)["output"]).trim_end(), expected, "{options}");
    }
    let (tagged, _) = clone(&berm, json!({ "url": "https://git.test/project.git", "ref": "v1", "depth": 1 }));
    assert_eq!(tagged.sh("git describe; git branch --remotes"), "v1");

    // The server of the inner submodule refuses a request that carries the login.
    let (environment, error) = private(json!({ "submodules": true, "depth": 1 }));
    assert_eq!(error, json!(null));
    let script =
        "git status --short; lib/inner/run; git submodule status --recursive | cut -c1,43- | cut -d' ' -f1,2";
    assert_eq!(environment.sh(script), "one\n lib\n lib/inner");
    let repository = &environment.read()["repository"];
    assert_eq!(repository["commit"], id_of("trunk"));
    assert!(
        text(&repository["notice"]).contains("Git LFS") && text(&repository["notice"]).contains("model.bin")
    );
    berm.require_nowhere(PASSWORD);
    assert_eq!(berm.database.sql("SELECT id FROM environments WHERE repository_login IS NOT NULL"), [""; 0]);

    let url = "https://git.test/private/app.git";
    for (repository, cause) in [
        (json!({ "url": url }), "needs credentials"),
        (json!({ "url": url, "credentials": { "password": "wrong" } }), "check the URL and the credentials"),
        (json!({ "url": "https://git.test/project.git", "commit": "a".repeat(40) }), "has no commit"),
        (json!({ "url": "https://git.test/project.git", "commit": "aaaaaaa" }), "has no commit"),
    ] {
        let (_, error) = clone(&berm, repository);
        assert!(text(&error).contains(cause), "{error}");
    }
}
