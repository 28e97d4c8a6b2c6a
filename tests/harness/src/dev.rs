//! `berm dev`, as a user starts it.

use std::ops::Deref;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::audit::Offspring;
use crate::{Client, Process, berm, patience, text, wait_within};

pub struct Dev {
    pub process: Process,
    client: Client,
    folder: std::path::PathBuf,
    _logs: tempfile::TempDir,
}

impl Deref for Dev {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Dev {
    pub fn command(folder: &Path, driver: &str) -> Command {
        let mut command = berm();
        command.args(["dev", "--driver", driver, "--data-dir"]).arg(folder).env("BERM_LISTEN", "127.0.0.1:0");
        command
    }

    /// Waits until the command, whose data folder is `folder`, is ready.
    pub fn start(command: Command, folder: &Path) -> Self {
        let logs = tempfile::tempdir().unwrap();
        let process = Process::start(command, &logs.path().join("log"));
        // A first start builds the guest.
        wait_within(10 * patience(), "berm dev to be ready", || {
            assert!(process.pid.is_alive(), "{}", process.log());
            process.log().contains("\nCtrl-C").then_some(())
        });
        let file: Value =
            serde_json::from_slice(&std::fs::read(folder.join("client.json")).unwrap()).unwrap();
        let client = Client::new(text(&file["url"]), text(&file["token"]));
        Self { process, client, folder: folder.into(), _logs: logs }
    }

    /// Runs the commands that it printed for a user to try, and returns their output.
    #[track_caller]
    pub fn try_its_example(&self) -> String {
        let log = self.process.log();
        let lines: Vec<_> = log
            .lines()
            .skip_while(|line| !line.starts_with("Try this"))
            .filter(|line| line.starts_with("  "))
            .collect();
        crate::bash("/", &lines.join("\n"))
    }

    /// Requires that it ends well, and leaves no process, cgroup or mount.
    #[track_caller]
    pub fn end(mut self, signal: Signal) {
        let mut offspring = Offspring::default();
        offspring.note(&self.process.pid, &self.folder.join("worker-1"));
        assert!(self.process.end(signal).success(), "{}", self.process.log());
        offspring.require_gone(&self.folder);
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        self.process.end(Signal::TERM);
    }
}
