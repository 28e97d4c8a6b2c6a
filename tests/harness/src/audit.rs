//! What must be true once a test's processes have ended.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::{Pid, wait_until};

/// What a test's processes were seen to have started.
#[derive(Default)]
pub struct Offspring {
    processes: Vec<Pid>,
    cgroups: Vec<String>,
}

/// The names of the cgroups that a worker has made, which are those of its guests' folders.
pub fn cgroups(worker_folder: &Path) -> Vec<String> {
    let folders = ["runc", "vmms"].into_iter().flat_map(|kind| fs::read_dir(worker_folder.join(kind)));
    folders.flatten().flatten().map(|folder| folder.file_name().display().to_string()).collect()
}

/// The first process of each container that a worker has.
pub fn containers(worker_folder: &Path) -> Vec<Pid> {
    let init = |name: String| {
        let state = fs::read(worker_folder.join("runc").join(name).join("state.json")).ok()?;
        Pid::of(serde_json::from_slice::<Value>(&state).ok()?["init_process_pid"].as_u64()?.try_into().ok()?)
    };
    cgroups(worker_folder).into_iter().filter_map(init).collect()
}

impl Offspring {
    pub fn note(&mut self, parent: &Pid, worker_folder: &Path) {
        self.cgroups.extend(cgroups(worker_folder));
        for first in containers(worker_folder).into_iter().chain([parent.clone()]) {
            self.processes.extend(first.descendants());
            self.processes.push(first);
        }
    }

    /// Every mount of a worker keeps a loop device on a file in `folder` attached, so this also
    /// finds those in other mount namespaces.
    pub fn require_gone(&self, folder: &Path) {
        for process in &self.processes {
            wait_until(&format!("`{}` to end", process.command_line()), || !process.is_alive());
        }
        let hierarchies = fs::read_dir("/sys/fs/cgroup").unwrap().flatten().map(|entry| entry.path());
        for hierarchy in hierarchies.chain(["/sys/fs/cgroup".into()]) {
            let left = self.cgroups.iter().map(|name| hierarchy.join(name)).find(|path| path.exists());
            assert_eq!(left, None, "a cgroup is left");
        }
        let folder = folder.to_str().unwrap();
        let names_folder = |file: &Path| fs::read_to_string(file).is_ok_and(|text| text.contains(folder));
        assert!(!names_folder(Path::new("/proc/mounts")), "a mount is left");
        wait_until("loop devices to be detached", || {
            !fs::read_dir("/sys/block")
                .unwrap()
                .flatten()
                .any(|it| names_folder(&it.path().join("loop/backing_file")))
        });
    }
}

/// The lines of a log that are warnings, errors or not structured, less those that are expected.
pub fn complaints<'a>(log: &'a str, expected: &[&str]) -> Vec<&'a str> {
    let is_routine = |line: &str| match serde_json::from_str::<Value>(line) {
        Ok(entry) => !matches!(entry["level"].as_str(), Some("WARN" | "ERROR")),
        Err(_) => {
            line.starts_with("Building the ")
                || line.starts_with("downloading ")
                || line.starts_with("unpacking ")
        }
    };
    log.lines().filter(|line| !is_routine(line) && !expected.iter().any(|text| line.contains(text))).collect()
}
