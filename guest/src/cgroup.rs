//! One cgroup per command, which no descendant leaves by `setsid` or a double fork.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use berm_protocol::agent::{CGROUP_DIR, OOM_COUNTER, TaskLimits};
use tokio::time::{Instant, sleep};

/// How often a command's processes and threads are counted. The agent counts them rather than having the
/// kernel limit them, because a fork bomb at a hard limit spins for ever.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Cgroups deeper than this below a command's are not counted. They are still frozen and killed.
const DEPTH_LIMIT: usize = 32;

/// A cgroup, including any cgroups that a command has created below it.
#[derive(Clone)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create() -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = Path::new(CGROUP_DIR).join(format!("command-{}", NEXT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir(&path).context("create the command's cgroup")?;
        Ok(Self(path))
    }

    /// The cgroups directly below `parent`.
    pub fn children_of(parent: &Path) -> io::Result<Vec<Self>> {
        let entries = fs::read_dir(parent)?.flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(folders.map(|folder| Self(folder.path())).collect())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Opens `cgroup.procs`. A process joins the cgroup by writing `0` to this file.
    pub fn open_procs_file(&self) -> Result<File> {
        Ok(File::options().write(true).open(self.0.join("cgroup.procs"))?)
    }

    pub fn add_process(&self, process: u32) -> Result<()> {
        Ok(self.open_procs_file()?.write_all(process.to_string().as_bytes())?)
    }

    /// The number of threads, including the main thread of each process.
    pub fn thread_count(&self) -> usize {
        if self.is_populated() { self.count_lines("cgroup.threads", DEPTH_LIMIT).max(1) } else { 0 }
    }

    pub fn is_over_limit(&self, limits: TaskLimits) -> bool {
        let threads = self.thread_count();
        threads > limits.command_threads
            || (threads > limits.command_processes
                && self.count_lines("cgroup.procs", DEPTH_LIMIT) > limits.command_processes)
    }

    /// Sums the lines of the control file `file` in this cgroup and in `depth` levels below it.
    fn count_lines(&self, file: &str, depth: usize) -> usize {
        let own = fs::read_to_string(self.0.join(file)).map_or(0, |ids| ids.lines().count());
        own + self.children(depth).iter().map(|child| child.count_lines(file, depth - 1)).sum::<usize>()
    }

    fn children(&self, depth: usize) -> Vec<Self> {
        if depth == 0 { Vec::new() } else { Self::children_of(&self.0).unwrap_or_default() }
    }

    fn has_event(&self, event: &str) -> bool {
        fs::read_to_string(self.0.join("cgroup.events")).is_ok_and(|events| events.contains(event))
    }

    pub fn is_populated(&self) -> bool {
        self.has_event("populated 1")
    }

    /// False for a cgroup that has been removed.
    pub fn is_thawed(&self) -> bool {
        self.has_event("frozen 0")
    }

    /// Kills every process in the cgroup, and waits a bounded time for them to exit.
    pub async fn kill(&self) {
        let deadline = Instant::now() + Duration::from_secs(20);
        while self.is_populated() && Instant::now() < deadline {
            fs::write(self.0.join("cgroup.kill"), "1").ok();
            sleep(Duration::from_millis(5)).await;
        }
    }

    pub async fn until_empty(&self) {
        while self.is_populated() {
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Returns at once. [`Self::is_thawed`] tells when a freeze has taken effect.
    pub fn set_frozen(&self, frozen: bool) {
        fs::write(self.0.join("cgroup.freeze"), if frozen { "1" } else { "0" }).ok();
    }

    /// Enforces `limits` on a command's background processes until all have exited, then removes the cgroup.
    pub async fn remove_when_empty(self, limits: TaskLimits) {
        while self.is_populated() {
            if self.is_over_limit(limits) {
                self.kill().await;
            }
            sleep(5 * CHECK_INTERVAL).await;
        }
        self.remove(DEPTH_LIMIT);
    }

    fn remove(&self, depth: usize) {
        if fs::remove_dir(&self.0).is_err() {
            for child in self.children(depth) {
                child.remove(depth - 1);
            }
            fs::remove_dir(&self.0).ok();
        }
    }
}

/// How many of the sandbox's processes the kernel has killed for lack of memory.
pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string(OOM_COUNTER).unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
