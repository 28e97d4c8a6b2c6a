//! Builds from Dockerfiles.

mod accounts;
mod caching;
mod docker;
mod failures;
mod judged;
mod using;

use std::fs;
use std::process::{Command, Output};

use berm_harness::{Client, Setup, output_of, text};
use serde_json::{Value, json};

/// Lets builds reach the tests' own registries.
fn setup() -> Setup {
    Setup::containers().set("EGRESS_ALLOW_PRIVATE", "127.0.0.1").set("CAPACITY_MIB", 64 << 10)
}

/// A folder that a user builds from, with the client.
struct Project {
    folder: tempfile::TempDir,
}

impl Project {
    fn new(dockerfile: &str) -> Self {
        let project = Self { folder: tempfile::tempdir().unwrap() };
        project.write("Dockerfile", dockerfile);
        project
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(name), content).unwrap();
    }

    fn command(&self, berm: &Client, name: &str) -> Command {
        let mut command = berm.cli(&["image", "build", name, "."]);
        command.current_dir(&self.folder);
        command
    }

    /// Returns the log of a build that must succeed.
    #[track_caller]
    fn build(&self, berm: &Client, name: &str, flags: &[&str]) -> String {
        let Output { status, stderr, .. } = self.command(berm, name).args(flags).output().unwrap();
        let log = String::from_utf8(stderr).unwrap();
        assert!(status.success(), "{log}");
        log
    }

    /// Returns what the client prints about a build that must fail.
    #[track_caller]
    fn fail(&self, berm: &Client, name: &str) -> String {
        let Output { status, stderr, .. } = self.command(berm, name).output().unwrap();
        let log = String::from_utf8(stderr).unwrap();
        assert_eq!(status.code(), Some(1), "{log}");
        log
    }

    /// Returns the build's path in the API.
    #[track_caller]
    fn detach(&self, berm: &Client, name: &str) -> String {
        format!("/v1/builds/{}", output_of(self.command(berm, name).arg("--detach")))
    }
}

/// Runs a script in a new Environment from the image.
#[track_caller]
fn run_in(berm: &Client, image: &str, script: &str) -> String {
    let environment = berm.environment_with(json!({ "name": "x", "image": image }));
    let output = environment.sh(script);
    environment.request("DELETE", "").send().expect(200);
    output
}

fn log_of(berm: &Client, build: &str) -> String {
    String::from_utf8(berm.get(&format!("{build}/logs")).bytes).unwrap()
}

/// Builds through the API, and returns the build once it has ended.
#[track_caller]
fn build_with(berm: &Client, body: Value) -> Value {
    let build = berm.post("/v1/builds", body).send().data(201);
    berm.ended(&format!("/v1/builds/{}", text(&build["id"])))
}
