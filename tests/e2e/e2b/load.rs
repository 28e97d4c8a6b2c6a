//! One sandbox's load leaves memory bounded, and other sandboxes unharmed.

use berm_harness::{Cluster, in_parallel, wait_until};
use serde_json::json;

use super::start;

/// The most memory that the API and the worker have had, together.
fn peak_mib(berm: &Cluster) -> u64 {
    berm.process("api").pid.peak_mib() + berm.worker(1).pid.peak_mib()
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn two_hundred_processes_and_endless_output_leave_memory_bounded() {
    let (berm, busy) = start();
    let bystander = berm.e2b_sandbox(json!({}));
    let agent = || berm.guests(1).iter().map(|agent| agent.peak_mib()).max().unwrap();
    let before = peak_mib(&berm);

    // One printer has no reader. The other's reader has stopped reading.
    busy.start("exec yes").next();
    let mut unread = busy.start("exec yes");
    unread.next();
    let sleepers = in_parallel(20, |_| {
        let mut attached: Vec<_> = (0..10).map(|_| busy.start("exec sleep 1000")).collect();
        attached
            .iter_mut()
            .for_each(|frames| assert!(frames.next().unwrap()["event"]["start"]["pid"].is_u64()));
        attached
    });
    assert_eq!(busy.sh("pgrep -cx sleep"), "200");
    let printed_mib = || {
        busy.sh("cat $(pgrep -x yes | sed 's|.*|/proc/&/io|') | awk '/wchar/ { n += $2 } END { printf \"%d\", n / 2^20 }'")
    };
    wait_until("512 MiB of output", || printed_mib().parse::<u64>().unwrap() > 512);
    assert_eq!(bystander.sh("echo unharmed"), "unharmed");

    let grown = peak_mib(&berm) - before;
    assert!(grown < 128 && agent() < 128, "the roles grew by {grown} MiB, and an agent has {} MiB", agent());
    busy.control("DELETE", "").send().expect(204);
    drop(sleepers);
}
