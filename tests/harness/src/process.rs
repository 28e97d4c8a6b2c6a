//! A process that a test has started, and the processes below it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use berm_worker::sys::programs;
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::wait_for;

/// A process id together with its start time, so that a reused id is not taken for it.
#[derive(Debug, Clone, PartialEq)]
pub struct Pid {
    pub id: u32,
    started: String,
}

/// The fields of `/proc/ID/stat` from the third on.
fn stat(id: u32) -> Option<Vec<String>> {
    let line = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    Some(line.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

impl Pid {
    pub fn of(id: u32) -> Option<Self> {
        stat(id).filter(|fields| fields[0] != "Z").map(|fields| Self { id, started: fields[19].clone() })
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.id).as_ref() == Some(self)
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            kill_process(rustix::process::Pid::from_raw(self.id.cast_signed()).unwrap(), signal).ok();
        }
    }

    pub fn children(&self) -> Vec<Self> {
        let ids =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
        let parent = self.id.to_string();
        ids.filter(|id| stat(*id).is_some_and(|fields| fields[1] == parent)).filter_map(Self::of).collect()
    }

    pub fn descendants(&self) -> Vec<Self> {
        self.children().into_iter().flat_map(|child| [child.descendants(), vec![child]].concat()).collect()
    }

    pub fn has_open(&self, part_of_path: &str) -> bool {
        let files = fs::read_dir(format!("/proc/{}/fd", self.id)).into_iter().flatten().flatten();
        files
            .flat_map(|file| fs::read_link(file.path()))
            .any(|path| path.to_string_lossy().contains(part_of_path))
    }

    /// The program and its arguments, joined by spaces.
    pub fn command_line(&self) -> String {
        fs::read_to_string(format!("/proc/{}/cmdline", self.id)).unwrap_or_default().replace('\0', " ")
    }

    pub fn threads(&self) -> Vec<Self> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.id)).unwrap().flatten();
        tasks.filter_map(|task| Self::of(task.file_name().to_str()?.parse().ok()?)).collect()
    }

    /// Whether any of its threads runs or waits for a disk.
    pub fn is_busy(&self) -> bool {
        self.threads()
            .iter()
            .filter_map(|thread| stat(thread.id))
            .any(|fields| matches!(&*fields[0], "R" | "D"))
    }

    /// The CPU time of the process and of all its descendants, ended ones included.
    pub fn cpu_milliseconds(&self) -> u64 {
        const MILLISECONDS_PER_TICK: u64 = 10;
        let mut ticks = 0;
        for process in self.descendants().iter().chain([self]) {
            let Some(fields) = stat(process.id) else { continue };
            // User and system time, of the process itself and of the children that it has reaped.
            ticks += fields[11..15].iter().map(|field| field.parse::<u64>().unwrap()).sum::<u64>();
        }
        ticks * MILLISECONDS_PER_TICK
    }

    /// A line of `/proc/ID/status`, less its name.
    pub fn status(&self, name: &str) -> String {
        self.field("status", name)
    }

    fn field(&self, file: &str, name: &str) -> String {
        let fields = fs::read_to_string(format!("/proc/{}/{file}", self.id)).unwrap();
        fields.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim().into()
    }

    /// A line of `/proc/ID/smaps_rollup`.
    pub fn memory_kib(&self, name: &str) -> u64 {
        self.field("smaps_rollup", name).trim_end_matches(" kB").parse().unwrap()
    }

    /// The most memory that the process has held.
    pub fn peak_mib(&self) -> u64 {
        self.status("VmHWM").trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
    }
}

pub struct Process {
    pub pid: Pid,
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Both output streams go to `log`. The process gets SIGKILL if the test's own dies.
    pub fn start(mut command: Command, log: &Path) -> Self {
        let file = File::options().create_new(true).append(true).open(log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let child = programs::spawn_with_death_signal(command, Signal::KILL).unwrap();
        let pid = Pid { id: child.id(), started: stat(child.id()).unwrap()[19].clone() };
        Self { pid, child, log: log.into() }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    /// Waits for the first line of the log that `find` makes something of.
    #[track_caller]
    pub fn await_line<T>(&self, what: &str, find: impl Fn(&str) -> Option<T>) -> T {
        wait_for(what, || {
            let (alive, log) = (self.pid.is_alive(), self.log());
            let found = log.lines().find_map(&find);
            assert!(alive || found.is_some(), "the process ended before {what}: {log}");
            found
        })
    }

    /// Waits for a structured log entry with this message.
    #[track_caller]
    pub fn await_entry(&self, message: &str) -> Value {
        let matches = |entry: &Value| entry["message"].as_str().is_some_and(|text| text.starts_with(message));
        self.await_line(message, |line| serde_json::from_str(line).ok().filter(matches))
    }

    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.pid.signal(signal);
        self.pid.signal(Signal::CONT);
        wait_for("the process to end", || self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
