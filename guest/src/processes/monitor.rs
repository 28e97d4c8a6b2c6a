//! Watches a process until it has ended: enforces its timeout and its limits, and kills its descendants if
//! it is cut short.

use std::time::Duration;

use berm_protocol::agent::processes::Ending;
use berm_protocol::agent::{Exit, Limit, TaskLimits};
use tokio::sync::oneshot;
use tokio::time::{Instant, interval_at, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::cgroup::{self, CHECK_INTERVAL, Cgroup};
use crate::docker;
use crate::reaper::ChildExit;

const SIGKILL: u8 = 9;
const SIGKILL_EXIT_CODE: u8 = 128 + SIGKILL;
/// Between two fork bomb checks, background processes get about the time of this many forks to multiply.
const FORKS_PER_CHECK: u32 = 20;
/// The longest interval between two fork bomb checks.
const SLOWEST_CHECK: Duration = Duration::from_secs(5);
/// A command counts as timed out if its background processes have gained more threads than this and are still
/// forking at the deadline.
const RUNAWAY_TASKS: usize = 64;
/// Forking counts as stopped once the thread count has been the same for this many checks.
const STEADY_CHECKS: usize = 5;
/// A process with no timeout may be one of hundreds that run for days, so it is checked less often.
const LONG_RUNNING_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Monitor {
    pub cgroup: Cgroup,
    pub limits: TaskLimits,
    pub deadline: Option<Instant>,
    /// The CPU time that starting the process took.
    pub fork_cost: Duration,
    pub oom_kills_at_start: u64,
    pub is_in_container: bool,
    pub kill: CancellationToken,
}

/// The ending of a process that the monitor kills.
pub fn killed(exit: Exit) -> Ending {
    Ending { exit, signal: Some(SIGKILL) }
}

impl Monitor {
    pub async fn until_ended(&self, child_exit: oneshot::Receiver<ChildExit>) -> Ending {
        let watched = self.kill.run_until_cancelled(self.watch(child_exit)).await;
        let mut ending = watched.unwrap_or(killed(Exit::Killed));
        // This is asked after every process, so that a later process is not blamed.
        let docker_failed = self.is_in_container && docker::take_failed_start();
        match ending.exit {
            Exit::Code(code, None) if self.ran_out_of_memory(code) => {
                ending.exit = Exit::Code(code, Some(Limit::Memory))
            }
            Exit::Code(code @ 1.., None) if docker_failed => {
                ending.exit = Exit::Code(code, Some(Limit::Docker))
            }
            Exit::Code(_, None) => {}
            _ => self.cgroup.kill().await,
        }
        ending
    }

    /// The kernel counts OOM kills only for the whole sandbox. A process with no timeout may outlive the kills
    /// of many others, so it counts as out of memory only if it was killed itself.
    fn ran_out_of_memory(&self, code: u8) -> bool {
        let is_suspect = if self.deadline.is_some() { code != 0 } else { code == SIGKILL_EXIT_CODE };
        is_suspect && cgroup::oom_kills() > self.oom_kills_at_start
    }

    async fn watch(&self, mut child_exit: oneshot::Receiver<ChildExit>) -> Ending {
        let period = if self.deadline.is_some() { CHECK_INTERVAL } else { LONG_RUNNING_CHECK_INTERVAL };
        let mut check = interval_at(Instant::now() + period, period);
        let ChildExit { code, signal } = loop {
            tokio::select! {
                biased;
                exit = &mut child_exit => break exit.unwrap_or(ChildExit { code: u8::MAX, signal: None }),
                () = sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() => {
                    return killed(Exit::TimedOut);
                }
                _ = check.tick() => if self.cgroup.is_over_limit(self.limits) {
                    return killed(Exit::Code(SIGKILL_EXIT_CODE, Some(Limit::Tasks)));
                },
            }
        };
        let failure = match self.deadline {
            Some(deadline) => self.detect_fork_bomb(deadline).await,
            None => None,
        };
        failure.map_or(Ending { exit: Exit::Code(code, None), signal }, killed)
    }

    /// Watches the background processes for as long as they keep multiplying, because the usual fork bomb puts
    /// itself in the background and its shell exits at once with success. Returns the exit to report instead
    /// of the shell's, if any.
    async fn detect_fork_bomb(&self, deadline: Instant) -> Option<Exit> {
        // On an emulated CPU a single fork can outlast `CHECK_INTERVAL`, so scale by the measured cost.
        let interval = (FORKS_PER_CHECK * self.fork_cost).clamp(CHECK_INTERVAL, SLOWEST_CHECK);
        let mut counts = Vec::new();
        let mut peak = 0;
        let mut checks_left = 0;
        loop {
            let tasks = self.cgroup.thread_count();
            counts.push(tasks);
            if tasks > peak {
                peak = tasks;
                // A large count fluctuates as it grows, so it gets more checks in which to pass its peak.
                checks_left = 1 + tasks / 16;
            }
            if tasks > 0 && self.cgroup.is_over_limit(self.limits) {
                return Some(Exit::Code(SIGKILL_EXIT_CODE, Some(Limit::Tasks)));
            } else if tasks == 0 || checks_left == 0 {
                return None;
            } else if Instant::now() >= deadline {
                let is_steady = counts.iter().rev().take(STEADY_CHECKS).all(|count| *count == tasks);
                return (tasks > counts[0] + RUNAWAY_TASKS && !is_steady).then_some(Exit::TimedOut);
            }
            checks_left -= 1;
            sleep_until(deadline.min(Instant::now() + interval)).await;
        }
    }
}
