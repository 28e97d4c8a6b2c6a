//! What one job costs Postgres: CPU time, write-ahead log and lasting space.

use berm_harness::{Cluster, Setup, in_parallel};

const CLIENTS: usize = 8;
const JOBS_PER_CLIENT: usize = 250;

pub fn run() {
    let berm = Setup::containers().set("CAPACITY_MIB", 2 * CLIENTS * 2048).start();
    let apps: Vec<_> = (0..CLIENTS).map(|_| berm.app()).collect();
    print_cost(&berm, "a command", |client| assert_eq!(apps[client].sh("echo ready"), "ready"));
    let environments: Vec<_> = (0..CLIENTS).map(|_| berm.environment()).collect();
    print_cost(&berm, "a Run", |client| assert_eq!(environments[client].sh("date +%N >file"), ""));
}

fn print_cost(berm: &Cluster, what: &str, job: impl Fn(usize) + Sync) {
    in_parallel(CLIENTS, &job);
    let before = totals(berm);
    in_parallel(CLIENTS, |client| (0..JOBS_PER_CLIENT).for_each(|_| job(client)));
    let after = totals(berm);
    let jobs = (CLIENTS * JOBS_PER_CLIENT) as f64;
    let [cpu_milliseconds, log_kib, space_kib] = [0, 1, 2].map(|index| (after[index] - before[index]) / jobs);
    println!(
        "  {what}: {cpu_milliseconds:.1} ms of CPU, {log_kib:.1} KiB of log, {space_kib:.1} KiB of space"
    );
}

/// Postgres's CPU time in milliseconds, and the sizes of its log and of the database in KiB.
fn totals(berm: &Cluster) -> [f64; 3] {
    let kib = |query: &str| berm.database.sql(query)[0].parse::<f64>().unwrap() / 1024.0;
    [
        berm.database.cpu_milliseconds() as f64,
        kib("SELECT pg_current_wal_lsn() - '0/0'"),
        kib("SELECT pg_database_size(current_database())"),
    ]
}
