//! Freezes, thaws and ends all processes of the sandbox, whichever cgroup they have moved to. The root user
//! can create cgroups, and in a MicroVM can leave the commands' cgroups altogether.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use berm_protocol::agent::{CGROUP_DIR, TaskLimits};
use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::time::{Instant, sleep};

use crate::cgroup::Cgroup;
use crate::microvm::{COMMANDS_CGROUP, ROOT_CGROUP};

/// A process that is stuck in the kernel freezes or ends only once it returns, so both waits are bounded.
const FREEZE_LIMIT: Duration = Duration::from_secs(10);
const END_LIMIT: Duration = Duration::from_secs(20);
/// `PF_KTHREAD`, among the flags in `/proc/PID/stat`.
const KERNEL_THREAD: u64 = 0x0020_0000;

#[derive(Clone, Copy)]
pub struct Freezer {
    /// The cgroups that are never frozen, because the agent or its next command needs them.
    parents: &'static [&'static str],
}

impl Freezer {
    pub const OF_CONTAINER: Self = Self { parents: &[CGROUP_DIR] };
    pub const OF_MICROVM: Self = Self { parents: &[CGROUP_DIR, ROOT_CGROUP] };

    /// Whether any process is neither frozen nor ended. True if the cgroups cannot be read.
    pub fn any_running(self) -> bool {
        any_exist() && !self.are_frozen().unwrap_or(false)
    }

    /// Repeats while processes escape into new cgroups. If a process still runs at the deadline,
    /// [`Self::any_running`] reports it.
    pub async fn freeze(self, limits: TaskLimits) -> Result<()> {
        let deadline = Instant::now() + FREEZE_LIMIT;
        while any_exist() && Instant::now() < deadline {
            self.move_ungrouped_to_cgroup(limits)?;
            for cgroup in self.cgroups()? {
                cgroup.set_frozen(true);
            }
            if self.are_frozen()? {
                break;
            }
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    pub fn thaw(self) -> Result<()> {
        for cgroup in self.cgroups()? {
            cgroup.set_frozen(false);
        }
        Ok(())
    }

    pub async fn end(self) {
        let deadline = Instant::now() + END_LIMIT;
        while any_exist() && Instant::now() < deadline {
            // SAFETY: the call takes only numbers. From PID 1, -1 means every other process of the sandbox.
            unsafe { libc::kill(-1, libc::SIGKILL) };
            sleep(Duration::from_millis(5)).await;
        }
    }

    fn are_frozen(self) -> Result<bool> {
        Ok(!self.cgroups()?.iter().any(Cgroup::is_thawed) && self.ungrouped()?.is_empty())
    }

    /// The cgroups to freeze: the direct children of `parents`, except a child that is itself a parent.
    fn cgroups(self) -> Result<Vec<Cgroup>> {
        let mut cgroups = Vec::new();
        for parent in self.parents {
            cgroups.extend(Cgroup::children_of(Path::new(parent))?);
        }
        cgroups.retain(|cgroup| cgroup.path() != Path::new(COMMANDS_CGROUP));
        Ok(cgroups)
    }

    /// The ids of the processes that sit directly in a parent cgroup, where no freeze reaches them.
    fn ungrouped(self) -> Result<Vec<u32>> {
        let mut ungrouped = Vec::new();
        for parent in self.parents {
            let members = fs::read_to_string(Path::new(parent).join("cgroup.procs"))?;
            ungrouped.extend(members.lines().filter_map(|id| id.parse::<u32>().ok()));
        }
        ungrouped.retain(|id| *id != std::process::id() && !is_kernel_thread(*id));
        Ok(ungrouped)
    }

    fn move_ungrouped_to_cgroup(self, limits: TaskLimits) -> Result<()> {
        let ungrouped = self.ungrouped()?;
        if !ungrouped.is_empty() {
            let cgroup = Cgroup::create()?;
            for pid in ungrouped {
                // The process may have ended meanwhile.
                cgroup.add_process(pid).ok();
            }
            tokio::spawn(cgroup.remove_when_empty(limits));
        }
        Ok(())
    }
}

/// The agent is PID 1 and inherits every orphan, so it has a child for as long as any process exists.
pub fn any_exist() -> bool {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, peek), Err(Errno::CHILD))
}

fn is_kernel_thread(id: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
    // The flags are the seventh field after the program's name.
    let flags = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & KERNEL_THREAD != 0)
}
