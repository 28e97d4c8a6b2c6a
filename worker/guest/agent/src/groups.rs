//! One cgroup per command, which no descendant leaves by `setsid` or a double fork.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_guest::protocol::{CGROUP_DIR, COMMAND_TASK_LIMIT, OOM_COUNTER};
use tokio::time::{Instant, sleep};

/// How often a command's tasks are counted. They are counted rather than limited by the kernel,
/// because a fork bomb at a hard limit spins for ever.
pub const CHECK_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Group(PathBuf);

impl Group {
    pub fn create() -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = Path::new(CGROUP_DIR).join(format!("command-{}", NEXT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir(&path).context("create the command's cgroup")?;
        Ok(Self(path))
    }

    /// The cgroups of all commands that still have one.
    pub fn all() -> Result<Vec<Self>> {
        let entries = fs::read_dir(CGROUP_DIR)?.flatten();
        Ok(entries.filter(|entry| entry.path().is_dir()).map(|entry| Self(entry.path())).collect())
    }

    pub fn count_tasks() -> Result<u64> {
        Ok(Self::all()?.iter().map(|group| group.tasks() as u64).sum())
    }

    /// A process joins by writing `0` to this file.
    pub fn entrance(&self) -> Result<File> {
        Ok(File::options().write(true).open(self.0.join("cgroup.procs"))?)
    }

    pub fn tasks(&self) -> usize {
        fs::read_to_string(self.0.join("cgroup.threads")).map_or(0, |threads| threads.lines().count())
    }

    pub fn over_limit(&self) -> bool {
        self.tasks() > COMMAND_TASK_LIMIT
    }

    /// Kills every process, and waits a bounded time for them to go.
    pub async fn kill(&self) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while self.tasks() > 0 && Instant::now() < deadline {
            fs::write(self.0.join("cgroup.kill"), "1").ok();
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// A process that is stuck in the kernel freezes once it gets out, so the wait is bounded.
    pub async fn set_frozen(&self, frozen: bool) {
        fs::write(self.0.join("cgroup.freeze"), if frozen { "1" } else { "0" }).ok();
        let deadline = Instant::now() + Duration::from_secs(10);
        let is_running = || {
            fs::read_to_string(self.0.join("cgroup.events")).is_ok_and(|events| events.contains("frozen 0"))
        };
        while frozen && is_running() && Instant::now() < deadline {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Watches what a command left in the background, then removes the cgroup.
    pub async fn retire(self) {
        while self.tasks() > 0 {
            if self.over_limit() {
                self.kill().await;
            }
            sleep(5 * CHECK_EVERY).await;
        }
        fs::remove_dir(&self.0).ok();
    }
}

/// How many of the sandbox's processes the kernel has killed for want of memory.
pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string(OOM_COUNTER).unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
