//! How soon a lost worker's sandboxes answer on another, beside the lease.

use berm_harness::{Bucket, Setup, in_parallel, wait_until};

use crate::figures::milliseconds;

const SANDBOXES: usize = 10;
const LEASE_SECONDS: u32 = 15;
const ROUNDS: usize = 3;

pub fn run() {
    let bucket = Bucket::start();
    let mut berm =
        bucket.behind(Setup::containers().lease(LEASE_SECONDS).expecting(&["the worker is lost"])).start();
    let apps: Vec<_> = (0..SANDBOXES).map(|_| berm.app()).collect();
    let rounds = (1..=ROUNDS).map(|lost| {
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
        milliseconds(|| {
            berm.kill_worker(lost);
            in_parallel(SANDBOXES, |number| apps[number].sh("sha1sum -c sums"));
        })
    });
    let (slowest, lease) = (rounds.fold(0.0, f64::max) / 1000.0, f64::from(LEASE_SECONDS));
    println!(
        "  {SANDBOXES} Apps of 16 MiB answer after {slowest:.1} s, at worst of {ROUNDS}: the lease and {:.1} s, or {:.2} leases",
        slowest - lease,
        slowest / lease
    );
}
