//! Debian's buildah, which judges berm's builds, and a registry on loopback with a base image for both.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Process, bash, free_address, output_of, text, tool, wait_until};

pub fn start_registry(folder: &Path, config: &Value) -> Process {
    fs::write(folder.join("config.yml"), config.to_string()).unwrap();
    let mut serve = Command::new("docker-registry");
    serve.arg("serve").arg(folder.join("config.yml"));
    let registry = Process::start(serve, &folder.join("log"));
    wait_until("the registry", || TcpStream::connect(text(&config["http"]["addr"])).is_ok());
    registry
}

pub struct Buildah {
    pub registry: SocketAddr,
    _registry: Process,
    folder: tempfile::TempDir,
}

impl Buildah {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let registry = free_address();
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": folder.path().join("registry") } },
            "http": { "addr": registry.to_string() },
        });
        let buildah = Self { registry, _registry: start_registry(folder.path(), &config), folder };
        bash(&buildah.folder, include_str!("base_image.sh"));
        buildah.run(&["build", "--quiet", "--tag", &buildah.base(), "base"]);
        buildah.run(&["push", "--quiet", "--tls-verify=false", &buildah.base()]);
        buildah
    }

    /// BusyBox, with the user `ada`, the group `staff` and a few files in `/data`.
    pub fn base(&self) -> String {
        format!("{}/base:v1", self.registry)
    }

    pub fn command(&self) -> Command {
        let mut command = tool("buildah");
        command.current_dir(&self.folder).env("NO_PROXY", "*").env("no_proxy", "*");
        command.arg("--root").arg(self.folder.path().join("storage"));
        command.arg("--runroot").arg(self.folder.path().join("run")).args(["--storage-driver", "overlay"]);
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        output_of(self.command().args(arguments))
    }
}
