//! Benchmarks, through the HTTP API with fsync on. Each measures its baseline in the same run.

use std::time::Instant;

use berm_harness::{Cluster, Setup, microvm_driver};

const ROUNDS: usize = 9;

fn milliseconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1000.0
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// From creating an App to the answer to its first command.
fn first_command(berm: &Cluster) -> f64 {
    let mut app = None;
    let time = milliseconds(|| assert_eq!(app.insert(berm.app()).sh("echo ready"), "ready"));
    app.inspect(|app| drop(app.request("DELETE", "").send().expect(200)));
    berm_harness::wait_until("the guest to end", || berm.guests(1).is_empty());
    time
}

fn main() {
    let driver = microvm_driver();
    let [warm, cold] = [true, false].map(|warm| Setup::new(&driver).set("WARM_START", warm).start());
    // The first round takes the boot snapshot and fills the caches. The sides then take turns.
    let rounds = (0..=ROUNDS).map(|_| (first_command(&warm), first_command(&cold)));
    let (warm, cold) = rounds.collect::<Vec<_>>().into_iter().skip(1).unzip();
    let (warm, cold) = (median(warm), median(cold));
    println!("Create and first command, {driver}, median of {ROUNDS}:");
    println!("  warm start {warm:.0} ms, cold boot {cold:.0} ms: {:.1} times sooner", cold / warm);
}
