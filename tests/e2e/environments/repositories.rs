//! Cloning, from Git's own HTTP backend behind nginx on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use berm_harness::{Client, Environment, Process, Setup, bash, text, wait_until};
use serde_json::{Value, json};

struct Server {
    port: u16,
    _processes: [Process; 2],
    folder: tempfile::TempDir,
}

impl Server {
    fn start() -> Self {
        let (folder, port) = (
            tempfile::tempdir().unwrap(),
            TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(),
        );
        bash(&folder, &format!("PORT={port}\n{}", include_str!("repositories.sh")));
        let start = |line: &str| {
            let mut command = Command::new("sh");
            command.args(["-c", &format!("PATH=$PATH:/usr/sbin; exec {line}")]).current_dir(&folder);
            Process::start(command, &folder.path().join(format!("{}.log", &line[..5])))
        };
        let _processes = [start("fcgiwrap -s unix:cgi"), start("nginx -p \"$PWD\" -e stderr -c nginx.conf")];
        wait_until("the Git server", || {
            TcpStream::connect(("127.0.0.1", port)).is_ok() && folder.path().join("cgi").exists()
        });
        Self { port, _processes, folder }
    }

    /// Trusts the server's certificate.
    fn setup(&self) -> Setup {
        Setup::containers()
            .variable("SSL_CERT_FILE", self.folder.path().join("cert.pem").display())
            .set("CLONE_LIMIT_MIB", 2)
    }

    fn clone_into(
        &self,
        berm: &Client,
        host: &str,
        path: &str,
        reference: Option<&str>,
    ) -> (Environment, Value) {
        let repository = json!({ "url": format!("https://{host}:{}/{path}", self.port), "ref": reference });
        let environment = berm.environment_with(json!({ "name": "x", "repository": repository }));
        wait_until("the clone", || environment.read()["status"] != "updating");
        let read = environment.read();
        super::resource::require_shape(&read);
        assert_eq!(read["platform"]["repository"]["initialized"], read["status"] == "ready");
        (environment, read["platform"]["initialCheckpointError"].clone())
    }
}

#[test]
fn a_repository_is_cloned_at_its_default_branch_a_branch_or_a_tag() {
    let server = Server::start();
    let berm = server.setup().set("EGRESS_ALLOW_PRIVATE", "10.0.0.0/8, 127.0.0.1").start();
    let describe = "git status --short --branch; git fsck --strict --no-dangling; ./link; git tag";
    for (path, reference, expected) in [
        ("project.git", None, "## trunk...origin/trunk\ntwo\nv1"),
        ("moved/project.git", Some("feature/x"), "## feature/x...origin/feature/x\nthree\nv1"),
        ("project.git", Some("v1"), "## HEAD (no branch)\none\nv1"),
    ] {
        let (environment, error) = server.clone_into(&berm, "localhost", path, reference);
        assert_eq!(error, json!(null));
        assert_eq!(environment.fork().sh(describe), expected);
    }
    assert_eq!(
        server.clone_into(&berm, "localhost", "empty.git", None).0.sh("ls -A; git remote"),
        ".git\norigin"
    );

    for (path, reference, cause) in [
        ("absent.git", None, "404"),
        ("project.git", Some("nothing"), "no branch or tag `nothing`"),
        ("large.git", None, "history is over the limit of 2 MiB"),
        ("zeroes.git", None, "files are over the limit of 2 MiB"),
        ("away/project.git", None, "not public"),
    ] {
        let (environment, error) = server.clone_into(&berm, "localhost", path, reference);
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
    let server = Server::start();
    let berm = server.setup().start();
    for host in ["localhost", "127.0.0.1", "[::ffff:7f00:1]"] {
        assert!(
            text(&server.clone_into(&berm, host, "project.git", None).1).contains("not public"),
            "{host}"
        );
    }
    assert_eq!(bash(&server.folder, "cat access.log"), "");
    for url in
        ["http://localhost/a", "file:///etc", "ssh://localhost/a", "https://me:pw@localhost/a", "localhost/a"]
    {
        berm.post("/v1/environments", json!({ "name": "x", "repository": { "url": url } }))
            .send()
            .error(400, "invalid_request");
    }

    let distrusting =
        Setup::containers().set("EGRESS_ALLOW_PRIVATE", "127.0.0.1").expecting(&["certificate"]).start();
    assert!(
        text(&server.clone_into(&distrusting, "localhost", "project.git", None).1).contains("certificate")
    );
}
