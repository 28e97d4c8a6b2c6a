//! A container's cgroup. runc sets its limits, with cgroup v1 or v2. Freezing, killing and the agent's
//! subtree use v2, which a v1 host also mounts.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::FIRST_ID;

const ROOT: &str = "/sys/fs/cgroup";
const MEMORY_V1: &str = "/sys/fs/cgroup/memory";

/// Where the cgroup v2 hierarchy is mounted.
pub fn unified() -> Result<&'static Path> {
    let mounts = [ROOT, "/sys/fs/cgroup/unified"].map(Path::new);
    let found = mounts.into_iter().find(|mount| mount.join("cgroup.controllers").exists());
    found.context("the container driver needs cgroup2 mounted at /sys/fs/cgroup or /sys/fs/cgroup/unified")
}

pub struct Cgroup {
    name: String,
    path: PathBuf,
}

impl Cgroup {
    pub fn named(name: &str) -> Result<Self> {
        Ok(Self { name: name.into(), path: unified()?.join(name) })
    }

    /// The container's cgroup in the v1 memory hierarchy, if the host has one.
    fn memory_v1(&self) -> Option<PathBuf> {
        let mount = Path::new(MEMORY_V1);
        mount.exists().then(|| mount.join(&self.name))
    }

    /// Creates the subtree that is mounted into the container, and lets the container's root move processes
    /// into it.
    pub fn create(&self) -> Result<()> {
        self.memory_v1().iter().try_for_each(fs::create_dir)?;
        fs::create_dir_all(self.commands()).context("create the container's cgroup")?;
        for path in [self.commands(), self.path.join("cgroup.procs")] {
            chown(path, Some(FIRST_ID), Some(FIRST_ID))?;
        }
        Ok(())
    }

    /// The subtree in which the agent makes a cgroup for each command.
    pub fn commands(&self) -> PathBuf {
        self.path.join("commands")
    }

    pub fn oom_counter(&self) -> PathBuf {
        self.memory_v1().map_or(self.path.join("memory.events"), |v1| v1.join("memory.oom_control"))
    }

    pub fn memory_statistics(&self) -> PathBuf {
        self.memory_v1().unwrap_or(self.path.clone()).join("memory.stat")
    }

    pub fn set_frozen(&self, frozen: bool) -> Result<()> {
        Ok(fs::write(self.path.join("cgroup.freeze"), if frozen { "1" } else { "0" })?)
    }

    /// Sends SIGKILL to every process, without waiting.
    pub fn send_kill(&self) {
        fs::write(self.path.join("cgroup.kill"), "1").ok();
    }

    /// Kills every process, and waits a bounded time for them to go. Returns whether all have gone.
    pub fn kill(&self) -> bool {
        self.send_kill();
        let deadline = Instant::now() + Duration::from_secs(30);
        let populated = || {
            fs::read_to_string(self.path.join("cgroup.events"))
                .is_ok_and(|events| events.contains("populated 1"))
        };
        while populated() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        !populated()
    }

    pub fn remove(&self) {
        if self.path.parent() == Some(Path::new(ROOT)) {
            return remove_tree(&self.path);
        }
        // On a v1 host, runc has made a cgroup in each hierarchy.
        for hierarchy in fs::read_dir(ROOT).into_iter().flatten().flatten() {
            remove_tree(&hierarchy.path().join(&self.name));
        }
    }
}

fn remove_tree(path: &Path) {
    let children = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    children.filter(|child| child.is_dir()).for_each(|child| remove_tree(&child));
    fs::remove_dir(path).ok();
}
