//! The client, as it is typed in a shell.

mod batch;
mod copying;
mod daily;
mod interruptions;
mod processes;

use std::process::Command;

use berm_harness::{Client, Process, berm, binary, output_of};

/// Someone with a folder of their own, and `berm` on their PATH.
pub struct User {
    client: Client,
    pub home: tempfile::TempDir,
}

impl User {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), home: tempfile::tempdir().unwrap() }
    }

    pub fn bash(&self) -> Command {
        let mut bash = Command::new("bash");
        for (name, _) in berm().get_envs() {
            bash.env_remove(name);
        }
        let binary_folder = binary().with_file_name("");
        let python_tools = binary().with_file_name("../tools/python/bin");
        let inherited_path = std::env::var("PATH").unwrap();
        bash.env(
            "PATH",
            format!("{}:{}:{}", binary_folder.display(), python_tools.display(), inherited_path),
        );
        bash.env("BERM_URL", &self.client.url).env("BERM_TOKEN", &self.client.token);
        bash.args(["-o", "pipefail"]).current_dir(&self.home);
        bash
    }

    fn command(&self, script: &str) -> Command {
        let mut bash = self.bash();
        bash.args(["-ec", script]);
        bash
    }

    /// What a script that must succeed prints on standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        output_of(&mut self.command(script))
    }

    /// Requires the script to exit with `code`, and to print `cause` on standard error.
    #[track_caller]
    pub fn fails(&self, script: &str, code: i32, cause: &str) {
        let output = self.command(script).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(code) && message.contains(cause),
            "{script}: {}: {message}",
            output.status
        );
    }

    /// Starts a command in the background. No signal is ignored, so SIGINT acts as Ctrl-C does.
    fn start(&self, command: &str) -> Process {
        let bash = self.command(&format!("exec env --default-signal {command}"));
        let log = self.home.path().join(format!(".log-{}", rand::random::<u32>()));
        Process::start(bash, &log)
    }
}
