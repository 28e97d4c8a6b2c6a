//! One installation, with each role in its own process.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::audit::{self, Offspring};
use crate::database::Database;
use crate::{Client, Pid, Process, Setup, bash, berm, output_of, template, text, wait_for, wait_until};

/// Dropping it ends everything, and fails the test if a job, a process, a cgroup or a mount is
/// left, or a log has an unexpected complaint.
pub struct Cluster {
    client: Client,
    running: BTreeMap<String, Process>,
    pub database: Database,
    offspring: Offspring,
    logs: Vec<PathBuf>,
    setup: Setup,
    folder: TempDir,
}

impl Deref for Cluster {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

fn worker_name(number: usize) -> String {
    format!("worker-{number}")
}

impl Cluster {
    pub(crate) fn open(setup: Setup) -> Self {
        let folder = template::copy(setup.default_image);
        let mut cluster = Self {
            client: Client::new("", &fs::read_to_string(folder.path().join("token")).unwrap()),
            running: BTreeMap::new(),
            database: Database::open(&folder.path().join("postgres")),
            offspring: Offspring::default(),
            logs: Vec::new(),
            setup,
            folder,
        };
        if let Some(url) = cluster.setup.settings.get("BERM_STORE_URL") {
            output_of(cluster.berm(&["copy-store", url]).env_remove("BERM_STORE_URL"));
            output_of(&mut cluster.berm(&["adopt-store"]));
        }
        if let Some(release) = cluster.setup.release.clone() {
            crate::release::restore(&release, &cluster);
            cluster.client = Client::new("", fs::read_to_string(release.join("token")).unwrap().trim());
            output_of(&mut cluster.berm(&["migrate"]));
        }
        // However old the database is, its hourly collection must not fall due in the middle of a test.
        cluster.database.sql("UPDATE installation SET collected_at = now()");
        if cluster.setup.taps_postgres {
            cluster.set("DATABASE_URL", cluster.database.tapped_url());
        }
        cluster.start_roles(cluster.setup.workers);
        cluster
    }

    /// Sets `BERM_<name>` for the processes that start from now on.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.setup.settings.insert(format!("BERM_{name}"), value.to_string());
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn worker_folder(&self, number: usize) -> PathBuf {
        self.folder().join(worker_name(number))
    }

    /// The binary, set up for this installation.
    pub fn berm(&self, arguments: &[&str]) -> Command {
        let mut command = berm();
        command.env("BERM_DATA_DIR", self.folder()).env("BERM_DATABASE_URL", self.database.url());
        command.args(arguments).envs(&self.setup.settings);
        command
    }

    /// Runs an operator's command, whose words have no spaces, and returns what it prints.
    #[track_caller]
    pub fn operate(&self, command: &str) -> String {
        output_of(&mut self.berm(&command.split(' ').collect::<Vec<_>>()))
    }

    /// A client with an ordinary token of a new account.
    pub fn stranger(&self) -> Client {
        let account = output_of(&mut self.berm(&["account", "create", &berm_types::id::random_text(8)]));
        self.with_token(&output_of(&mut self.berm(&["token", "create", "--account", &account])))
    }

    /// As text, or as the bytes of a `bytea`.
    #[track_caller]
    pub fn require_nowhere_in_rows(&self, value: &str) {
        let hex: String = value.bytes().map(|byte| format!("{byte:02x}")).collect();
        for table in self.database.sql(
            "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname IN ('public', 'apalis')",
        ) {
            let rows = self.database.sql(&format!("SELECT t::text FROM {table} t")).concat();
            assert!(!rows.contains(value) && !rows.contains(&hex), "{table} holds the value");
        }
    }

    /// In no row, log, checkpoint or Run's record.
    #[track_caller]
    pub fn require_nowhere(&self, value: &str) {
        self.require_nowhere_in_rows(value);
        assert!(!bash(self.folder(), "cat *.log").contains(value), "a log holds the value");
        assert!(!self.store_holds(value), "the store holds the value");
    }

    fn start(&mut self, name: &str, role: &str) -> serde_json::Value {
        let mut command = self.berm(&[role]);
        command.env("BERM_WORKER_DIR", self.folder().join(name)).env("PGAPPNAME", name);
        if let (Some(folder), "worker" | "api") = (&self.setup.resolver, role) {
            command = crate::internet::with_own_etc(&command, folder, "resolv.conf");
        }
        let log = self.folder().join(format!("{}-{name}.log", self.logs.len()));
        self.running.insert(name.into(), Process::start(command, &log));
        self.logs.push(log);
        self.running[name].await_entry("ready")
    }

    pub fn start_api(&mut self, name: &str) -> Client {
        let ready = self.start(name, "api");
        Client::new(&format!("http://{}", text(&ready["address"])), &self.token)
    }

    pub fn start_scheduler(&mut self, name: &str) {
        self.start(name, "scheduler");
    }

    /// Also starts one again, on the folder that it had.
    pub fn start_worker(&mut self, number: usize) {
        self.start(&worker_name(number), "worker");
        self.worker(number).await_entry("warmed up");
    }

    pub fn process(&self, name: &str) -> &Process {
        &self.running[name]
    }

    pub fn worker(&self, number: usize) -> &Process {
        self.process(&worker_name(number))
    }

    pub fn worker_id(&self, number: usize) -> String {
        fs::read_to_string(self.worker_folder(number).join("id")).unwrap().trim().into()
    }

    /// The files in `live` or `cached` of a worker that runs, less the empty volumes.
    pub fn volumes(&self, number: usize, kind: &str) -> Vec<PathBuf> {
        let folder = format!(
            "/proc/{}/root{}/volumes/{kind}",
            self.worker(number).pid.id,
            self.worker_folder(number).display()
        );
        let is_filled = |file: &fs::DirEntry| !file.file_name().display().to_string().starts_with("empty-");
        fs::read_dir(folder).unwrap().flatten().filter(is_filled).map(|file| file.path()).collect()
    }

    /// Waits until a container of worker 1 runs `sleep 100`, and returns that process.
    #[track_caller]
    pub fn await_sleep(&self) -> Pid {
        let is_sleep = |process: &Pid| process.command_line() == "sleep 100 ";
        wait_for("the command to sleep", || self.guests(1).iter().flat_map(Pid::descendants).find(is_sleep))
    }

    /// The VMMs of a worker's sandboxes, or the first process of each of its containers.
    pub fn guests(&self, number: usize) -> Vec<Pid> {
        match &*self.setup.settings["BERM_DRIVER"] {
            "container" => audit::containers(&self.worker_folder(number)),
            _ => self
                .worker(number)
                .pid
                .children()
                .into_iter()
                .filter(|vmm| vmm.has_open("/volumes/live/"))
                .collect(),
        }
    }

    /// How many spare guests a worker has made, including those that were taken.
    pub fn spares_made(&self, number: usize) -> usize {
        self.worker(number).log().matches("a spare guest is ready").count()
    }

    /// Returns whether the process ended well.
    pub fn end(&mut self, name: &str, signal: Signal) -> bool {
        let mut process = self.running.remove(name).unwrap();
        self.offspring.note(&process.pid, &self.folder.path().join(name));
        process.end(signal).success()
    }

    #[track_caller]
    pub fn stop_worker(&mut self, number: usize) {
        assert!(self.end(&worker_name(number), Signal::TERM), "the worker did not end well");
    }

    pub fn kill_worker(&mut self, number: usize) {
        self.end(&worker_name(number), Signal::KILL);
    }

    /// Kills a worker, and leaves it an empty folder, with or without its id.
    pub fn wipe_worker(&mut self, number: usize, keep_id: bool) {
        self.kill_worker(number);
        // The old one is only put aside, so that what is left of its guests can be swept up.
        let (folder, aside) =
            (self.worker_folder(number), self.folder().join(format!("wiped-{number}-{}", self.logs.len())));
        fs::rename(&folder, &aside).unwrap();
        fs::create_dir(&folder).unwrap();
        fs::rename(aside.join("id"), if keep_id { folder.join("id") } else { aside.join("old-id") }).unwrap();
    }

    /// Ends each role and Postgres well, and starts them again with one worker. The API moves.
    pub fn restart_everything(&mut self) {
        assert!(self.shut_down(), "a process did not end well");
        self.database.stop();
        self.database.start();
        self.start_roles(1);
    }

    /// Ends each role well, and starts it again with the settings as they are now. The API moves.
    pub fn restart_roles(&mut self) {
        assert!(self.shut_down(), "a process did not end well");
        self.start_roles(1);
    }

    /// Like [`Self::restart_roles`], with other settings.
    pub fn reconfigure(&mut self, change: impl FnOnce(Setup) -> Setup) {
        self.setup = change(std::mem::replace(&mut self.setup, Setup::containers()));
        self.restart_roles();
    }

    fn start_roles(&mut self, workers: usize) {
        self.client = self.start_api("api");
        self.start_scheduler("scheduler");
        (1..=workers).for_each(|number| self.start_worker(number));
    }

    fn shut_down(&mut self) -> bool {
        self.database.start();
        // A worker sweeps up after the one that was killed in its folder.
        let folders = fs::read_dir(self.folder()).unwrap().flatten();
        for name in folders.map(|folder| folder.file_name().display().to_string()) {
            if !self.running.contains_key(&name) && !audit::cgroups(&self.folder().join(&name)).is_empty() {
                self.start(&name, "worker");
            }
        }
        let names: Vec<_> = self.running.keys().rev().cloned().collect();
        names.iter().filter(|name| !self.end(name, Signal::TERM)).count() == 0
    }

    fn audit(&mut self) {
        let open = "SELECT kind || ' ' || status FROM jobs WHERE finished_at IS NULL";
        wait_until("all jobs to end", || self.database.sql(open).is_empty());
        let ended_well = self.shut_down();
        for log in &self.logs {
            let text = fs::read_to_string(log).unwrap();
            let complaints = audit::complaints(&text, &self.setup.expected);
            assert!(complaints.is_empty(), "{}:\n{}", log.display(), complaints.join("\n"));
        }
        assert!(ended_well, "a process did not end well");
        self.offspring.require_gone(self.folder());
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return self.audit();
        }
        for log in &self.logs {
            let text = fs::read_to_string(log).unwrap_or_default();
            let lines: Vec<_> = text.lines().filter(|line| !line.contains(r#""answered""#)).collect();
            eprintln!("--- {}\n{}", log.display(), lines[lines.len().saturating_sub(15)..].join("\n"));
        }
        // A second panic would abort all tests.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.shut_down())).ok();
    }
}
