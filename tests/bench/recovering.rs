//! How soon a lost worker's sandboxes answer on another, beside the lease.

use berm_harness::{Bucket, Setup, in_parallel, wait_until};

use crate::figures::milliseconds;

const SANDBOXES: usize = 10;
const LEASE_SECONDS: u32 = 15;
const ROUNDS: usize = 3;

pub fn run() {
    let bucket = Bucket::start();
    let setup = Setup::containers().lease(LEASE_SECONDS).expecting(&["the worker is lost"]);
    let mut berm = bucket.behind(setup).start();
    let mut apps = Vec::new();
    for _ in 0..SANDBOXES {
        apps.push(berm.app());
    }
    let mut slowest_milliseconds: f64 = 0.0;
    // Each round kills the worker that has the Apps, and the next worker takes them over.
    for lost in 1..=ROUNDS {
        for app in &apps {
            app.sh("head -c 16M /dev/urandom >data; echo data >.gitignore; sha1sum data >sums");
            app.commit("Save");
        }
        berm.start_worker(lost + 1);
        // The worst moment is just after a heartbeat.
        let heartbeat =
            format!("SELECT heartbeat_at::text FROM workers WHERE id = '{}'", berm.worker_id(lost));
        let last = berm.database.sql(&heartbeat);
        wait_until("a heartbeat", || berm.database.sql(&heartbeat) != last);
        let time = milliseconds(|| {
            berm.kill_worker(lost);
            in_parallel(SANDBOXES, |number| apps[number].sh("sha1sum -c sums"));
        });
        slowest_milliseconds = slowest_milliseconds.max(time);
    }
    let slowest = slowest_milliseconds / 1000.0;
    let lease = f64::from(LEASE_SECONDS);
    println!(
        "  {SANDBOXES} Apps of 16 MiB answer after {slowest:.1} s, at worst of {ROUNDS}: the lease and {:.1} s, or {:.2} leases",
        slowest - lease,
        slowest / lease
    );
}
