//! All processes of the sandbox, whichever cgroup they have moved to. Root can make cgroups of its
//! own, and in a MicroVM can leave those of the commands altogether.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use berm_protocol::agent::{CGROUP_DIR, TaskLimits};
use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::time::{Instant, sleep};

use crate::groups::Group;
use crate::machine::{COMMANDS_CGROUP, ROOT_CGROUP};

/// A process that is stuck in the kernel freezes or ends only once it gets out, so the waits are bounded.
const FREEZE_LIMIT: Duration = Duration::from_secs(10);
const END_LIMIT: Duration = Duration::from_secs(20);
/// `PF_KTHREAD`, among the flags in `/proc/PID/stat`.
const KERNEL_THREAD: u64 = 0x0020_0000;

#[derive(Clone, Copy)]
pub struct Processes {
    /// The cgroups that are never frozen, because the agent or its next command needs them.
    parents: &'static [&'static str],
}

impl Processes {
    pub const OF_CONTAINER: Self = Self { parents: &[CGROUP_DIR] };
    pub const OF_MICROVM: Self = Self { parents: &[CGROUP_DIR, ROOT_CGROUP] };

    /// When in doubt, this is true.
    pub fn any_running(self) -> bool {
        any_exist() && !self.are_frozen().unwrap_or(false)
    }

    /// Goes round again while processes escape into new cgroups. If any still runs at the deadline,
    /// [`Self::any_running`] says so.
    pub async fn freeze(self, limits: TaskLimits) -> Result<()> {
        let deadline = Instant::now() + FREEZE_LIMIT;
        while any_exist() && Instant::now() < deadline {
            self.gather_strays(limits)?;
            self.groups()?.iter().for_each(|group| group.set_frozen(true));
            if self.are_frozen()? {
                break;
            }
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }

    pub fn thaw(self) -> Result<()> {
        self.groups()?.iter().for_each(|group| group.set_frozen(false));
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
        Ok(!self.groups()?.iter().any(Group::is_thawed) && self.strays()?.is_empty())
    }

    fn groups(self) -> Result<Vec<Group>> {
        let mut groups = Vec::new();
        for parent in self.parents {
            groups.extend(Group::below(Path::new(parent))?);
        }
        groups.retain(|group| group.path() != Path::new(COMMANDS_CGROUP));
        Ok(groups)
    }

    /// The processes that sit directly in a parent, where no freeze reaches them.
    fn strays(self) -> Result<Vec<u32>> {
        let mut strays = Vec::new();
        for parent in self.parents {
            let members = fs::read_to_string(Path::new(parent).join("cgroup.procs"))?;
            strays.extend(members.lines().filter_map(|id| id.parse::<u32>().ok()));
        }
        strays.retain(|id| *id != std::process::id() && !is_kernel_thread(*id));
        Ok(strays)
    }

    fn gather_strays(self, limits: TaskLimits) -> Result<()> {
        let strays = self.strays()?;
        if !strays.is_empty() {
            let group = Group::create()?;
            for stray in strays {
                // It may have ended meanwhile.
                group.take_in(stray).ok();
            }
            tokio::spawn(group.retire(limits));
        }
        Ok(())
    }
}

/// The agent is PID 1 and inherits every orphan, so it has a child for as long as any process exists.
pub fn any_exist() -> bool {
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, only_look), Err(Errno::CHILD))
}

fn is_kernel_thread(id: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
    // The flags are the seventh field after the program's name.
    let flags = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & KERNEL_THREAD != 0)
}
