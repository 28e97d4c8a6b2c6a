//! A plain runc container on the host's own programs, as a baseline.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use berm_harness::{bash, output_of};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Runc {
    bundle: TempDir,
    name: String,
}

impl Runc {
    /// Commands work in `folder`.
    pub fn start(folder: &Path) -> Self {
        let bundle = tempfile::tempdir().unwrap();
        let name = format!("baseline-{}", std::process::id());
        let runc = Self { bundle, name };
        // The root is empty but for links into the host's `/usr`, which is mounted below.
        bash(&runc.bundle, "runc spec; mkdir rootfs; ln -s usr/{bin,lib,lib64} rootfs");
        let file = runc.bundle.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        config["process"] =
            json!({ "args": ["/bin/sleep", "3600"], "cwd": "/workspace", "env": ["PATH=/bin"] });
        for (source, target, mode) in [(Path::new("/usr"), "/usr", "ro"), (folder, "/workspace", "rw")] {
            let mount =
                json!({ "type": "bind", "source": source, "destination": target, "options": ["bind", mode] });
            config["mounts"].as_array_mut().unwrap().push(mount);
        }
        fs::write(file, config.to_string()).unwrap();
        let mut run = runc.command();
        run.args(["run", "--detach", &runc.name])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        assert!(run.status().unwrap().success());
        runc
    }

    fn command(&self) -> Command {
        let mut command = Command::new("runc");
        command.current_dir(&self.bundle).args(["--root", "state"]);
        command
    }

    pub fn sh(&self, script: &str) -> String {
        output_of(self.command().args(["exec", &self.name, "bash", "-c", script]))
    }
}

impl Drop for Runc {
    fn drop(&mut self) {
        self.command().args(["delete", "--force", &self.name]).status().ok();
    }
}
