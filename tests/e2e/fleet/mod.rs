//! Several processes of each role, and what operators do with them.

mod backups;
mod caching;
mod disks;
mod draining;
mod garbage;
mod monitoring;
mod placement;
mod repacking;
mod sealing;
mod sharing;
mod steps;

use berm_harness::{Cluster, Pid, output_of, wait_until};

#[track_caller]
fn verify(berm: &Cluster) {
    assert!(output_of(&mut berm.berm(&["verify"])).ends_with("checkpoints can be restored."));
}

/// Returns once a collection that began after the call has ended. There must be one scheduler.
pub fn collect(berm: &Cluster) {
    for _ in 0..2 {
        berm.database.sql("UPDATE installation SET collected_at = 'epoch'");
        wait_until("a collection", || {
            !berm.database.sql("SELECT 1 FROM installation WHERE collected_at > 'epoch'").is_empty()
        });
    }
}

/// Waits until a command on worker 1 has got to `exec sleep 100`.
fn await_sleep(berm: &Cluster) {
    let is_sleeping = |guest: &Pid| guest.children().iter().any(|child| child.command_line() == "sleep 100 ");
    wait_until("the command to sleep", || berm.guests(1).iter().any(is_sleeping));
}

pub fn clear_cache(berm: &Cluster, worker: usize) {
    for file in berm.volumes(worker, "cached") {
        std::fs::remove_file(file).ok();
    }
}
