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

use berm_harness::{Cluster, output_of, wait_until};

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

pub fn clear_cache(berm: &Cluster, worker: usize) {
    for file in berm.volumes(worker, "cached") {
        std::fs::remove_file(file).ok();
    }
}
